"""Prefect deployments: registered in a work pool, or served by running this module on JSON."""

import json
import os
import pkgutil
import sys
from typing import Any

from prefect import get_client, serve
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType

from mood.infra import workspace
from mood.infra.services.prefect_server import API_URL, prefect_api
from mood.infra.services.up import Deployments
from ood_models.errors import UserError

# Each run uses every core or the GPU, so further runs wait their turn.
RUNS_AT_ONCE = 1
SHARED_SETTINGS = (
    *("MOOD_STORAGE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS", "MOOD_RAY_WAIT"),
    *("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"),
)


def _build_deployments(listed: Deployments, **options: Any) -> list[Any]:
    return [
        pkgutil.resolve_name(flow).to_deployment(
            name,
            parameters=parameters,
            entrypoint_type=EntrypointType.MODULE_PATH,
            enforce_parameter_schema=False,  # The flow explains a wrong one better.
            **options,
        )
        for name, (flow, parameters) in listed.items()
    ]


def register(listed: Deployments, pool: str, limit: int) -> dict[str, str]:
    """Register the deployments in the work pool `pool`, and return the environment they carry.

    A missing pool is created as a process pool. `limit` caps the concurrent runs of each
    deployment, and of a new pool.
    """
    if not os.environ.get(API_URL):
        raise UserError(f"Set {API_URL} to your Prefect server. For a local one, run `mood up`.")
    settings = {name: os.environ[name] for name in SHARED_SETTINGS if os.environ.get(name)}
    if "MOOD_STORAGE" in settings:
        settings["MOOD_STORAGE"] = workspace.storage()
    for name, value in settings.items():
        if name != "MOOD_STORAGE" and value != workspace.without_credentials(value):
            raise UserError(
                f"{name} holds credentials, and anyone who can see a deployment can read its "
                "settings. Unset it here, and set it where the Prefect worker runs."
            )
    with prefect_api(), get_client(sync_client=True) as client:
        try:
            client.read_work_pool(pool)
        except ObjectNotFound:
            from prefect.workers.process import ProcessWorker

            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(
                WorkPoolCreate(
                    name=pool, type="process", base_job_template=template, concurrency_limit=limit
                )
            )
        options = {"work_pool_name": pool, "job_variables": {"env": settings}}
        for deployment in _build_deployments(listed, concurrency_limit=limit, **options):
            deployment.apply()
    return settings


if __name__ == "__main__":
    served = _build_deployments(json.loads(sys.argv[1]))
    serve(*served, limit=RUNS_AT_ONCE, pause_on_shutdown=False, query_seconds=2)
