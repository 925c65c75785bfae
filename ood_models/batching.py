"""Helpers for working through many rows: batches, even samples and prefetching."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")


def batched_indices(count: int, size: int) -> list[np.ndarray]:
    """The indices 0 to `count` - 1, in consecutive batches of at most `size`."""
    return np.split(np.arange(count), range(size, count, size))


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced indices into `count` rows, in ascending order."""
    kept = min(count, most)
    return np.arange(kept) * count // kept


def prefetch_map(
    pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int
) -> Iterator[R]:
    """Yield `work(item)` for each item in order, with `ahead` more submitted to `pool`.

    `pool.map` would consume all the items at once.
    """
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    for future in pending:
        yield future.result()
