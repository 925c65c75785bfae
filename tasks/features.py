"""Extract features once, here or on Ray's workers, and hand out references to them."""

import time

from prefect import task

from mood.infra import workspace
from mood.infra.cluster import remote
from mood.infra.workspace.terminal import notify, progress
from mood.tasks.options import RETRIED
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import pack
from ood_models.evaluation.fitting import FeatureSet
from ood_models.features.extraction import extract, feature_cache, uncached_images
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.storage.artifact import Artifact

WORTH_SEVERAL_GPUS = 50_000  # images; fewer are done before Ray has started


@task(**RETRIED)
def extract_features(
    sets: list[Artifact], networks: tuple[Network, ...], hardware: Hardware
) -> tuple[list[FeatureSet], int]:
    """The sets' features, and how many were not yet cached."""
    store, runtime, started = workspace.storage(), hardware.runtime, time.monotonic()
    images, count = [ImageSet.load(each) for each in sets], 0
    for network in networks:
        cache = feature_cache(store, network, runtime)
        with workspace.lock(cache.root.key):
            missing = [each for each in uncached_images(images, cache) if len(each)]
            count += (total := sum(map(len, missing)))
            if total and (not hardware.local or (hardware.gpus > 1 and total > WORTH_SEVERAL_GPUS)):
                _on_ray(missing, network, hardware)
            elif total:
                extract(missing, network, runtime, store, progress)
    seconds = time.monotonic() - started
    how = f"{runtime.device}, {runtime.effective_precision(networks[0])}"
    notify(
        f"Extracted {count:,} images in {seconds:.0f} s ({how})"
        if count
        else "All features were cached"
    )
    return [FeatureSet(each, networks, runtime) for each in sets], count


def _on_ray(missing: list[ImageSet], network: Network, hardware: Hardware) -> None:
    store = workspace.storage()
    with progress("Copying images and weights to the storage", None):
        networks = (network.copied_to(store),)
        lists = [(s if hardware.local and s.random_access else pack(s, store)) for s in missing]
        request = [FeatureSet(each.save(store), networks, hardware.runtime) for each in lists]
    remote.counted(
        "mood.infra.cluster.ray_tasks:extract", request, "Extracting features", sum(map(len, lists))
    )
