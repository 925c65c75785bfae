"""Getting through many rows: in parts, in a sample, or with threads working ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")


def batched_indices(count: int, size: int) -> list[np.ndarray]:
    """The numbers of `count` rows, `size` at a time."""
    return np.split(np.arange(count), range(size, count, size))


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """The numbers of at most `most` evenly spaced rows."""
    kept = min(count, most)
    return np.arange(kept) * count // kept


def prefetch_map(
    pool: Executor, work: Callable[[T], R], items: Iterable[T], by: int
) -> Iterator[R]:
    """`pool.map`, which itself would take in every item at once."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > by:
            yield pending.popleft().result()
    for future in pending:
        yield future.result()
