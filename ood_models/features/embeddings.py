"""Embeddings, and the Parquet cache in which each image's is kept once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

import numpy as np
import pyarrow as pa

from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError
from ood_models.storage.artifact import Artifact, MissingArtifact, make_key, parquet_bytes
from ood_models.storage.spill import empty_matrix

T = TypeVar("T")
HeadKind = Literal["linear", "cosine"]
CHUNK_ROWS = 2048


def squared_lengths(rows: np.ndarray) -> np.ndarray:
    """Each row's squared length."""
    return np.einsum("nd,nd->n", rows, rows)


def l2_normalise(embeddings: np.ndarray) -> np.ndarray:
    """Rows scaled to length 1, in float64. An all-zero row stays zero."""
    rows = embeddings.astype(np.float64)
    rows /= np.maximum(np.sqrt(squared_lengths(rows)), 1e-30)[:, None]
    return rows


@dataclass(frozen=True, eq=False)
class Head:
    """A classifier's last layer: h·Wᵀ + b, or for the cosine kind scale·cos(h, w_k)."""

    weight: np.ndarray  # (K, d)
    bias: np.ndarray  # (K,); zeros for the cosine kind
    kind: HeadKind = "linear"
    scale: float = 1.0

    def cosines(self, embeddings: np.ndarray) -> np.ndarray:
        return l2_normalise(embeddings) @ l2_normalise(self.weight).T

    def logits(self, embeddings: np.ndarray) -> np.ndarray:
        """(N, K) float64."""
        if self.kind == "cosine":
            return self.scale * self.cosines(embeddings)
        return embeddings.astype(np.float64) @ self.weight.T + self.bias


@dataclass(frozen=True, eq=False)
class Features:
    """Raw (N, d) embeddings. `network` names what made them, so that two kinds never mix.

    The last three fields are there for the detectors that declare a need for them.
    """

    embeddings: np.ndarray
    labels: np.ndarray
    network: str = ""
    head: Head | None = None
    second: "Features | None" = None  # the same images through a second network
    held_out: "Features | None" = None  # while fitting: ID images that no network trained on
    noise: "Features | None" = None  # while fitting: images of Gaussian noise

    @property
    def logits(self) -> np.ndarray:
        return required(self.head, "a classifier's head").logits(self.embeddings)

    def __len__(self) -> int:
        return len(self.embeddings)

    def take(self, rows: np.ndarray | slice) -> Self:
        second = None if self.second is None else self.second.take(rows)
        return replace(
            self, embeddings=self.embeddings[rows], labels=self.labels[rows], second=second
        )

    def chunks(self) -> Iterator[Self]:
        """A few thousand rows at a time, which bounds the memory of whatever is made from them."""
        for start in range(0, len(self), CHUNK_ROWS):
            yield self.take(slice(start, start + CHUNK_ROWS))


def required(value: T | None, what: str) -> T:
    if value is None:
        raise UserError(f"This needs {what}, which these features lack.")
    return value


@dataclass(frozen=True, eq=False)
class Extracted:
    """The readable images with their features, row for row, and the reason for each other id."""

    images: ImageSet
    features: Features
    unreadable: dict[str, str]


@dataclass(frozen=True)
class FeatureCache:
    """One network's features in shards, found by image content."""

    root: Artifact

    def add(self, digests: Sequence[str], results: Sequence[np.ndarray | UnreadableImage]) -> None:
        errors = [None if isinstance(r, np.ndarray) else str(r) for r in results]
        vectors = [r if isinstance(r, np.ndarray) else None for r in results]
        table = pa.table(
            {
                "digest": pa.array(digests, pa.string()),
                "embedding": pa.array(vectors, pa.list_(pa.float32())),
                "error": pa.array(errors, pa.string()),
            }
        )
        (self.root / make_key(digests)).write(
            {
                "features.parquet": parquet_bytes(table),
                "digests.parquet": parquet_bytes(table.select(["digest"])),
            }
        )

    def missing(self, digests: Sequence[str]) -> set[str]:
        """The digests that no undamaged shard holds."""
        wanted = set(digests)
        for shard, found in self._shards(wanted):
            if shard.exists():
                wanted.difference_update(found)
        return wanted

    def read(self, images: ImageSet) -> Extracted:
        digests, first, copy_of = np.unique(images.digests, return_index=True, return_inverse=True)
        # Kept in the images' order, which is the order in which they will be used.
        slots = dict(zip(digests.tolist(), first.tolist(), strict=True))
        wanted, held = set(slots), None
        errors: dict[str, str] = {}
        for shard, found in self._shards(wanted):
            try:
                table = shard.read_table("features.parquet").take(list(found.values()))
            except MissingArtifact:
                continue
            reasons = dict(zip(found, table["error"].to_pylist(), strict=True))
            errors |= {digest: why for digest, why in reasons.items() if why is not None}
            if rows := [slots[digest] for digest, why in reasons.items() if why is None]:
                vectors = table["embedding"].combine_chunks().flatten().to_numpy()
                held = (
                    empty_matrix(len(images), len(vectors) // len(rows)) if held is None else held
                )
                held[np.array(rows)] = vectors.reshape(len(rows), -1)
            wanted.difference_update(found)
        if wanted:
            raise MissingArtifact(f"{self.root.location()} lacks {len(wanted)} images' features")

        readable = np.array([digest not in errors for digest in images.digests], dtype=bool)
        embeddings = empty_matrix(0, 0) if held is None else held[first[copy_of][readable]]
        pairs = zip(images.ids, images.digests, strict=True)
        return Extracted(
            images.take(readable),
            Features(embeddings, images.labels[readable], self.root.key),
            {name: errors[digest] for name, digest in pairs if digest in errors},
        )

    def _shards(self, wanted: set[str]) -> Iterator[tuple[Artifact, dict[str, int]]]:
        """Each shard that holds some of `wanted`, which the caller may shrink, with their rows."""
        for shard in self.root.children():
            if not wanted:
                return
            try:
                digests = shard.read_table("digests.parquet")["digest"].to_pylist()
            except MissingArtifact:
                continue
            if found := {digest: row for row, digest in enumerate(digests) if digest in wanted}:
                yield shard, found
