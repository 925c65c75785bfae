"""Fill the feature cache: only what it lacks, in shards that survive an interruption."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.features.embeddings import Extracted, FeatureCache
from ood_models.inference.encoder import Embedding, Encoder
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.progress import Progress, silent
from ood_models.storage.artifact import Artifact, make_key

VERSION = 4  # Raise it when a change to decoding, resizing or the forward pass changes features.
SHARD_ROWS, SHARD_SECONDS = 8192, 20.0


def feature_cache(store: str, network: Network, runtime: Runtime) -> FeatureCache:
    key = make_key(VERSION, network.identity, runtime.effective_precision(network))
    return FeatureCache(Artifact(store, f"features/{key}"))


def read_features(
    images: ImageSet, networks: Sequence[Network], runtime: Runtime, store: str
) -> Extracted:
    """The first network's cached features, with its head and any second network's."""
    found = [feature_cache(store, network, runtime).read(images) for network in networks]
    headed = [replace(e.features, head=n.head()) for e, n in zip(found, networks, strict=True)]
    return replace(found[0], features=replace(headed[0], second=next(iter(headed[1:]), None)))


def uncached_images(sets: Sequence[ImageSet], cache: FeatureCache) -> list[ImageSet]:
    """Of each set, the images whose features are not cached. A copy of one is left out."""
    missing = cache.missing([name for images in sets for name in images.digests])
    parts = []
    for images in sets:
        rows = {name: row for row, name in enumerate(images.digests) if name in missing}
        missing.difference_update(rows)
        parts.append(images.take(np.array(sorted(rows.values()), dtype=int)))
    return parts


def extract(
    sets: Sequence[ImageSet],
    network: Network,
    runtime: Runtime,
    store: str,
    progress: Progress = silent,
) -> int:
    """Cache the features of every image in `sets`. Returns how many had to be computed."""
    cache = feature_cache(store, network, runtime)
    parts = uncached_images(sets, cache)
    digests = [name for images in parts for name in images.digests]
    if not digests:
        return 0
    shard: dict[str, Embedding] = {}

    def flush() -> None:
        if shard:
            cache.add(list(shard), list(shard.values()))
            shard.clear()

    results = Encoder(network, runtime).embed(chain(*(each.verified() for each in parts)))
    with progress("Extracting features", len(digests)) as advance, closing(results):
        try:
            due = time.monotonic() + SHARD_SECONDS
            for name, result in zip(digests, results, strict=True):
                shard[name] = result
                advance(1)
                if len(shard) == SHARD_ROWS or time.monotonic() > due:
                    flush()
                    due = time.monotonic() + SHARD_SECONDS
        finally:
            flush()
    return len(digests)
