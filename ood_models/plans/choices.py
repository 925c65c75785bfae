"""The choices that every flow makes from its settings: classes and networks."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ood_models.calibration import Calibration
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError, some, unknown
from ood_models.networks.classifier import import_classifier
from ood_models.networks.network import Network
from ood_models.networks.preprocessing import CIFAR_SIZED, Preprocessing
from ood_models.networks.resolve import describe, random_network, resolve_network
from ood_models.progress import Progress
from ood_models.settings import ClassifierSettings, Settings, flag


def chosen_classes(names: Sequence[str], images: ImageSet) -> tuple[str, ...]:
    """Without names, every class that has images. `a,b` means two unless it is a name."""
    known = images.classes
    if not names:
        return tuple(name for name, count in images.counts().items() if count)
    names = [unicodedata.normalize("NFC", name) for name in names]
    names = [part for name in names for part in ([name] if name in known else name.split(","))]
    for name in names:
        if name not in known:
            raise unknown("class", name, known)
    return tuple(name for name in known if name in names)


def calibration_images(images: ImageSet, train: ImageSet, tpr: float) -> ImageSet:
    """The user's own held-out images. Labels count only if they are the training data's."""
    if seen := len(images) - len(images.without(set(train.digests))):
        raise UserError(
            f"{seen:,} images in --calibration are also training images. A threshold set on "
            "images that a classifier has seen flags too many fresh ones. Remove them."
        )
    images = images.take(np.sort(np.unique(images.groups, return_index=True)[1]))
    Calibration(np.zeros(len(images))).threshold(tpr)
    if set(images.classes) <= set(train.classes):
        return images.relabelled(train.classes)
    return images


def starting_network(
    settings: Settings, arch: str | None, seed: int, store: str, progress: Progress
) -> Network:
    """The backbone with its released weights, or `arch` with random ones."""
    if arch and settings.checkpoint:
        raise UserError("To start training from a checkpoint, name its model with --backbone.")
    if arch:
        network = random_network(describe(arch, settings.image_size, settings.crop), seed, store)
    else:
        network = resolve_network(
            settings.backbone, settings.checkpoint, settings.image_size, settings.crop, progress
        )
    return replace(network, preprocessing=_as_asked(network.preprocessing, settings))


def _as_asked(usual: Preprocessing, settings: Settings) -> Preprocessing:
    asked = settings.interpolation
    return usual if asked == "auto" else replace(usual, interpolation=asked)


def own_classifier(
    settings: ClassifierSettings, arch: str, classes: Sequence[str], store: str
) -> Network:
    """The user's trained classifier of `classes`. A checkpoint does not say how it was fed."""
    needed = ("image_size", "mean", "std", "class_order")
    missing = [flag(name) for name in needed if not getattr(settings, name)]
    if missing or not settings.checkpoint or not settings.image_size:
        raise UserError(
            f"Say how your classifier was trained: {some(missing or ['--checkpoint'])}. For "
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
        raise UserError(f"--class-order lacks these classes of the data: {some(absent)}.")
    size = settings.image_size
    crop = settings.crop or size <= CIFAR_SIZED
    preprocessing = _as_asked(Preprocessing(size, settings.mean, settings.std, crop=crop), settings)
    return import_classifier(arch, settings.checkpoint, preprocessing, order, store)
