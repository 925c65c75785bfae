"""A list of labelled images that streams their bytes from where they already are."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ood_models.batching import evenly_spaced
from ood_models.data.decoding.decode import UnreadableImage, decode, read_file
from ood_models.data.sources.image_column import file_at, image_column, roots
from ood_models.errors import UserError
from ood_models.storage.artifact import Artifact, checksum, json_bytes, make_key, parquet_bytes

WHOLE_FILE = -1
SAMPLED = 64
PACK = "bytes.safetensors"
Encoded = bytes | UnreadableImage


def digest(image: Encoded) -> str:
    """The name of an image's content, under which its features are cached."""
    return checksum(image if isinstance(image, bytes) else str(image).encode())[:32]


@dataclass(frozen=True, eq=False)
class ImageSet:
    """N images in file order. Every array has length N."""

    ids: np.ndarray
    labels: np.ndarray  # indices into `classes`
    classes: tuple[str, ...]
    files: tuple[str, ...]  # the distinct source files
    sources: np.ndarray  # indices into `files`
    rows: np.ndarray  # row within a Parquet file, byte within a pack, or WHOLE_FILE
    known_digests: np.ndarray | None = None
    store: str | None = None  # If set, `files` are the keys of packs in this store.
    sizes: np.ndarray | None = None  # In a pack, each image's bytes; negative for an error's text.
    known_groups: np.ndarray | None = None
    notes: tuple[str, ...] = ()  # Sentences for the user on what was left out. Never saved.

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> Self:
        """The images at a boolean mask or at indices, which for Parquet must ascend."""
        return replace(
            self,
            ids=self.ids[rows],
            labels=self.labels[rows],
            sources=self.sources[rows],
            rows=self.rows[rows],
            known_digests=None if self.known_digests is None else self.known_digests[rows],
            sizes=None if self.sizes is None else self.sizes[rows],
            known_groups=None if self.known_groups is None else self.known_groups[rows],
        )

    def noted(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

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

    def without(self, digests: Collection[str]) -> Self:
        return self.take(np.array([name not in digests for name in self.digests], dtype=bool))

    def relabelled(self, classes: Sequence[str]) -> Self:
        """The same images with labels that index `classes`, which must hold each one's class."""
        index = {name: number for number, name in enumerate(classes)}
        labels = np.array([index.get(name, -1) for name in self.classes], dtype=int)[self.labels]
        return replace(self, labels=labels, classes=tuple(classes))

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
            part = slice(start, start := start + len(list(run)))
            rows, file = self.rows[part], self.files[source]
            if self.store and self.sizes is not None:
                yield from _packed(Artifact(self.store, file), rows, self.sizes[part])
            elif rows[0] == WHOLE_FILE:
                yield from [read_file(file)] * len(rows)
            else:
                yield from _parquet_rows(file, rows)

    def verified(self) -> Iterator[Encoded]:
        """Like `encoded`, making sure that each image is still the one that was listed."""
        for name, expected, data in zip(self.ids, self.digests, self.encoded(), strict=True):
            if digest(data) != expected:
                raise UserError(f"{name} changed while it was in use. Run the command again.")
            yield data

    def natural_side(self, most: int) -> int:
        """The longest side in a sample of the images, up to `most`."""
        sides = [1]
        for data in self.take(evenly_spaced(len(self), SAMPLED)).encoded():
            with suppress(UnreadableImage):
                sides += decode(data, most).shape[:2] if isinstance(data, bytes) else ()
            if max(sides) >= most:
                return most
        return max(sides)

    @property
    def random_access(self) -> bool:
        return self.store is not None or bool((self.rows == WHOLE_FILE).all())

    @property
    def digests(self) -> np.ndarray:
        """Content digests. The first use reads every image once."""
        if self.known_digests is None:
            found = np.array([digest(image) for image in self.encoded()], dtype=object)
            object.__setattr__(self, "known_digests", found)
            return found
        return self.known_digests

    @property
    def groups(self) -> np.ndarray:
        """A name for each image, shared by those that a split must keep together."""
        return self.digests if self.known_groups is None else self.known_groups

    def grouped(self, names: Sequence[str]) -> Self:
        """Images with the same name stay together too. An empty name joins nothing."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        labels = [
            f"group {name}" if name else own for name, own in zip(names, self.groups, strict=True)
        ]
        nodes, ends = np.unique([*self.groups, *labels], return_inverse=True)
        links = coo_array((np.ones(len(self)), tuple(ends.reshape(2, -1))), (len(nodes),) * 2)
        parts = connected_components(links, directed=False)[1]
        first = np.unique(parts, return_index=True)[1]
        return replace(self, known_groups=nodes[first[parts[ends[: len(self)]]]].astype(object))

    @property
    def fingerprint(self) -> str:
        """Names the images' content, order and classes, wherever they are stored."""
        return make_key(self.digests.tolist(), self.labels.tolist(), self.classes)

    def save(self, store: str) -> Artifact:
        """Store the list (not the images), so that tasks can pass it by reference."""
        place = self.ids.tolist(), self.files, self.sources.tolist(), self.rows.tolist()
        optional = {"size": self.sizes, "group": self.known_groups}
        extras = {name: each.tolist() for name, each in optional.items() if each is not None}
        artifact = Artifact(store, f"images/{make_key(self.fingerprint, place, extras)}")
        if not artifact.exists():
            columns = {"id": self.ids, "label": self.labels, "digest": self.digests}
            table = pa.table(columns | {"source": self.sources, "row": self.rows} | extras)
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
        sizes, groups = (
            table[name].to_numpy() if name in table.column_names else None
            for name in ("size", "group")
        )
        store = None if sizes is None else artifact.store
        return cls(ids, labels, classes, files, sources, rows, digests, store, sizes, groups)


def _packed(pack: Artifact, offsets: np.ndarray, sizes: np.ndarray) -> Iterator[Encoded]:
    with pack.open(PACK) as file:
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            data = file.read_at(abs(size), offset)
            yield data if size >= 0 else UnreadableImage(data.decode())


def _parquet_rows(path: str, rows: np.ndarray) -> Iterator[Encoded]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            start, starts = 0, roots(Path(path))
            for batch in file.iter_batches(256, columns=[image_column(file.schema_arrow, path)]):
                low, high = np.searchsorted(rows, [start, start + len(batch)])
                for cell in batch.column(0).take(rows[low:high] - start).to_pylist():
                    yield _cell_bytes(cell, starts)
                if high == len(rows):
                    return
                start += len(batch)
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error
    raise UserError(f"{path} changed while it was in use. Run the command again.")


def _cell_bytes(cell: dict[str, Any] | bytes | str | None, starts: list[Path]) -> Encoded:
    """A row's own bytes, or those of the file that it names from one of the folders in `starts`."""
    held = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    if not isinstance(held, str):
        return UnreadableImage("the row holds no image bytes") if held is None else held
    file = next(filter(os.path.isfile, (file_at(start, held) for start in starts)), None)
    return read_file(file) if file else UnreadableImage(f"the row names {held}, which is not there")
