"""One detector from the user's own images."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ood_models.data.datasets import TEST, TRAIN, Source, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import noise_like
from ood_models.data.sources.verdicts import part_normal
from ood_models.data.split import fewest_to_cross_fit, hold_out, make_split
from ood_models.detectors import check_needs
from ood_models.errors import UserError
from ood_models.evaluation.fitting import FeatureSet, Fitting
from ood_models.inference.runtime import Hardware, Runtime
from ood_models.networks.network import Network
from ood_models.plans.choices import (
    calibration_images,
    label_leak,
    notes_on,
    own_classifier,
    starting_network,
    with_pixel_range,
)
from ood_models.progress import Progress, silent
from ood_models.serving.saved_detector import check_destination
from ood_models.settings import FitSettings
from ood_models.settings.methods import feature_detectors

SMALLEST_CLASS = 10


@dataclass(frozen=True)
class FitPlan:
    fitting: Fitting
    notes: list[str]
    ood: dict[str, FeatureSet]  # each --ood set's images that are not normal
    normal: dict[str, FeatureSet]  # and those in it that have a normal class's name

    @property
    def sets(self) -> list[FeatureSet]:
        return [*self.fitting.sets, *self.ood.values(), *self.normal.values()]


def plan_fit(
    settings: FitSettings,
    train: ImageSet,
    held_out: ImageSet | None,
    runtime: Runtime,
    store: str,
    progress: Progress = silent,
    network: Network | None = None,
) -> FitPlan:
    """Lists the images in `store`. A saved detector's `network` replaces the settings' own."""
    seed, tpr = settings.seed[0], settings.tpr
    train = train.first_per_class(settings.train_per_class)
    if held_out is not None:
        held_out = calibration_images(held_out, train, tpr)
    elif settings.arch or (network and network.classes):
        raise UserError(
            "Pass --calibration DATA: normal images that your classifier never saw. A threshold "
            "set on its training images would flag far too many fresh ones."
        )
    else:
        make_split(train.groups, train.labels, seed, tpr)
    if network:
        steps = with_pixel_range(network.preprocessing, train)
        network = replace(network.copied_to(store), preprocessing=steps)
    elif settings.arch:
        labelled = train.classes if len(train.classes) > 1 else ()
        network = own_classifier(settings, settings.arch, train, labelled, store)
    else:
        network = starting_network(settings, None, train, seed, store, progress)
    seen = network.seen()
    if held_out is not None and seen & set(held_out.digests):
        raise UserError("The network was trained on some images in --calibration. Remove them.")
    if held_out is None and seen & set(train.digests):
        train, held_out = hold_out(train, seed, tpr, seen)

    classes = sum(count >= SMALLEST_CLASS for count in train.counts().values())
    spec = settings.detector or feature_detectors(classes)[0]
    detector = check_needs(spec, head=bool(network.classes))
    if len(train) < (needed := fewest_to_cross_fit(detector.fewest_images)):
        raise UserError(f"{spec} needs {needed} images, and there are {len(train)}.")
    networks = (replace(network, perturbation=detector.perturbation),)

    def features(images: ImageSet) -> FeatureSet:
        return FeatureSet(images.save(store), networks, runtime)

    unseen = None if held_out is None else features(held_out)
    fitting = Fitting(spec, features(train), seed, tpr, None, unseen, trim=settings.trim)
    if "noise" in detector.needs:
        noise = noise_like(train, network.preprocessing.size, store)
        fitting = replace(fitting, noise=features(noise))
    return FitPlan(fitting, notes_on(network, train, held_out), {}, {})


def plan_saved_fit(
    settings: FitSettings,
    find: Callable[[str], Source],
    hardware: Hardware,
    store: str,
    progress: Progress = silent,
) -> FitPlan:
    """The fitting of `mood fit`, and the OOD sets that it reports on."""
    if not (settings.dataset and settings.out):
        raise UserError(
            "Name the normal images, and with --out the folder to save the detector in."
        )
    check_destination(settings.out, settings.overwrite)
    source = find(settings.dataset)
    train = open_images(source, TRAIN, keep_anomalous=bool(settings.arch))
    held_out = open_images(find(settings.calibration), TEST) if settings.calibration else None
    sources = {name: find(name) for name in settings.ood}
    tests = {
        n: open_images(s, TEST).first_per_class(settings.test_per_class) for n, s in sources.items()
    }
    plan = plan_fit(settings, train, held_out, hardware.runtime, store, progress)
    features, network = plan.fitting.features, plan.fitting.features.networks[0]
    known = {name for each in plan.fitting.sets for name in each.load_images().digests}
    ood: dict[str, FeatureSet] = {}
    normal: dict[str, FeatureSet] = {}
    notes = plan.notes + label_leak(network, tests) + notes_on(network, *tests.values())
    for name, images in tests.items():
        if seen := len(images) - len(fresh := images.without(known)):
            notes.append(f"{seen:,} images of {name} are training images, and are left out.")
        parts = part_normal(fresh, train.classes, sources[name].path.is_relative_to(source.path))
        for found, part in zip((ood, normal), parts, strict=True):
            if len(part):
                found[name] = replace(features, images=part.save(store))
    return FitPlan(plan.fitting, list(dict.fromkeys(notes)), ood, normal)
