"""The choices that every flow makes from its settings: classes and networks."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ood_models.data.decoding.pixel_range import estimate_pixel_range
from ood_models.data.imageset import ImageSet
from ood_models.data.lookalikes import lookalikes
from ood_models.data.sources.known_datasets import from_imagenet
from ood_models.detectors import check_needs, make_detector
from ood_models.errors import UserError, list_names, unknown_name
from ood_models.evaluation.calibration import Calibration, images_needed
from ood_models.networks.classifier import import_classifier
from ood_models.networks.network import Network
from ood_models.networks.preprocessing import CIFAR_SIZED, Preprocessing
from ood_models.networks.resolve import random_network, resolve_network, untrained_network
from ood_models.plans.base import Environment
from ood_models.settings import ClassifierSettings, MethodSettings, NetworkSettings, flag
from ood_models.settings.comparators import COMPARATORS
from ood_models.settings.methods import METHODS, Arm
from ood_models.settings.recipes import Recipe, Scale, make_recipe
from ood_models.training.job import check_job

IMAGENET_LIKE_IMAGES, IMAGENET_LIKE_CLASSES = 200_000, 500


def chosen_classes(names: Sequence[str], images: ImageSet) -> tuple[str, ...]:
    """The named classes, or all that have images. `a,b` means two, unless it is a name."""
    known = images.classes
    if not names:
        return tuple(name for name, count in images.counts().items() if count)
    names = [unicodedata.normalize("NFC", name) for name in names]
    names = [part for name in names for part in ([name] if name in known else name.split(","))]
    for name in names:
        if name not in known:
            raise unknown_name("class", name, known)
    return tuple(name for name in known if name in names)


def calibration_images(images: ImageSet, train: ImageSet, tpr: float) -> ImageSet:
    """Check --calibration against `train`, and keep one image of each group of near-copies."""
    if seen := len(images) - len(images.without(set(train.digests))):
        raise UserError(
            f"{seen:,} images in --calibration are also training images. A threshold set on "
            "images that a classifier has seen flags too many fresh ones. Remove them."
        )
    known, own = np.split(lookalikes(train, images), [len(train)])
    images, fresh = images.with_groups(own.astype(str).tolist()), ~np.isin(own, known)
    if not fresh.all():
        copies = f"{np.sum(~fresh):,} images in --calibration are near-copies of training images"
        if fresh.sum() < images_needed(tpr):
            raise UserError(f"{copies}, which leaves too few. Name images that are new.")
        images = images.take(fresh).with_notes(f"{copies}, and are left out.")
    images = images.take(np.sort(np.unique(images.groups, return_index=True)[1]))
    Calibration(np.zeros(len(images))).threshold(tpr)
    if set(images.classes) <= set(train.classes):
        return images.relabelled(train.classes)
    return images


def label_leak(network: Network, sets: Mapping[str, ImageSet]) -> list[str]:
    """A note if the network was trained with ImageNet's labels and any set has its classes."""
    if not network.saw_imagenet_labels:
        return []
    # The built-in Tiny ImageNet is its unlabelled validation set.
    names = [n for n, s in sets.items() if n == "tiny-imagenet" or from_imagenet(s.classes)]
    note = (
        "Label leak: this backbone was trained with ImageNet's labels, which include the classes "
        f"of {list_names(names)}. The result overstates what it can do on unseen ones."
    )
    return [note] if names else []


def overlap(train: ImageSet, test: ImageSet) -> list[str]:
    """A note if any test image is also a training image."""
    seen = len(set(test.digests) & set(train.digests))
    note = f"{seen:,} test images are also training images, which flatters the result."
    return [note] if seen else []


def with_detectors(
    arms: Sequence[Arm], settings: MethodSettings, usual: tuple[str, ...], head: bool
) -> list[Arm]:
    """Give each arm the user's detectors, else its own, else the `usual` ones, and check them.

    `head` says whether the network that an arm does not train is already a classifier.
    """
    for spec in settings.detector:
        if (recipe := make_detector(spec).recipe) not in (None, *settings.method):
            raise UserError(f"{spec} reads a network of its own. Add --method {recipe}.")
    chosen = []
    for arm in arms:
        specs, pair = settings.detector or arm.detectors or usual, len(arm.recipes) > 1
        if settings.detector and len(settings.method) > 1:  # Each goes where it can be fed.
            specs = tuple(s for s in specs if make_detector(s).recipe in (None, arm.method))
            specs = tuple(s for s in specs if pair or "second" not in make_detector(s).needs)
        supervised = [make_recipe(each).objective.supervised for each in arm.recipes]
        for spec in specs:
            check_needs(spec, all(supervised) if arm.recipes else head, pair)
        chosen += [replace(arm, detectors=specs)] if specs else []
    if not chosen:
        check_needs(settings.detector[0], True)
    return chosen


