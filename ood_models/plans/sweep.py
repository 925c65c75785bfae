"""The one-class sweep: each class in turn is normal, and the others are OOD."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ood_models.data.datasets import Source, open_dataset
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.verdicts import categories_of, divide_by_verdict, without_anomalous
from ood_models.data.split import fewest_images, hold_out
from ood_models.detectors import make_detector
from ood_models.errors import UserError, list_names
from ood_models.evaluation.patch_fitting import PatchPlan
from ood_models.features.references import ID, ImageLists
from ood_models.networks.network import Network
from ood_models.plans import choices
from ood_models.plans.base import Environment, Plan, image_facts, recipe_values
from ood_models.plans.patches import plan_patches
from ood_models.settings import SweepSettings
from ood_models.settings.comparators import COMPARATORS
from ood_models.settings.methods import Arm
from ood_models.settings.recipes import Recipe


@dataclass(frozen=True)
class Category:
    """A class that is tested against its own defects, as in MVTec AD, not against other classes."""

    images: ImageLists
    patches: PatchPlan | None


@dataclass(frozen=True, kw_only=True)
class SweepPlan(Plan[SweepSettings]):
    """Each of the `classes` goes through every arm, under every seed."""

    part: ClassVar[str] = "Class"  # what can fail alone
    classes: tuple[str, ...]
    arms: tuple[Arm, ...]
    recipes: dict[str, Recipe]  # those that the arms name
    starts: dict[int, Network]  # for each seed
    holds_out: bool  # whether a network trains, or has trained, on these images
    categories: dict[str, Category]  # one for every class, or none

    @property
    def chosen(self) -> dict[str, Any]:
        detectors = [*dict.fromkeys(spec for arm in self.arms for spec in arm.detectors)]
        return {"detector": detectors, "classes": self.classes} | recipe_values(self.recipes)

    def images_of(self, name: str) -> ImageLists:
        """The lists from which the class `name` takes its images."""
        return self.categories[name].images if self.categories else self.images

    def label(self, arm: Arm, detector: str) -> str:
        """What an arm's detector is called in the results."""
        return f"{arm.name}: {detector}" if self.arms[1:] and arm.name != detector else detector

    @property
    def methods(self) -> dict[str, str]:
        """For each method, the label of its first detector."""
        labels: dict[str, str] = {}
        for arm in self.arms:
            labels.setdefault(arm.method, self.label(arm, arm.detectors[0]))
        return labels


def plan_sweep(settings: SweepSettings, source: Source, here: Environment) -> SweepPlan:
    """Choose the classes, arms and network, and check that every class is large enough."""
    data = open_dataset(source, settings.superclasses)
    papers_imagenet30 = settings.preset == "paper" and data.is_imagenet30
    finetune = settings.finetune or papers_imagenet30
    arms = [
        arm if finetune or arm.method != "mood" else replace(arm, name="frozen", recipes=())
        for arm in choices.arms_of(settings.method)
    ]
    arms = choices.with_detectors(arms, settings, settings.usual_detectors, head=False)
    detectors = list(dict.fromkeys(spec for arm in arms for spec in arm.detectors))
    classes = choices.chosen_classes(settings.classes, data.train)
    train = data.train.only(classes).first_per_class(settings.train_per_class)
    divided = categories_of(data.train.classes, data.test)
    if divided:  # A category's training folder may hold defects too.
        good = without_anomalous(divide_by_verdict(train))
        train = train.take(np.isin(train.ids.astype(str), good.ids.astype(str))).with_notes(
            *good.notes
        )
    test = (divided or data.test).first_per_class(settings.test_per_class)
    fewest_to_fit = max(make_detector(spec).fewest_images for spec in detectors)
    _check_sizes(train, test, classes, settings.tpr, fewest_to_fit)
    if papers_imagenet30 and not (settings.checkpoint or settings.arch):
        raise UserError(
            "On ImageNet-30 the paper fine-tunes pre-training-only weights, since these classes' "
            "labels are in timm's. Pass --checkpoint "
            "beit_large_patch16_224_pt22k.pth, from BEiT's release."
        )

    scale = choices.scale_of(data.train) if settings.arch else "cifar"
    situation, arch = settings.situation(scale, one_class=True), settings.architecture(scale)
    recipes = {spec: settings.recipe_for(spec, situation) for arm in arms for spec in arm.recipes}
    if labelled := [k for k, r in recipes.items() if k in COMPARATORS and r.objective.supervised]:
        raise UserError(
            f"{list_names(labelled)} must learn from several classes, and a sweep has one at a "
            "time. Use mood benchmark."
        )
    workers = here.hardware.workers(settings.workers or 1) if recipes else 1
    own = choices.own_networks(settings, recipes, train, here)
    starts = {
        seed: replace(choices.starting_network(settings, arch, train, seed, here), classes=())
        for seed in settings.seed
    }
    network, images = starts[settings.seed[0]], here.lists(train, **{ID: test})
    holds_out = bool(recipes or network.seen() & set(train.digests))
    for name in classes if holds_out else ():
        try:
            kept, _ = hold_out(train.only([name]), settings.seed[0], settings.tpr, network.seen())
        except UserError as error:
            raise UserError(f"Class {name}: {error}") from error
        for spec, recipe in recipes.items():
            choices.check_recipes(
                [recipe], own.get((spec, settings.seed[0]), network), kept, workers
            )

    categories, usual = {}, not (settings.detector or recipes)
    for name in classes if divided else ():
        kinds = [each for each in test.classes if each == name or each.startswith(f"{name}/")]
        tested = test if len(data.train.classes) == 1 else test.only(kinds).relabelled(kinds)
        normal = train.only([name])
        patches = plan_patches(settings, normal, network, here.hardware, usual)
        categories[name] = Category(here.lists(normal, **{ID: tested}), patches)
    if not divided and plan_patches(settings, train, network, here.hardware, usual=False):
        raise UserError(
            "A sweep scores patches only where each class has test folders of good images and of "
            "defects, as MVTec AD's have. For other data, use mood fit with --ood."
        )

    leak = choices.label_leak(network, {data.name: test})
    facts = {"detector": detectors, "superclasses": data.superclasses, "label_leak": bool(leak)}
    facts |= next(iter(recipes.values())).values() if len(recipes) == 1 else {}
    return SweepPlan(
        settings=settings,
        dataset=source.name,
        hardware=here.hardware,
        network=network,
        images=images,
        workers=workers,
        own=own,
        facts=facts | image_facts(train=train, test=test),
        notes=leak + choices.overlap(train, test) + choices.notes_on(network, train, test),
        classes=classes,
        arms=tuple(arms),
        recipes=recipes,
        starts=starts,
        holds_out=holds_out,
        categories=categories,
    )


def _check_sizes(
    train: ImageSet, test: ImageSet, classes: Sequence[str], tpr: float, fewest_to_fit: int
) -> None:
    """Refuse a class that is too small to fit and calibrate on, or that cannot be tested."""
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
