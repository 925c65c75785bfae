"""Messages to and from Ray's processes, which travel through the store as JSON."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ood_models.storage.artifact import Artifact, MissingArtifact, json_bytes

VALUE = "value.json"


@contextmanager
def scratch(store: str) -> Iterator[Artifact]:
    """A place that every node can reach, removed when the block ends."""
    place = Artifact(store, f"calls/{uuid.uuid4().hex}")
    try:
        yield place
    finally:
        place.delete()


def send(place: Artifact, value: Any) -> None:
    """Leave a value there, in place of any earlier one."""
    place.write({VALUE: json_bytes(value)})


def received(place: Artifact) -> Any:
    """What was last sent there, or None."""
    with suppress(MissingArtifact):
        return place.read_json(VALUE)
