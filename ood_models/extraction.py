"""Fill the feature cache: only what it lacks, in shards that survive an interruption."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from ood_models.data.imageset import Encoded, ImageSet, digest
from ood_models.errors import UserError
from ood_models.features import FeatureCache
from ood_models.networks.encoder import Embedding, Encoder
from ood_models.networks.network import Network
from ood_models.networks.runtime import Runtime
from ood_models.progress import Progress, silent
from ood_models.store import Artifact, make_key

VERSION = 1  # Raise it when a change to decoding, resizing or the forward pass changes features.
SHARD_ROWS, SHARD_SECONDS = 8192, 20.0


def feature_cache(store: str, network: Network, runtime: Runtime) -> FeatureCache:
    key = make_key(VERSION, network.identity, runtime.precision)
    return FeatureCache(Artifact(store, f"features/{key}"))


def extract(
    sets: Sequence[ImageSet],
    network: Network,
    runtime: Runtime,
    store: str,
    progress: Progress = silent,
) -> int:
    """Cache the features of every image in `sets`. Returns how many had to be computed."""
    cache = feature_cache(store, network, runtime)
    missing = cache.missing([name for images in sets for name in images.digests])
    total = len(missing)
    if not total:
        return 0

    in_flight: deque[str] = deque()

    def stream() -> Iterator[Encoded]:
        for images in sets:
            todo = images.take(np.array([name in missing for name in images.digests], dtype=bool))
            for name, expected, data in zip(todo.ids, todo.digests, todo.encoded(), strict=True):
                if digest(data) != expected:
                    raise UserError(f"{name} changed while it was in use. Run the command again.")
                if expected in missing:  # Otherwise it is a copy of an image just sent.
                    missing.remove(expected)
                    in_flight.append(expected)
                    yield data

    shard: dict[str, Embedding] = {}

    def flush() -> None:
        if shard:
            cache.add(list(shard), list(shard.values()))
            shard.clear()

    results = Encoder(network, runtime).embed(stream())
    with progress("Extracting features", total) as advance, closing(results):
        try:
            due = time.monotonic() + SHARD_SECONDS
            for result in results:
                shard[in_flight.popleft()] = result
                advance(1)
                if len(shard) == SHARD_ROWS or time.monotonic() > due:
                    flush()
                    due = time.monotonic() + SHARD_SECONDS
        finally:
            flush()
    return total
