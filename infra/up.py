"""`mood up`: the long-running local services, started and stopped together."""

import json
import os
import shlex
import shutil
import sysconfig
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count

from mood.infra import liveness, prefect_server, ray_cluster, tracking, workspace
from mood.infra.process import LOOPBACK, Service, free_port
from mood.infra.terminal import progress
from ood_models.errors import UserError

Deployments = Mapping[str, tuple[str, dict[str, str]]]
"""For each deployment's name, its `module:flow` and its own parameters."""


@dataclass(frozen=True)
class Stack:
    services: list[Service]
    addresses: dict[str, str]
    commands: dict[str, str]

    def watch(self) -> None:
        """Wait until interrupted, or fail when a service does."""
        for second in count():
            for service in self.services:
                service.check()
            if second % liveness.BEAT_SECONDS == 0:
                liveness.reap()
            time.sleep(1)


@contextmanager
def up(
    deployments: Deployments, prefect_port: int, mlflow_port: int, ray_port: int | None
) -> Iterator[Stack]:
    """Start whatever the environment does not already point to. Ray only if it has a port."""
    if running := prefect_server.announced_url():
        raise UserError(f"`mood up` is already running for {workspace.home()}, at {running}.")
    api = os.environ.get(prefect_server.API_URL)
    mlflow = tracking.tracking_uri()
    own_mlflow = not mlflow.startswith(("http", "databricks"))
    if not api:
        free_port(prefect_port, "--prefect-port")
    if own_mlflow:
        free_port(mlflow_port, "--mlflow-port")
    if ray_port:
        free_port(ray_port, "--ray-port")

    with ExitStack() as stack:
        services = []
        if not api:
            services.append(stack.enter_context(prefect_server.server(prefect_port, ui=True)))
            api = f"http://{LOOPBACK}:{prefect_port}/api"
        stack.enter_context(prefect_server.announced(api))
        stack.enter_context(prefect_server.prefect_api())
        if own_mlflow:
            services.append(ui := stack.enter_context(tracking.ui_server(mlflow_port)))
            mlflow = f"http://{LOOPBACK}:{mlflow_port}"
            with progress("Starting MLflow", None):
                ui.wait_for(f"{mlflow}/health")

        api = workspace.public(api)
        addresses = {"Prefect UI": api.removesuffix("/api"), "MLflow UI": workspace.public(mlflow)}
        run = (
            "deployment run mood/one-class-sweep --param dataset=digits --param preset=fast --watch"
        )
        commands = {"Run the deployment": _line({prefect_server.API_URL: api}, "prefect", run)}
        if ray_port:
            with progress("Starting Ray", None):
                services.append(stack.enter_context(ray_cluster.head(free_port(), ray_port)))
            address = addresses["Ray dashboard"] = f"http://{LOOPBACK}:{ray_port}"
            job = f"job submit --address {address} -- mood sweep digits --preset fast"
            commands["Submit a Ray job"] = _line(ray_cluster.token_settings(), "ray", job)
        with progress("Serving the deployments", None):
            runner = Service("Deployments", ["mood.infra.deployments", json.dumps(deployments)], {})
            services.append(stack.enter_context(runner))
            _wait_until_served(runner, list(deployments))
        yield Stack(services, addresses, commands)


def _wait_until_served(runner: Service, names: list[str]) -> None:
    from prefect import get_client

    since = time.time()
    with get_client(sync_client=True) as client:
        while True:
            runner.check()
            polled = {d.name: d.last_polled for d in client.read_deployments()}
            if all((when := polled.get(name)) and when.timestamp() > since for name in names):
                return
            time.sleep(0.3)


def _line(environment: Mapping[str, str], program: str, arguments: str) -> str:
    """A command that works in any shell on this machine, with no environment activated."""
    path = shutil.which(program, path=sysconfig.get_path("scripts")) or program
    settings = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    return " ".join([*settings, shlex.quote(path), arguments])
