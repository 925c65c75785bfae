"""`python -m mood.infra.cluster.ray_driver FUNCTION STORE KEY`: the other end of `remote.call`."""

import os
import pkgutil
import shlex
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_type_hints
from urllib.parse import urlsplit

import ray
from pydantic import TypeAdapter

from mood.infra import workspace
from mood.infra.cluster import messages
from ood_models.errors import UserError
from ood_models.storage.artifact import Artifact

Report = Callable[[Any], None]
UNSEEN = 3  # The exit code of a job that cannot find its request.


def unseen(who: str, store: str) -> UserError:
    """The error for a part of the cluster that cannot read the storage."""
    return UserError(
        f"{who} cannot see the storage at {workspace.without_credentials(store)}. Set "
        "MOOD_STORAGE to a path "
        "that every node has mounted, or to an s3:// URI that each has credentials for."
    )


def main(function: str, store: str, key: str) -> None:
    """Connect to RAY_ADDRESS in the way that it asks for, and answer the request at `key`."""
    place, address = Artifact(store, key), os.environ["RAY_ADDRESS"]
    if not (place / "request").exists():
        sys.exit(UNSEEN)
    with _replying(place):
        _require_answer(address)
        if address.startswith(("http://", "https://")):
            _submit(address, function, place)
            return
        ray.init(address, log_to_driver=False)
        if not address.startswith("ray://"):
            _run(function, place)
            return
        # Ray Train cannot be driven through a client connection.
        inside = ray.remote(num_cpus=0, max_retries=0)(_run_if_seen)
        if not ray.get(inside.remote(function, place)):
            raise unseen("The cluster", store)


def _run_if_seen(function: str, place: Artifact) -> bool:
    if seen := (place / "request").exists():
        _run(function, place)
    return seen


def _run(name: str, place: Artifact) -> None:
    """Parse the request as the named function's type, call it, and store its reply."""
    with _replying(place):
        function = pkgutil.resolve_name(name)
        kind = get_type_hints(function)["request"]
        request = TypeAdapter(kind).validate_json((place / "request").read(messages.VALUE))
        result = function(request, lambda status: messages.send(place / "status", status))
        messages.send(place / "reply", {"result": result})


def _submit(address: str, function: str, place: Artifact) -> None:
    """Run this module again as a job, through the job API at `address`."""
    from ray.job_submission import JobSubmissionClient

    client = JobSubmissionClient(address)
    command = ["python", "-m", "mood.infra.cluster.ray_driver", function, place.store, place.key]
    job = client.submit_job(entrypoint=shlex.join(command))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while not client.get_job_status(job).is_terminal():
            time.sleep(0.5)
    finally:
        client.stop_job(job)
    print(client.get_job_logs(job))
    if client.get_job_info(job).driver_exit_code == UNSEEN:
        raise unseen("The cluster", place.store)


def _require_answer(address: str) -> None:
    """Fail at once if nothing listens there. Ray itself would try again for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    try:
        if parts.port:
            socket.create_connection((parts.hostname, parts.port), timeout=20).close()
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Ray cluster answers at {workspace.without_credentials(address)} ({error}). "
            "Start it, or unset RAY_ADDRESS to run on this machine."
        ) from error


@contextmanager
def _replying(place: Artifact) -> Iterator[None]:
    """Store any error as the reply."""
    try:
        yield
    except UserError as error:
        messages.send(place / "reply", {"mistake": str(getattr(error, "cause", error))})
    except Exception as error:
        traceback.print_exc()
        messages.send(place / "reply", {"failure": describe(error)})


def describe(error: Exception) -> str:
    """One line for the user."""
    # Ray's and PyTorch's errors have the same name, and Ray Train passes them on as text.
    if "OutOfMemoryError" in "".join(traceback.format_exception_only(error)):
        return "A Ray worker ran out of memory. In training, a higher --accumulate needs less."
    last_line = str(error).strip().rpartition("\n")[2]
    return f"On Ray, {type(error).__name__}: {last_line}"


if __name__ == "__main__":
    main(*sys.argv[1:])
