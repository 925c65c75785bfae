"""Running subflows side by side."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from typing import Any, TypeVar

from mood.infra.cluster import remote
from mood.infra.workspace.terminal import progress

T = TypeVar("T")
# More only queue behind the write lock of Prefect's SQLite database.
LIGHT_SUBFLOWS_AT_ONCE = 4


def in_parallel(
    description: str, subflow: Callable[..., T], calls: Sequence[tuple[Any, ...]], at_once: int
) -> list[T | BaseException]:
    """Call the subflow with each tuple of arguments, and return each result or error in order."""
    with ThreadPoolExecutor(at_once) as pool, progress(description, len(calls)) as advance:
        try:
            # Prefect finds a subflow's parent in the context, which a bare thread would lack.
            futures = [pool.submit(copy_context().run, subflow, *each) for each in calls]
            for _ in as_completed(futures):
                advance(1)
        except BaseException:
            remote.cancel_all()  # Leaving the pool waits for its threads.
            pool.shutdown(cancel_futures=True)
            raise
    return [future.exception() or future.result() for future in futures]
