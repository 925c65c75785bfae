"""Extract features once, here or on Ray's workers, and hand out references to them."""

import time
from collections.abc import Sequence
from dataclasses import replace

from mood.infra import workspace
from mood.infra.cluster import remote
from mood.infra.workspace.terminal import notify, progress
from mood.tasks.step import step
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import pack
from ood_models.features import extraction
from ood_models.features.references import FeatureSet, FeatureSets, ImageLists
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.plans.base import Plan
from ood_models.storage.artifact import Artifact

WORTH_SEVERAL_GPUS = 50_000  # images; fewer are done before Ray has started


@step
def extract(
    plan: Plan,
    images: ImageLists,
    networks: Sequence[Network | Artifact],
    detectors: Sequence[str] = (),
) -> FeatureSets:
    """Cache all that the detectors need of the images. A trained network is given by its place."""
    store, hardware, started = workspace.storage(), plan.hardware, time.monotonic()
    loaded = tuple(n if isinstance(n, Network) else _trained(n, images) for n in networks)
    sets, count = FeatureSets.of(images, loaded, hardware.runtime, detectors), 0
    for network, readouts, lists in sets.passes(detectors):
        caches = [extraction.feature_cache(store, network, hardware.runtime, r) for r in readouts]
        with workspace.lock(caches[0].root.key):
            missing = [each for each in extraction.uncached_images(lists, *caches) if len(each)]
            count += (total := sum(map(len, missing)))
            if total and (not hardware.local or (hardware.gpus > 1 and total > WORTH_SEVERAL_GPUS)):
                _extract_on_ray(missing, network, readouts, hardware)
            elif total:
                extraction.extract(missing, network, hardware.runtime, store, progress, readouts)
    how = f"{hardware.runtime.device}, {hardware.runtime.effective_precision(loaded[0])}"
    done = f"Extracted {count:,} images in {time.monotonic() - started:.0f} s ({how})"
    notify(done if count else "All features were cached")
    return replace(sets, extracted=count)


def _trained(place: Artifact, images: ImageLists) -> Network:
    """The stored network, without its head if an earlier stage trained that on other classes."""
    network = Network.load(place)
    same = network.classes == ImageSet.load(images.train).classes
    return network if same else replace(network, classes=())


def _extract_on_ray(
    missing: list[ImageSet], network: Network, readouts: tuple[str, ...], hardware: Hardware
) -> None:
    store = workspace.storage()
    with progress("Copying images and weights to the storage", None):
        networks = (network.copied_to(store),)
        lists = [(s if hardware.local and s.random_access else pack(s, store)) for s in missing]
        sets = [FeatureSet(each.save(store), networks, hardware.runtime) for each in lists]
    function, total = "mood.infra.cluster.ray_tasks:extract", sum(map(len, lists))
    remote.counted(function, (sets, readouts), "Extracting features", total)
