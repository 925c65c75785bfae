"""`python -m mood.infra.deployments NAME=module.flow…` serves flows until it is stopped."""

import pkgutil
import sys

from prefect import serve
from prefect.types.entrypoint import EntrypointType

# Each run uses every core or the GPU, so further runs wait their turn.
RUNS_AT_ONCE = 1


def main(entries: list[str]) -> None:
    deployments = [
        pkgutil.resolve_name(path).to_deployment(name, entrypoint_type=EntrypointType.MODULE_PATH)
        for name, path in (entry.split("=") for entry in entries)
    ]
    serve(*deployments, limit=RUNS_AT_ONCE, pause_on_shutdown=False, query_seconds=2)


if __name__ == "__main__":
    main(sys.argv[1:])
