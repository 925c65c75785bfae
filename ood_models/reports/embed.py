"""A dataset's embeddings as a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ood_models.batching import batched_indices
from ood_models.features.cache import Extracted
from ood_models.features.embeddings import CHUNK_ROWS
from ood_models.reports.records import Summary
from ood_models.reports.tables import Table

SCHEMA = pa.schema(
    dict.fromkeys(("path", "split", "label"), pa.string()) | {"embedding": pa.list_(pa.float32())}
)


def rows(found: Extracted, splits: Sequence[str]) -> Iterator[list[dict[str, Any]]]:
    """A row for each readable image, a few thousand at a time."""
    images, paths = found.images, found.images.paths
    for part in batched_indices(len(images), CHUNK_ROWS):
        yield [
            {"path": paths[row], "split": splits[row], "embedding": embedding}
            | {"label": images.classes[images.labels[row]]}
            for row, embedding in zip(part, found.features.embeddings[part], strict=True)
        ]


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    """None: the result is the file."""
    return []
