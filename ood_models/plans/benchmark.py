"""The multi-class benchmark: one ID set against several OOD sets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ood_models.data.datasets import TEST, TRAIN, Source, open_dataset, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.catalog import SUITES
from ood_models.data.sources.known_datasets import known_dataset
from ood_models.data.sources.verdicts import part_normal
from ood_models.data.split import hold_out, make_split
from ood_models.detectors import check_needs, make_detector
from ood_models.errors import UserError, list_names
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.plans.choices import (
    calibration_images,
    chosen_classes,
    label_leak,
    notes_on,
    own_classifier,
    scale_of,
    starting_network,
)
from ood_models.plans.train import Stage, check_stages
from ood_models.progress import Progress, silent
from ood_models.settings import BenchmarkSettings
from ood_models.settings.methods import METHODS, Arm, feature_detectors
from ood_models.settings.recipes import STAGES, Recipe, recipe_name

START = "start"
MEANS = ("near", "far", "mean")


@dataclass(frozen=True)
class Parts:
    """For one seed. There is no `held_out` if no network sees the data: each fitting splits it."""

    network: Network
    train: ImageSet
    held_out: ImageSet | None
    pretrain: tuple[ImageSet, ImageSet] | None  # the earlier stages' own two parts


@dataclass(frozen=True)
class BenchmarkPlan:
    name: str
    known_as: str | None  # the papers' dataset that has these classes
    test: ImageSet
    ood: dict[str, ImageSet]
    distance: dict[str, str | None]  # for each OOD set: near, far or not known
    stages: tuple[Stage, ...]
    arms: tuple[Arm, ...]
    recipes: dict[str, Recipe]
    seeds: dict[int, Parts]
    own_classifier: bool
    notes: list[str]


def plan_benchmark(
    settings: BenchmarkSettings,
    find: Callable[[str], Source],
    hardware: Hardware,
    store: str,
    progress: Progress = silent,
) -> BenchmarkPlan:
    source = find(settings.dataset)
    data = open_dataset(source)
    notes: list[str] = []
    if strangers := set(chosen_classes((), data.test)) - set(chosen_classes((), data.train)):
        raise UserError(
            f"These test classes have no training images: {list_names(sorted(strangers))}. "
            "Classes match by name. Rename them, or move them out and pass them as --ood."
        )
    own = bool(settings.arch and settings.checkpoint)
    situation = settings.situation(scale_of(data.train))
    train = data.train.first_per_class(settings.train_per_class)
    if own:
        starts = [own_classifier(settings, str(settings.arch), train, train.classes, store)]
        starts *= len(settings.seed)
    else:
        if settings.calibration or settings.mean or settings.std or settings.class_order:
            raise UserError(
                "--calibration, --mean, --std and --class-order describe your own classifier. "
                "Name it with both --checkpoint and --arch."
            )
        arch = settings.architecture(situation.scale)
        starts = [
            starting_network(settings, arch, train, seed, store, progress) for seed in settings.seed
        ]
    has_head = set(data.train.classes) <= set(starts[0].classes)
    if not has_head:
        starts = [replace(network, classes=()) for network in starts]
    classes = starts[0].classes or data.train.classes
    train = train.relabelled(classes)
    test = data.test.first_per_class(settings.test_per_class).relabelled(classes)

    stages = tuple(
        Stage(recipe_name(spec), settings.recipe_for(spec, situation, flags=False))
        for spec in _stages(settings, own)
    )
    arms = _arms(settings, stages, own, has_head and not stages, len(chosen_classes((), train)))
    recipes = {spec: settings.recipe_for(spec, situation) for arm in arms for spec in arm.recipes}
    workers = hardware.workers(settings.workers) if stages or recipes else 1

    known_as = known_dataset(data.train.classes)
    wanted, ood = _ood_sets(settings, source.name, known_as, find), {}
    for name, (each, _) in wanted.items():
        listed = open_images(each, TEST).first_per_class(settings.test_per_class)
        ood[name], normal = part_normal(listed, classes, each.path.is_relative_to(source.path))
        if len(normal):
            shared = list_names(chosen_classes((), normal))
            if not len(ood[name]):
                raise UserError(f"The OOD set {name} holds only ID classes: {shared}.")
            notes.append(f"{len(normal):,} images of {name} are left out as ID classes: {shared}.")
    notes += label_leak(starts[0], {source.name: test} | ood)
    calibration = None
    if own:
        test, calibration = _unseen(settings, find, train, test, notes)
    pool = None
    if stages:
        labelled = stages[-1].recipe.supervised
        named = settings.pretrain_data
        pool = open_images(find(named), TRAIN, labelled) if named else train
        pool = pool.first_per_class(settings.train_per_class)
        taught = set(pool.classes) - set(classes) if labelled else set()
        if leaked := [name for name, images in ood.items() if taught & set(images.classes)]:
            notes.append(
                f"Label leak: the intermediate stage learns classes of {list_names(leaked)}."
            )

    seeds = {}
    for seed, network in zip(settings.seed, starts, strict=True):
        parts = Parts(network, train, calibration, None)
        if not own and (recipes or stages or has_head or network.seen() & set(train.digests)):
            kept, held_out = hold_out(train, seed, settings.tpr, network.seen())
            parts = replace(parts, train=kept, held_out=held_out)
            check_stages([Stage(*item) for item in recipes.items()], network, kept, workers)
            if pool is not None:
                # No stage may see an image that calibrates or tests the network.
                barred = {name for each in (held_out, test, *ood.values()) for name in each.digests}
                usable, checked = hold_out(pool, seed, settings.tpr, network.seen())
                usable = usable.without(barred)
                parts = replace(parts, pretrain=(usable, checked))
                check_stages(stages, network, usable, workers)
        elif not own:
            make_split(train.digests, train.labels, seed, settings.tpr)
        seeds[seed] = parts
    distance = {name: kind for name, (_, kind) in wanted.items()}
    notes += notes_on(starts[0], train, test, calibration, pool, *ood.values())
    return BenchmarkPlan(
        source.name, known_as, test, ood, distance, stages, arms, recipes, seeds, own, notes
    )


def _stages(settings: BenchmarkSettings, own: bool) -> list[str]:
    specs = {recipe_name(spec): spec for spec in settings.stages}
    if len(specs) < len(settings.stages) or not set(specs) <= set(STAGES):
        raise UserError(
            f"--stages takes each of {list_names(STAGES)} at most once. Training on the ID "
            "data follows "
            "them unless you pass --no-finetune."
        )
    if specs and own:
        raise UserError("Your own classifier is measured as it is. Leave out --stages.")
    if settings.pretrain_data and not specs:
        raise UserError("--pretrain-data feeds the earlier stages. Name them with --stages.")
    if "pretrain" in specs:
        specs.setdefault("tokenizer", "tokenizer")
    return [specs[name] for name in STAGES if name in specs]


def _arms(
    settings: BenchmarkSettings, stages: tuple[Stage, ...], own: bool, head: bool, classes: int
) -> tuple[Arm, ...]:
    distances = feature_detectors(classes)
    arms = [arm for name in settings.method for arm in METHODS[name].arms]
    if own or not settings.finetune:
        if len(arms) > 1 or len(arms[0].recipes) > 1:
            raise UserError(f"--method {list_names(settings.method)} trains networks of its own.")
        usual = METHODS["dml"].arms[0].detectors if own else arms[0].detectors
        name = "checkpoint" if own else stages[-1].name if stages else "frozen"
        arms = [Arm(name, (), usual)]
    chosen = []
    for arm in arms:
        specs = settings.detector or arm.detectors or distances
        if len(settings.method) > 1:  # Each detector goes to the methods that can feed it.
            pair = len(arm.recipes) > 1
            specs = tuple(s for s in specs if pair or "second" not in make_detector(s).needs)
        for spec in specs:
            check_needs(spec, head or bool(arm.recipes), len(arm.recipes) > 1)
        chosen += [replace(arm, detectors=specs)] if specs else []
    if not chosen:
        check_needs(settings.detector[0], True)
    if settings.each_stage and not own:
        plain = [spec for spec in settings.detector if not make_detector(spec).needs]
        steps = [START, *(stage.name for stage in stages if stage.name != "tokenizer")]
        for step in reversed(steps if settings.finetune else steps[:-1]):
            name = step if step != START else "random weights" if settings.arch else "frozen"
            chosen.append(Arm(name, (), tuple(plain) or distances, after=step))
    return tuple(chosen)


def _ood_sets(
    settings: BenchmarkSettings, name: str, known_as: str | None, find: Callable[[str], Source]
) -> dict[str, tuple[Source, str | None]]:
    suite = {each: kind for kind, names in SUITES.get(known_as or "", {}).items() for each in names}
    if not (settings.ood or suite):
        raise UserError(f"{name} has no usual OOD sets. Name some with --ood.")
    sets: dict[str, tuple[Source, str | None]] = {}
    for spec in settings.ood or suite:
        kind, _, rest = spec.partition("=")
        source = find(rest if kind in MEANS[:2] and rest else spec)
        # A name such as textures32 is a copy of a set that the suite knows.
        known = suite.get(source.name) or suite.get(source.name.rstrip("0123456789-_"))
        title = source.name if source.name not in (*sets, *MEANS, "id") else str(source.path)
        sets[title] = source, kind if kind in MEANS[:2] and rest else known
    return sets


def _unseen(
    settings: BenchmarkSettings,
    find: Callable[[str], Source],
    train: ImageSet,
    test: ImageSet,
    notes: list[str],
) -> tuple[ImageSet, ImageSet]:
    """Test and calibration images for a classifier that may have seen every training image."""
    if not settings.calibration:
        test, calibration = hold_out(test, settings.seed[0], settings.tpr, set(train.digests))
        notes.append(
            f"{len(calibration):,} ID test images calibrate the threshold and are not scored. "
            "Pass --calibration DATA to score them all."
        )
        return test, calibration
    calibration = calibration_images(
        open_images(find(settings.calibration), TEST), train, settings.tpr
    )
    if set(calibration.digests) & set(test.digests):
        raise UserError("--calibration holds ID test images. Leave it out to use a tenth of them.")
    return test, calibration
