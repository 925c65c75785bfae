"""Running subflows side by side."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from mood.infra.cluster import remote
from mood.infra.workspace.terminal import progress
from mood.tasks.step import Box

T = TypeVar("T")
# More only queue behind the write lock of Prefect's SQLite database.
LIGHT_SUBFLOWS_AT_ONCE = 4


@task(name="subflow", task_run_name="{arguments[0]}", cache_policy=NO_CACHE)
def _call(subflow: Callable[..., Any], arguments: tuple[Any, ...]) -> Box:
    """Subflows run in parallel, and stay linked to their parent, only if a task calls them."""
    return Box(subflow(*arguments))


def in_parallel(
    description: str, subflow: Callable[..., T], calls: Sequence[tuple[Any, ...]], at_once: int
) -> list[T | Exception]:
    """Call the subflow with each tuple of arguments, whose first is its title.

    Returns each one's result or error, in order. One's failure does not stop the others.
    """
    runner: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(at_once)
    with runner, progress(description, len(calls)) as advance:
        try:
            futures: list[Any] = [
                runner.submit(_call, {"subflow": subflow, "arguments": each}) for each in calls
            ]
            for _ in as_completed(futures):
                advance(1)
        except BaseException:
            remote.cancel_all()  # Leaving the runner waits for its threads.
            raise
    outcomes = (future.result(raise_on_failure=False) for future in futures)
    return [each.value if isinstance(each, Box) else each for each in outcomes]
