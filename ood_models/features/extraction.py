"""Fill the feature cache: only what it lacks, in shards that survive an interruption."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.features.cache import Extracted, FeatureCache
from ood_models.features.embeddings import POOLED
from ood_models.features.readouts import make_readout
from ood_models.inference.encoder import Embedding, Encoder
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.progress import Progress, silent
from ood_models.settings.specs import code_version
from ood_models.storage.artifact import Artifact, make_key

VERSION = 4  # Raise it when a change to decoding, resizing or the forward pass changes features.
SHARD_ROWS, SHARD_SECONDS = 8192, 20.0


def feature_cache(
    store: str, network: Network, runtime: Runtime, readout: str = POOLED
) -> FeatureCache:
    """The cache of one readout of one network. Its key covers all that decides the features."""
    made = make_readout(readout)
    precision = runtime.effective_precision(network, made.gradients)
    key = make_key(
        VERSION, network.identity, precision, type(made).__name__, made, code_version(readout)
    )
    return FeatureCache(Artifact(store, f"features/{key}"))


def read_features(
    images: ImageSet,
    networks: Sequence[Network],
    runtime: Runtime,
    store: str,
    readout: str = POOLED,
) -> Extracted:
    """The first network's cached features, with its head and any second network's."""
    found = [feature_cache(store, each, runtime, readout).read(images) for each in networks]
    headed = [replace(e.features, head=n.head()) for e, n in zip(found, networks, strict=True)]
    return replace(found[0], features=replace(headed[0], second=next(iter(headed[1:]), None)))


def uncached_images(sets: Sequence[ImageSet], *caches: FeatureCache) -> list[ImageSet]:
    """Of each set, the images that any of the caches lacks. A copy of one is left out."""
    digests = [name for images in sets for name in images.digests]
    missing, parts = {name for cache in caches for name in cache.missing(digests)}, []
    for images in sets:
        rows = {name: row for row, name in enumerate(images.digests) if name in missing}
        missing.difference_update(rows)
        parts.append(images.take(np.array(sorted(rows.values()), dtype=int)))
    return parts


def write_shards(caches: Sequence[FeatureCache], results: dict[str, tuple[Embedding, ...]]) -> None:
    """Add a shard to each readout's cache, from every readout of each image's digest."""
    for cache, column in zip(caches, zip(*results.values(), strict=True), strict=False):
        cache.add(list(results), column)


def extract(
    sets: Sequence[ImageSet],
    network: Network,
    runtime: Runtime,
    store: str,
    progress: Progress = silent,
    readouts: Sequence[str] = (POOLED,),
) -> int:
    """Cache the `readouts` of every image in `sets`. Returns how many images had to be run."""
    caches = [feature_cache(store, network, runtime, each) for each in readouts]
    parts = uncached_images(sets, *caches)
    digests = [name for images in parts for name in images.digests]
    if not digests:
        return 0
    shard: dict[str, tuple[Embedding, ...]] = {}
    encoder = Encoder(network, runtime, readouts=readouts)
    results = encoder.read(chain(*(each.verified() for each in parts)))
    with progress("Extracting features", len(digests)) as advance, closing(results):
        try:
            due = time.monotonic() + SHARD_SECONDS
            for name, result in zip(digests, results, strict=True):
                shard[name] = result
                advance(1)
                if len(shard) == SHARD_ROWS or time.monotonic() > due:
                    write_shards(caches, shard)
                    shard, due = {}, time.monotonic() + SHARD_SECONDS
        finally:
            write_shards(caches, shard)
    return len(digests)
