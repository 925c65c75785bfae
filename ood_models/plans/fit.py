"""One detector from the user's own images."""

from collections.abc import Callable
from dataclasses import replace

from ood_models.data.datasets import TEST, TRAIN, Source, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import noise_like
from ood_models.data.split import fewest_to_cross_fit, hold_out, make_split
from ood_models.detectors import check_needs
from ood_models.errors import UserError
from ood_models.fitting import FeatureSet, Fitting
from ood_models.methods import feature_detectors
from ood_models.networks.runtime import Hardware, Runtime
from ood_models.plans.choices import calibration_images, own_classifier, starting_network
from ood_models.progress import Progress, silent
from ood_models.saved.bundle import check_destination
from ood_models.settings import FitSettings

SMALLEST_CLASS = 10


def plan_fit(
    settings: FitSettings,
    train: ImageSet,
    held_out: ImageSet | None,
    runtime: Runtime,
    store: str,
    progress: Progress = silent,
) -> Fitting:
    """Lists the images in `store`. Nothing is extracted yet."""
    seed, tpr = settings.seed[0], settings.tpr
    train = train.first_per_class(settings.train_per_class)
    if held_out is not None:
        held_out = calibration_images(held_out, train, tpr)
    elif settings.arch:
        raise UserError(
            "Pass --calibration DATA: normal images that your classifier never saw. A threshold "
            "set on its training images would flag far too many fresh ones."
        )
    else:
        make_split(train.groups, train.labels, seed, tpr)
    if settings.arch:
        labelled = train.classes if len(train.classes) > 1 else ()
        network = own_classifier(settings, settings.arch, labelled, store)
    else:
        network = starting_network(settings, None, seed, store, progress)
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

    fitting = Fitting(
        spec, features(train), seed, tpr, None, None if held_out is None else features(held_out)
    )
    if "noise" not in detector.needs:
        return fitting
    noise = noise_like(train, network.preprocessing.size, store)
    return replace(fitting, noise=features(noise))


def plan_saved_fit(
    settings: FitSettings,
    find: Callable[[str], Source],
    hardware: Hardware,
    store: str,
    progress: Progress = silent,
) -> tuple[Fitting, dict[str, FeatureSet]]:
    """The fitting of `mood fit`, and the OOD sets that it reports on."""
    if not (settings.dataset and settings.out):
        raise UserError(
            "Name the normal images, and with --out the folder to save the detector in."
        )
    check_destination(settings.out, settings.overwrite)
    train = open_images(find(settings.dataset), TRAIN)
    held_out = open_images(find(settings.calibration), TEST) if settings.calibration else None
    ood = {
        name: open_images(find(name), TEST).first_per_class(settings.test_per_class)
        for name in settings.ood
    }
    fitting = plan_fit(settings, train, held_out, hardware.runtime, store, progress)
    return fitting, {
        name: replace(fitting.features, images=s.save(store)) for name, s in ood.items()
    }
