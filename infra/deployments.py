"""`python -m mood.infra.deployments JSON` serves flows until it is stopped."""

import json
import pkgutil
import sys
from typing import Any

from prefect import serve
from prefect.types.entrypoint import EntrypointType

from mood.infra.up import Deployments

# Each run uses every core or the GPU, so further runs wait their turn.
RUNS_AT_ONCE = 1


def deployments(listed: Deployments) -> list[Any]:
    return [
        pkgutil.resolve_name(flow).to_deployment(
            name, parameters=parameters, entrypoint_type=EntrypointType.MODULE_PATH
        )
        for name, (flow, parameters) in listed.items()
    ]


def main(listed: str) -> None:
    serve(
        *deployments(json.loads(listed)),
        limit=RUNS_AT_ONCE,
        pause_on_shutdown=False,
        query_seconds=2,
    )


if __name__ == "__main__":
    main(sys.argv[1])
