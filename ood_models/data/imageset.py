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
from ood_models.data.decoding.decode import Encoded, UnreadableImage, decode, read_file
from ood_models.data.sources.image_column import image_column, path_roots, resolve_file
from ood_models.data.sources.names import path_text
from ood_models.errors import UserError
from ood_models.storage.artifact import Artifact, checksum, json_bytes, make_key, parquet_bytes

WHOLE_FILE = -1
SAMPLE_SIZE = 64
PACK_FILE = "bytes.safetensors"
Place = tuple[str, int]
"""An image's file, and its row there if that is Parquet."""


def digest(image: Encoded) -> str:
    """A hash of an image's bytes (or of its read error), under which its features are cached."""
    return checksum(image if isinstance(image, bytes) else str(image).encode())[:32]


def merge_groups(groups: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """(N,) `groups`, merged wherever rows share one of `names`. An empty name merges nothing."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    labels = [f"group {name}" if name else own for name, own in zip(names, groups, strict=True)]
    nodes, ends = np.unique([*groups, *labels], return_inverse=True)
    links = coo_array((np.ones(len(groups)), tuple(ends.reshape(2, -1))), (len(nodes),) * 2)
    parts = connected_components(links, directed=False)[1]
    first = np.unique(parts, return_index=True)[1]
    return nodes[first[parts[ends[: len(groups)]]]].astype(object)


def place_text(place: Place) -> str:
    """A file's path, with `#ROW` for a row of Parquet."""
    file, row = place
    return path_text(file) + ("" if row == WHOLE_FILE else f"#{row}")


@dataclass(frozen=True, eq=False)
class ImageSet:
    """References to N labelled images in files, Parquet rows or packs. Every array is (N,).

    They are in file order. A pack is a file of encoded images in the artifact store.
    """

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

    @classmethod
    def empty(cls) -> Self:
        """A set of no images."""
        none = np.empty(0, int)
        return cls(np.empty(0, object), none, (), (), none, none)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> Self:
        """The images selected by a boolean mask or by indices, which for Parquet must ascend."""
        arrays = [name for name, value in vars(self).items() if isinstance(value, np.ndarray)]
        return replace(self, **{name: getattr(self, name)[rows] for name in arrays})

    def with_notes(self, *notes: str) -> Self:
        """A copy with more notes for the user."""
        return replace(self, notes=(*self.notes, *notes))

    def counts(self) -> dict[str, int]:
        """The number of images in each class, empty classes included."""
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def distinct_counts(self) -> dict[str, int]:
        """Like `counts`, with the copies of an image in one class counted once."""
        pairs = set(zip(self.labels.tolist(), self.digests, strict=True))
        counts = Counter(label for label, _ in pairs)
        return {name: counts[label] for label, name in enumerate(self.classes)}

    def group(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Split per-image `values` (N, ...) by class name. Empty classes are left out."""
        return {self.classes[k]: values[self.labels == k] for k in np.unique(self.labels)}

    def only(self, classes: Sequence[str]) -> Self:
        """The images of the named classes. Labels and the list of classes stay as they are."""
        return self.take(np.isin(self.labels, [self.classes.index(name) for name in classes]))

    def without(self, digests: Collection[str]) -> Self:
        """The images whose digest is not in `digests`."""
        return self.take(np.array([name not in digests for name in self.digests], dtype=bool))

    def relabelled(self, classes: Sequence[str]) -> Self:
        """The same images with labels that index `classes`, which must hold each one's class."""
        index = {name: number for number, name in enumerate(classes)}
        labels = np.array([index.get(name, -1) for name in self.classes], dtype=int)[self.labels]
        return replace(self, labels=labels, classes=tuple(classes))

    def first_per_class(self, limit: int | None) -> Self:
        """The first `limit` images of each class, in their original order. None keeps all."""
        if limit is None:
            return self
        order = np.argsort(self.labels, kind="stable")
        ranks = np.arange(len(self)) - np.searchsorted(self.labels[order], self.labels[order])
        return self.take(np.sort(order[ranks < limit]))

    def encoded(self) -> Iterator[Encoded]:
        """Yield each image's file bytes in order, or an `UnreadableImage` in its place."""
        start = 0
        for source, run in groupby(self.sources.tolist()):
            part = slice(start, start := start + len(list(run)))
            rows, file = self.rows[part], self.files[source]
            if self.store and self.sizes is not None:
                yield from _read_pack(Artifact(self.store, file), rows, self.sizes[part])
            elif rows[0] == WHOLE_FILE:
                yield from [read_file(file)] * len(rows)
            else:
                yield from _read_parquet(file, rows)

    def verified(self) -> Iterator[Encoded]:
        """Like `encoded`, but raise if an image no longer matches its digest."""
        for name, expected, data in zip(self.ids, self.digests, self.encoded(), strict=True):
            if digest(data) != expected:
                raise UserError(f"{name} changed while it was in use. Run the command again.")
            yield data

    def longest_side(self, most: int) -> int:
        """The longest side, in pixels, in a sample of the images, capped at `most`."""
        sides = [1]
        for data in self.take(evenly_spaced(len(self), SAMPLE_SIZE)).encoded():
            with suppress(UnreadableImage):
                sides += decode(data, most).shape[:2]
            if max(sides) >= most:
                return most
        return max(sides)

    @property
    def random_access(self) -> bool:
        """Whether any one image can be read alone: true of files and packs, not of Parquet."""
        return self.store is not None or bool((self.rows == WHOLE_FILE).all())

    @property
    def digests(self) -> np.ndarray:
        """(N,) content hashes. The first use reads every image once."""
        if self.known_digests is None:
            found = np.array([digest(image) for image in self.encoded()], dtype=object)
            object.__setattr__(self, "known_digests", found)
            return found
        return self.known_digests

    @property
    def groups(self) -> np.ndarray:
        """(N,) group names, by default the digests. A split keeps each group on one side."""
        return self.digests if self.known_groups is None else self.known_groups

    def with_groups(self, names: Sequence[str]) -> Self:
        """A copy whose groups are merged wherever images share one of the (N,) `names`."""
        return replace(self, known_groups=merge_groups(self.groups, names))

    @property
    def places(self) -> list[Place]:
        """Where each image is. The file is empty for one that is in a pack."""
        files = [""] * len(self.files) if self.store else self.files
        return [(files[n], row) for n, row in zip(self.sources, self.rows.tolist(), strict=True)]

    @property
    def paths(self) -> list[str]:
        """Each image's `place_text`, or its id if it is in a pack."""
        return self.ids.tolist() if self.store else list(map(place_text, self.places))

    @property
    def fingerprint(self) -> str:
        """A hash of the images' content, order and classes, wherever they are stored."""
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
        """Read a list that `save` stored."""
        table, about = artifact.read_table("images.parquet"), artifact.read_json("about.json")
        columns = {name: table[name].to_numpy() for name in table.column_names}
        ids, labels, sources, rows = (columns[name] for name in ("id", "label", "source", "row"))
        digests, sizes, groups = map(columns.get, ("digest", "size", "group"))
        classes, files = tuple(about["classes"]), tuple(about["files"])
        store = None if sizes is None else artifact.store
        return cls(ids, labels, classes, files, sources, rows, digests, store, sizes, groups)


def _read_pack(pack: Artifact, offsets: np.ndarray, sizes: np.ndarray) -> Iterator[Encoded]:
    """Yield the images at byte `offsets` in a pack. A negative size marks an error's text."""
    with pack.open(PACK_FILE) as file:
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            data = file.read_at(abs(size), offset)
            yield data if size >= 0 else UnreadableImage(data.decode())


def _read_parquet(path: str, rows: np.ndarray) -> Iterator[Encoded]:
    """Yield the images in the ascending `rows` of a Parquet file, streaming it in batches."""
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            start, starts = 0, path_roots(Path(path))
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
    file = next(filter(os.path.isfile, (resolve_file(start, held) for start in starts)), None)
    return read_file(file) if file else UnreadableImage(f"the row names {held}, which is not there")
