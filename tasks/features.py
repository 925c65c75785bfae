"""Extract features once, and hand out references to them."""

import threading
import time
from dataclasses import dataclass
from functools import lru_cache

from prefect import task

from mood.infra import workspace
from mood.infra.terminal import progress, say
from ood_models.data.imageset import ImageSet
from ood_models.extraction import extract, feature_cache
from ood_models.features import Extracted, FeatureCache
from ood_models.networks.network import Network
from ood_models.networks.runtime import Runtime
from ood_models.store import Artifact

_loading = threading.Lock()


@dataclass(frozen=True)
class FeatureSet:
    """A reference to one network's features of one list of images."""

    images: Artifact
    cache: FeatureCache

    @property
    def key(self) -> tuple[str, str]:
        return self.images.key, self.cache.root.key

    def load(self) -> Extracted:
        with _loading:  # Subflows start together, and should share one copy.
            return _load(self)


@lru_cache(maxsize=4)
def _load(features: FeatureSet) -> Extracted:
    return features.cache.read(ImageSet.load(features.images))


@task
def extract_features(
    sets: list[Artifact], network: Network, runtime: Runtime
) -> tuple[list[FeatureSet], int]:
    """The sets' features, and how many images were not yet cached."""
    store, started = workspace.storage(), time.monotonic()
    cache = feature_cache(store, network, runtime)
    with workspace.lock(cache.root.key):
        count = extract([ImageSet.load(each) for each in sets], network, runtime, store, progress)
    seconds = time.monotonic() - started
    say(
        f"Extracted {count:,} images in {seconds:.0f} s ({runtime.device}, {runtime.precision})"
        if count
        else "All features were cached"
    )
    return [FeatureSet(images, cache) for images in sets], count
