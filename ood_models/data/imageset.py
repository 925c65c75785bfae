"""A list of labelled images that streams their bytes from where they already are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ood_models.data.decode import UnreadableImage
from ood_models.errors import UserError
from ood_models.store import Artifact, checksum, json_bytes, make_key, parquet_bytes

WHOLE_FILE = -1
Encoded = bytes | UnreadableImage


def digest(image: Encoded) -> str:
    """The name of an image's content, under which its features are cached."""
    return checksum(image if isinstance(image, bytes) else str(image).encode())[:32]


def image_column(schema: pa.Schema) -> str | None:
    """The column of encoded images: `struct<bytes, path>` as on Hugging Face, or plain binary."""
    structs = [f.name for f in schema if pa.types.is_struct(f.type) and "bytes" in f.type.names]
    binary = [f.name for f in schema if f.type in (pa.binary(), pa.large_binary())]
    return next(iter(structs + binary), None)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """N images in file order. Every array has length N."""

    ids: np.ndarray
    labels: np.ndarray  # indices into `classes`
    classes: tuple[str, ...]
    files: tuple[str, ...]  # the distinct source files
    sources: np.ndarray  # indices into `files`
    rows: np.ndarray  # row within a Parquet file, or WHOLE_FILE
    known_digests: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> Self:
        """The images at a boolean mask or at ascending indices."""
        return replace(
            self,
            ids=self.ids[rows],
            labels=self.labels[rows],
            sources=self.sources[rows],
            rows=self.rows[rows],
            known_digests=None if self.known_digests is None else self.known_digests[rows],
        )

    def counts(self) -> dict[str, int]:
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def distinct_counts(self) -> dict[str, int]:
        """Like `counts`, with the copies of an image in one class counted once."""
        pairs = set(zip(self.labels.tolist(), self.digests, strict=True))
        counts = Counter(label for label, _ in pairs)
        return {name: counts[label] for label, name in enumerate(self.classes)}

    def group(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """One value for each image, parted by class. Empty classes are left out."""
        return {self.classes[k]: values[self.labels == k] for k in np.unique(self.labels)}

    def only(self, classes: Sequence[str]) -> Self:
        return self.take(np.isin(self.labels, [self.classes.index(name) for name in classes]))

    def first_per_class(self, limit: int | None) -> Self:
        if limit is None:
            return self
        order = np.argsort(self.labels, kind="stable")
        ranks = np.arange(len(self)) - np.searchsorted(self.labels[order], self.labels[order])
        return self.take(np.sort(order[ranks < limit]))

    def encoded(self) -> Iterator[Encoded]:
        """Each image's bytes in order or, in its place, why they could not be read."""
        start = 0
        for source, run in groupby(self.sources.tolist()):
            rows = self.rows[start : start + len(list(run))]
            start += len(rows)
            if rows[0] == WHOLE_FILE:
                yield _file_bytes(self.files[source])
            else:
                yield from _parquet_rows(self.files[source], rows)

    @property
    def digests(self) -> np.ndarray:
        """Content digests. The first use reads every image once."""
        if self.known_digests is None:
            found = np.array([digest(image) for image in self.encoded()], dtype=object)
            object.__setattr__(self, "known_digests", found)
            return found
        return self.known_digests

    @property
    def fingerprint(self) -> str:
        """Names the images' content, order and classes, wherever they are stored."""
        return make_key(self.digests.tolist(), self.labels.tolist(), self.classes)

    def save(self, store: str) -> Artifact:
        """Store the list (not the images), so that tasks can pass it by reference."""
        place = self.ids.tolist(), self.files, self.sources.tolist(), self.rows.tolist()
        artifact = Artifact(store, f"images/{make_key(self.fingerprint, place)}")
        if not artifact.exists():
            columns = {"id": self.ids, "label": self.labels, "digest": self.digests}
            table = pa.table(columns | {"source": self.sources, "row": self.rows})
            about = {"classes": self.classes, "files": self.files}
            artifact.write(
                {"images.parquet": parquet_bytes(table), "about.json": json_bytes(about)}
            )
        return artifact

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        table, about = artifact.read_table("images.parquet"), artifact.read_json("about.json")
        ids, labels, sources, rows, digests = (
            table[name].to_numpy() for name in ("id", "label", "source", "row", "digest")
        )
        classes, files = tuple(about["classes"]), tuple(about["files"])
        return cls(ids, labels, classes, files, sources, rows, digests)


def _file_bytes(path: str) -> Encoded:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        return UnreadableImage(f"cannot be opened: {error.strerror}")


def _parquet_rows(path: str, rows: np.ndarray) -> Iterator[Encoded]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            start = 0
            for batch in file.iter_batches(256, columns=[image_column(file.schema_arrow)]):
                low, high = np.searchsorted(rows, [start, start + len(batch)])
                for cell in batch.column(0).take(rows[low:high] - start).to_pylist():
                    data = cell["bytes"] if isinstance(cell, dict) else cell
                    yield UnreadableImage("the row holds no image bytes") if data is None else data
                if high == len(rows):
                    return
                start += len(batch)
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error
    raise UserError(f"{path} changed while it was in use. Run the command again.")
