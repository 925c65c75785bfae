"""Running subflows side by side."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from prefect import task
from prefect.futures import as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from mood.infra.cluster import remote
from mood.infra.workspace.terminal import progress
from mood.tasks.options import ONCE

T = TypeVar("T")
# More only queue behind the write lock of Prefect's SQLite database.
LIGHT_SUBFLOWS_AT_ONCE = 4


@task(name="subflow", task_run_name="{name}", **ONCE)
def _call(name: str, subflow: Callable[[], Any]) -> Any:
    """Subflows run in parallel, and stay linked to their parent, only if a task calls them."""
    return subflow()


def in_parallel(
    description: str,
    subflows: Sequence[tuple[str, Callable[[], T]]],
    at_once: int = LIGHT_SUBFLOWS_AT_ONCE,
) -> list[T | Exception]:
    """Each named subflow's result or error, in order. One's failure does not stop the others."""
    runner: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(at_once)
    with runner, progress(description, len(subflows)) as advance:
        try:
            futures: list[Any] = [
                runner.submit(_call, {"name": n, "subflow": s}) for n, s in subflows
            ]
            for _ in as_completed(futures):
                advance(1)
        except BaseException:
            remote.cancel_all()  # Leaving the runner waits for its threads.
            raise
    return [future.result(raise_on_failure=False) for future in futures]
