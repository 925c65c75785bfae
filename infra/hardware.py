"""What hardware a job has: this machine's, or that of the cluster at RAY_ADDRESS."""

import os
import uuid
from functools import cache

from mood.infra import remote, workspace
from mood.infra.terminal import progress
from ood_models.errors import UserError
from ood_models.networks.runtime import Hardware, Runtime
from ood_models.settings import Settings
from ood_models.store import Artifact


def patience() -> float:
    """Seconds that an autoscaling cluster gets to add what a stage needs."""
    try:
        return float(os.environ.get("MOOD_RAY_WAIT") or 600)
    except ValueError:
        raise UserError("MOOD_RAY_WAIT is a number of seconds, such as 600.") from None


def hardware(settings: Settings) -> Hardware:
    if address := remote.external():
        return _probe(address, workspace.storage(), settings.device, settings.precision)
    return Hardware.here(settings.device, settings.precision)


@cache
def _probe(address: str, store: str, device: str, precision: str) -> Hardware:
    marker = Artifact(store, f"calls/{uuid.uuid4().hex}")
    marker.write({})
    try:
        with progress(f"Checking the cluster at {workspace.public(address)}", None):
            request = marker, device, precision, patience()
            found = remote.call("mood.infra.ray_work:probe", request)
    finally:
        marker.delete()
    return Hardware(**found | {"runtime": Runtime(**found["runtime"])})
