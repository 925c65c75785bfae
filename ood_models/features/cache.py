"""The Parquet cache, in which each image's features are kept once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.imageset import ImageSet
from ood_models.features.embeddings import Features
from ood_models.storage.artifact import Artifact, MissingArtifact, make_key, parquet_bytes
from ood_models.storage.spill import empty_matrix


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
        """Write one shard: for each image's digest, its (d,) features or why it has none."""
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
        """The images' features in their own order. Every one must have been added."""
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
