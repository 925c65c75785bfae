"""The callback through which long jobs report progress to any display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
Progress = Callable[[str, int | None], AbstractContextManager[Advance]]
"""`with progress(description, total) as advance`, then `advance(steps)`. No total: not known."""


@contextmanager
def silent(description: str, total: int | None) -> Iterator[Advance]:
    """A `Progress` that shows nothing."""
    yield lambda steps: None
