"""Heartbeats of flow runs, by which a later run finds and closes those that were killed."""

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

HEARTBEAT_SECONDS, DEAD_AFTER_SECONDS = 30, 600


def _heartbeats() -> Artifact:
    """The store's folder with an entry for each unfinished flow run."""
    return Artifact(workspace.storage(), "running")


@contextmanager
def heartbeat(flow_run: str) -> Iterator[None]:
    """Mark the flow run as alive during the block.

    It holds a lock, which this machine can test at once, and writes a heartbeat for other machines.
    """
    entry, lock = _heartbeats() / flow_run, workspace.lock(f"run-{flow_run}")
    done = threading.Event()

    def beat() -> None:
        entry.write({"beat.json": json_bytes(time.time())})

    def keep_beating() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                beat()

    with lock:
        beat()
        (thread := threading.Thread(target=keep_beating, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            entry.delete()
    Path(lock.lock_file).unlink(missing_ok=True)


def runs() -> dict[str, bool]:
    """Each flow run that has not recorded its end, and whether it is still alive."""
    found = {}
    for entry in _heartbeats().children():
        name = entry.key.rpartition("/")[2]
        lock = workspace.lock(f"run-{name}")
        try:
            if Path(lock.lock_file).exists():
                with lock.acquire(timeout=0):
                    found[name] = False
            else:
                found[name] = time.time() - entry.read_json("beat.json") < DEAD_AFTER_SECONDS
        except Timeout:
            found[name] = True
        except MissingArtifact:
            continue  # Caught between its two files.
    return found


def close_dead_runs() -> None:
    """Mark dead runs and their children as crashed in Prefect and killed in MLflow."""
    mlflow_runs.send_pending_statuses()
    for name in [name for name, is_alive in runs().items() if not is_alive]:
        try:
            if _mark_crashed(UUID(name)):  # If not, it is another server's on the same store.
                mlflow_runs.kill_runs_of(name)
                (_heartbeats() / name).delete()
        except Exception:  # Tidying up must not stop the run that does it.
            traceback.print_exc()


def _mark_crashed(flow_run: UUID) -> bool:
    """Mark a flow run and its open subflows and tasks as crashed. False if Prefect lacks it."""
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
            _mark_crashed(child.id)
        tasks = TaskRunFilter.model_validate(open_states)
        for task in client.read_task_runs(flow_run_filter=own, task_run_filter=tasks):
            client.set_task_run_state(task.id, Crashed(message=message), force=True)
        if not (found[0].state and found[0].state.is_final()):
            client.set_flow_run_state(flow_run, Crashed(message=message), force=True)
    return True
