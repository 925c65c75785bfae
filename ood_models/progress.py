"""How long jobs report progress without knowing who is watching."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
Progress = Callable[[str, int | None], AbstractContextManager[Advance]]
"""`with progress(description, total) as advance`, then `advance(steps)`. No total: not known."""


@contextmanager
def silent(description: str, total: int | None) -> Iterator[Advance]:
    yield lambda steps: None
