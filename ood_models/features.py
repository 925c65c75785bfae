"""Embeddings, and the Parquet cache in which each image's is kept once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from ood_models.data.decode import UnreadableImage
from ood_models.data.imageset import ImageSet
from ood_models.store import Artifact, MissingArtifact, make_key, parquet_bytes


@dataclass(frozen=True, eq=False)
class Features:
    """Raw (N, d) embeddings. `network` names what made them, so that two kinds never mix."""

    embeddings: np.ndarray
    labels: np.ndarray
    network: str = ""

    def __len__(self) -> int:
        return len(self.embeddings)

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(self, embeddings=self.embeddings[rows], labels=self.labels[rows])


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
        wanted = set(images.digests)
        vectors: dict[str, np.ndarray] = {}
        errors: dict[str, str] = {}
        for shard, found in self._shards(wanted):
            try:
                table = shard.read_table("features.parquet").take(list(found.values()))
            except MissingArtifact:
                continue
            columns = table["embedding"].to_numpy(), table["error"].to_pylist()
            for digest, vector, error in zip(found, *columns, strict=True):
                if error is None:
                    vectors[digest] = vector
                else:
                    errors[digest] = error
            wanted.difference_update(found)
        if wanted:
            raise MissingArtifact(f"{self.root.location()} lacks {len(wanted)} images' features")

        readable = images.take(np.array([d in vectors for d in images.digests], dtype=bool))
        embeddings = np.array([vectors[digest] for digest in readable.digests], dtype=np.float32)
        pairs = zip(images.ids, images.digests, strict=True)
        return Extracted(
            readable,
            Features(embeddings, readable.labels, self.root.key),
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
