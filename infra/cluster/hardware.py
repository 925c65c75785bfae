"""What hardware a job has: this machine's, or that of the cluster at RAY_ADDRESS."""

import os
from functools import cache

from mood.infra import workspace
from mood.infra.cluster import memory, messages, remote
from mood.infra.workspace.terminal import progress
from ood_models.errors import UserError
from ood_models.inference.runtime import Hardware, Runtime
from ood_models.settings import NetworkSettings


def autoscaler_wait() -> float:
    """Seconds that an autoscaling cluster gets to add what a stage needs."""
    try:
        return float(os.environ.get("MOOD_RAY_WAIT") or 600)
    except ValueError:
        raise UserError("MOOD_RAY_WAIT is a number of seconds, such as 600.") from None


def hardware(settings: NetworkSettings) -> Hardware:
    """The cluster's if RAY_ADDRESS is set, and otherwise this machine's."""
    if address := remote.external():
        return _probe(address, workspace.storage(), settings.device, settings.precision)
    return Hardware.here(settings.device, settings.precision)


def free_memory(machine: Hardware) -> list[int]:
    """Bytes of main memory that are free for work, on each node that has the device."""
    if machine.local:
        return [memory.available()]
    return remote.call("mood.infra.cluster.ray_tasks:memory", "GPU" if machine.gpus else "CPU")


@cache
def _probe(address: str, store: str, device: str, precision: str) -> Hardware:
    """Ask the cluster what it has, and check that its nodes see the storage."""
    doing = f"Checking the cluster at {workspace.without_credentials(address)}"
    with messages.scratch(store) as marker, progress(doing, None):
        marker.write({})
        found = remote.call(
            "mood.infra.cluster.ray_tasks:probe", (marker, device, precision, autoscaler_wait())
        )
    return Hardware(**found | {"runtime": Runtime(**found["runtime"])})
