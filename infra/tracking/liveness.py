"""A run that is killed cannot record its end, so the next run in that store does it."""

import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from filelock import Timeout

from mood.infra import workspace
from mood.infra.tracking import mlflow_runs
from ood_models.storage.artifact import Artifact, MissingArtifact, json_bytes

BEAT_SECONDS, SILENT_SECONDS = 30, 600


def _beats() -> Artifact:
    return Artifact(workspace.storage(), "running")


@contextmanager
def alive(flow_run: str) -> Iterator[None]:
    """Hold a lock, which this machine can test at once, and leave a heartbeat for the others."""
    place, lock, over = _beats() / flow_run, workspace.lock(f"run-{flow_run}"), threading.Event()

    def beat() -> None:
        place.write({"beat.json": json_bytes(time.time())})

    def keep_beating() -> None:
        while not over.wait(BEAT_SECONDS):
            with suppress(OSError):
                beat()

    with lock:
        beat()
        (heart := threading.Thread(target=keep_beating, daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            heart.join()
            place.delete()
    Path(lock.lock_file).unlink(missing_ok=True)


def runs() -> dict[str, bool]:
    """Each flow run that has not recorded its end, and whether it is still alive."""
    found = {}
    for place in _beats().children():
        name = place.key.rpartition("/")[2]
        lock = workspace.lock(f"run-{name}")
        try:
            if Path(lock.lock_file).exists():
                with lock.acquire(timeout=0):
                    found[name] = False
            else:
                found[name] = time.time() - place.read_json("beat.json") < SILENT_SECONDS
        except Timeout:
            found[name] = True
        except MissingArtifact:
            continue  # Caught between its two files.
    return found


def close_dead_runs() -> None:
    """Mark dead runs, and all below them, as crashed in Prefect and killed in MLflow."""
    mlflow_runs.end_unended_runs()
    for name in [name for name, lives in runs().items() if not lives]:
        try:
            if _crash(UUID(name)):  # Otherwise it is another server's, which shares the store.
                mlflow_runs.kill_runs_of(name)
                (_beats() / name).delete()
        except Exception:  # Tidying up must not stop the run that does it.
            traceback.print_exc()


def _crash(flow_run: UUID) -> bool:
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
    from prefect.states import Crashed

    open_states = {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    below = FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [flow_run]}} | open_states)
    own = FlowRunFilter.model_validate({"id": {"any_": [flow_run]}})
    message = "Its process was killed."
    with get_client(sync_client=True) as client:
        if not (found := client.read_flow_runs(flow_run_filter=own)):
            return False
        for child in client.read_flow_runs(flow_run_filter=below):
            _crash(child.id)
        tasks = TaskRunFilter.model_validate(open_states)
        for task in client.read_task_runs(flow_run_filter=own, task_run_filter=tasks):
            client.set_task_run_state(task.id, Crashed(message=message), force=True)
        if not (found[0].state and found[0].state.is_final()):
            client.set_flow_run_state(flow_run, Crashed(message=message), force=True)
    return True