def arms_of(methods: Sequence[str]) -> list[Arm]:
    """The methods' arms, each marked with its method."""
    return [replace(arm, method=name) for name in methods for arm in METHODS[name].arms]


def own_networks(
    settings: MethodSettings, recipes: Collection[str], train: ImageSet, here: Environment
) -> dict[tuple[str, int], Network]:
    """For each comparator's recipe and each seed, its own architecture with random weights.

    There are none if only comparators run and the user has named their network.
    """
    if settings.only_comparators and settings.arch != "auto":
        return {}
    if not settings.only_comparators:
        settings = replace(settings, image_size=None, checkpoint=None, interpolation="auto")
    return {
        (name, seed): starting_network(
            settings, COMPARATORS[name].architecture(settings.preset), train, seed, here
        )
        for name in recipes
        if name in COMPARATORS
        for seed in settings.seed
    }


def check_recipes(
    recipes: Collection[Recipe], network: Network, images: ImageSet, workers: int
) -> None:
    """Refuse a recipe that cannot train this network on these images."""
    for recipe in recipes:
        check_job(recipe, images, workers)
        recipe.objective.check(network)


def notes_on(network: Network, *sets: ImageSet | None) -> list[str]:
    """How the weights and the images were read, and what was left out."""
    listed = (note for images in sets if images is not None for note in images.notes)
    return list(dict.fromkeys([*network.notes, *listed]))


def scale_of(images: ImageSet) -> Scale:
    """Which of the papers' datasets a whole training set resembles, for choosing a schedule."""
    if images.longest_side(CIFAR_SIZED + 1) <= CIFAR_SIZED:
        return "cifar"
    many = len(images) >= IMAGENET_LIKE_IMAGES or len(images.classes) >= IMAGENET_LIKE_CLASSES
    return "imagenet" if many else "photographs"


def starting_network(
    settings: NetworkSettings,
    arch: str | None,
    train: ImageSet,
    seed: int,
    here: Environment,
) -> Network:
    """The backbone with its released weights, or `arch` with random ones, set up for `train`."""
    if arch and settings.checkpoint:
        raise UserError("To start training from a checkpoint, name its model with --backbone.")
    if arch:
        network = random_network(
            untrained_network(arch, settings.side, settings.crop), seed, here.store
        )
    else:
        network = resolve_network(
            settings.backbone, settings.checkpoint, settings.side, settings.crop, here.progress
        )
    return replace(network, preprocessing=_as_asked(network.preprocessing, settings, train))


def _as_asked(steps: Preprocessing, settings: NetworkSettings, train: ImageSet) -> Preprocessing:
    """With the user's interpolation, and a pixel range: the user's, the network's or `train`'s."""
    if settings.interpolation != "auto":
        steps = replace(steps, interpolation=settings.interpolation)
    if settings.pixel_range:
        low, high = map(float, settings.pixel_range)
        return replace(steps, pixel_range=(low, high))
    return with_pixel_range(steps, train)


def with_pixel_range(steps: Preprocessing, train: ImageSet) -> Preprocessing:
    """With the range that `train`'s pixels span, unless the network already has one."""
    return steps if steps.has_own_range else replace(steps, pixel_range=estimate_pixel_range(train))


def own_classifier(
    settings: ClassifierSettings, arch: str, train: ImageSet, classes: Sequence[str], store: str
) -> Network:
    """The user's trained classifier of `classes`. A checkpoint does not say how it was fed."""
    needed = ("image_size", "mean", "std", "class_order")
    missing = [flag(name) for name in needed if not getattr(settings, name)]
    if missing or not settings.checkpoint or not settings.shape:
        raise UserError(
            f"Say how your classifier was trained: {list_names(missing or ['--checkpoint'])}. For "
            "example: --image-size 32 --mean 0.49 0.48 0.45 --std 0.25 0.24 0.26 "
            "--class-order sorted"
        )
    if not all(len(each) in (1, 3) for each in (settings.mean, settings.std)) or not (
        min(settings.mean) >= 0
        and max(*settings.mean, *settings.std) <= 1
        and min(settings.std) > 0
    ):
        raise UserError("--mean and --std take one value or three, for pixels from 0 to 1.")
    named: dict[tuple[str, ...], list[str]] = {
        ("sorted",): sorted(classes),
        ("dataset",): list(classes),
    }
    if settings.class_order in named and not classes:
        raise UserError("These images have no classes, so list them all in --class-order.")
    order = named.get(settings.class_order) or [
        unicodedata.normalize("NFC", name) for name in settings.class_order
    ]
    if absent := [name for name in classes if name not in order]:
        raise UserError(f"--class-order lacks these classes of the data: {list_names(absent)}.")
    height, width = settings.shape
    steps = Preprocessing(
        height,
        settings.mean,
        settings.std,
        crop=settings.crop or height == width <= CIFAR_SIZED,
        width=None if width == height else width,
    )
    steps = _as_asked(steps, settings, train)
    return import_classifier(arch, settings.checkpoint, steps, order, store)
