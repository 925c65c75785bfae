"""The one-class sweep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ood_models.data.datasets import Dataset, Source, open_dataset
from ood_models.data.imageset import ImageSet
from ood_models.data.split import fewest_images, hold_out
from ood_models.detectors import check_needs
from ood_models.errors import UserError, list_names
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.plans.choices import chosen_classes, label_leak, notes_on, starting_network
from ood_models.progress import Progress, silent
from ood_models.settings import SweepSettings
from ood_models.settings.recipes import Recipe, Situation
from ood_models.training.job import check_job


@dataclass(frozen=True)
class SweepPlan:
    data: Dataset  # cut down to the swept classes and the size limits
    classes: tuple[str, ...]
    network: Network
    recipe: Recipe | None  # for fine-tuning on each class
    holds_out: bool  # Whether a network trains, or has trained, on these images.
    label_leak: bool
    notes: list[str]


def plan_sweep(
    settings: SweepSettings, source: Source, hardware: Hardware, progress: Progress = silent
) -> SweepPlan:
    fewest_to_fit = max(check_needs(spec).fewest_images for spec in settings.detector)
    data = open_dataset(source, settings.superclasses)
    classes = chosen_classes(settings.classes, data.train)
    data = replace(
        data,
        train=data.train.only(classes).first_per_class(settings.train_per_class),
        test=data.test.first_per_class(settings.test_per_class),
    )
    recipe, workers = None, 1
    papers_imagenet30 = settings.preset == "paper" and data.is_imagenet30
    if settings.finetune or papers_imagenet30:
        recipe = settings.recipe_for("finetune", Situation(settings.preset, one_class=True))
        workers = hardware.workers(settings.workers or 1)
        check_job(recipe, len(data.train), len(data.train.classes), workers)
    _check_sizes(data.train, data.test, classes, settings.tpr, fewest_to_fit)
    if papers_imagenet30 and not settings.checkpoint:
        raise UserError(
            "On ImageNet-30 the paper fine-tunes pre-training-only weights, since these classes' "
            "labels are in timm's. Pass --checkpoint "
            "beit_large_patch16_224_pt22k.pth, from BEiT's release."
        )
    network = replace(starting_network(settings, None, data.train, 0, "", progress), classes=())
    seen = network.seen()
    holds_out = bool(recipe or (seen and seen & set(data.train.digests)))
    for name in classes if holds_out else ():
        try:
            kept, _ = hold_out(data.train.only([name]), settings.seed[0], settings.tpr, seen)
        except UserError as error:
            raise UserError(f"Class {name}: {error}") from error
        if recipe:
            check_job(recipe, len(kept), len(kept.classes), workers)
    leak = label_leak(network, {data.name: data.test})
    notes = leak + notes_on(network, data.train, data.test)
    return SweepPlan(data, classes, network, recipe, holds_out, bool(leak), notes)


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
            f"Too small: {list_names(small)}. Add images, relax that setting, or pick other "
            "classes "
            "with --classes."
        )
    if absent := [name for name in classes if not tested.get(name)]:
        raise UserError(
            f"No test images for: {list_names(absent)}. Classes match by name, and the test "
            "data has: "
            f"{list_names(name for name in tested if tested[name])}. Rename them or use --classes."
        )
    if sum(count > 0 for count in tested.values()) < 2:
        raise UserError("The test data has one class, so nothing is OOD. Add another class to it.")
