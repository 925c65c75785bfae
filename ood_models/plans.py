"""Check a job against its data and backbone, so that every mistake shows before work starts."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ood_models.data.datasets import Dataset, Source, open_dataset
from ood_models.data.imageset import ImageSet
from ood_models.data.split import fewest_images
from ood_models.detectors import make_detector
from ood_models.errors import UserError, some, unknown
from ood_models.networks.network import Network, resolve_network
from ood_models.networks.runtime import Runtime, choose_runtime
from ood_models.progress import Progress, silent
from ood_models.settings import SweepSettings


@dataclass(frozen=True)
class SweepPlan:
    data: Dataset  # cut down to the swept classes and the size limits
    classes: tuple[str, ...]
    network: Network
    runtime: Runtime
    label_leak: bool


def plan_sweep(settings: SweepSettings, source: Source, progress: Progress = silent) -> SweepPlan:
    fewest_to_fit = max(make_detector(spec).fewest_images for spec in settings.detector)
    data = open_dataset(source, settings.superclasses)
    classes = _chosen(settings.classes, data)
    data = replace(
        data,
        train=data.train.only(classes).first_per_class(settings.train_per_class),
        test=data.test.first_per_class(settings.test_per_class),
    )
    _check_sizes(data.train, data.test, classes, settings.tpr, fewest_to_fit)
    if settings.preset == "paper" and data.is_imagenet30:
        raise UserError(
            "On ImageNet-30 the paper starts from pre-training-only weights, since these classes' "
            "labels are in the released ones, and fine-tunes on each class, which this release "
            "cannot do. Use the default preset, whose backbone saw no labels."
        )
    runtime = choose_runtime(settings.device, settings.precision)
    network = resolve_network(
        settings.backbone, settings.checkpoint, settings.image_size, settings.crop, progress
    )
    leak = data.is_imagenet30 and network.saw_imagenet_labels
    return SweepPlan(data, classes, network, runtime, leak)


def _chosen(names: Sequence[str], data: Dataset) -> tuple[str, ...]:
    """Without names, every class that has training images. `a,b` means two unless it is a name."""
    known = data.train.classes
    if not names:
        return tuple(name for name, count in data.train.counts().items() if count)
    names = [unicodedata.normalize("NFC", name) for name in names]
    names = [part for name in names for part in ([name] if name in known else name.split(","))]
    for name in names:
        if name not in known:
            raise unknown("class", name, known)
    return tuple(name for name in known if name in names)


def _check_sizes(
    train: ImageSet, test: ImageSet, classes: Sequence[str], tpr: float, fewest_to_fit: int
) -> None:
    needed, tested = fewest_images(tpr, fewest_to_fit), test.counts()
    # Reading a class's first images usually settles it; only a doubtful class is read whole.
    first = train.first_per_class(needed).distinct_counts()
    whole = train.only([name for name in classes if first[name] < needed]).distinct_counts()
    if small := [f"{n} ({whole[n]})" for n in classes if max(first[n], whole[n]) < needed]:
        cause = (
            f"calibrate at --tpr {tpr:g}" if needed == fewest_images(tpr) else "fit the detector"
        )
        raise UserError(
            f"A class needs {needed} distinct training images to {cause}. "
            f"Too small: {some(small)}. Add images, relax that setting, or pick other classes "
            "with --classes."
        )
    if absent := [name for name in classes if not tested.get(name)]:
        raise UserError(
            f"No test images for: {some(absent)}. Classes match by name, and the test data has: "
            f"{some(name for name in tested if tested[name])}. Rename them or use --classes."
        )
    if sum(count > 0 for count in tested.values()) < 2:
        raise UserError("The test data has one class, so nothing is OOD. Add another class to it.")
