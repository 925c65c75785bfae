"""The multi-class benchmark: one ID set against several OOD sets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ood_models.data.datasets import TEST, TRAIN, Source, open_dataset, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.catalog import SUITES
from ood_models.data.sources.known_datasets import known_dataset
from ood_models.data.sources.verdicts import split_ood_and_normal
from ood_models.data.split import hold_out, make_split
from ood_models.detectors import make_detector
from ood_models.errors import UserError, list_names
from ood_models.features.references import ID, ImageLists
from ood_models.networks.network import Network
from ood_models.plans import choices
from ood_models.plans.base import Environment, Plan, image_facts, recipe_values
from ood_models.settings import BenchmarkSettings
from ood_models.settings.methods import METHODS, Arm, feature_detectors
from ood_models.settings.recipes import STAGES, Recipe, make_recipe, recipe_name

START = "start"
MEANS = ("near", "far", "mean")


@dataclass(frozen=True)
class Start:
    """One seed's starting network and images."""

    network: Network
    images: ImageLists
    pretrain: ImageLists | None = None  # the earlier stages' own


@dataclass(frozen=True, kw_only=True)
class BenchmarkPlan(Plan[BenchmarkSettings]):
    """Under each seed: the `stages` in turn, then every arm's recipes, then its detectors."""

    part: ClassVar[str] = "Network"  # what can fail alone
    distance: dict[str, str | None]  # for each OOD set: near, far or not known
    stages: dict[str, Recipe]
    arms: tuple[Arm, ...]
    recipes: dict[str, Recipe]  # those that the arms name
    starts: dict[int, Start]

    @property
    def chosen(self) -> dict[str, Any]:
        detectors = [*dict.fromkeys(spec for arm in self.arms for spec in arm.detectors)]
        named = {"detector": detectors, "ood": list(self.distance)}
        return named | recipe_values(self.stages | self.recipes)


def plan_benchmark(settings: BenchmarkSettings, source: Source, here: Environment) -> BenchmarkPlan:
    """Choose the networks, arms and OOD sets, and split the images under each seed."""
    data = open_dataset(source)
    trained, tested = (choices.chosen_classes((), each) for each in (data.train, data.test))
    if strangers := set(tested) - set(trained):
        raise UserError(
            f"These test classes have no training images: {list_names(sorted(strangers))}. "
            "Classes match by name. Rename them, or move them out and pass them as --ood."
        )
    own, situation = settings.own_classifier, settings.situation(choices.scale_of(data.train))
    train = data.train.first_per_class(settings.train_per_class)
    networks = _networks(settings, settings.architecture(situation.scale), train, here)
    has_head, classes = bool(networks[0].classes), networks[0].classes or data.train.classes
    train = train.relabelled(classes)
    test = data.test.first_per_class(settings.test_per_class).relabelled(classes)

    stages = {recipe_name(spec): make_recipe(spec, situation) for spec in _stages(settings, own)}
    arms = _arms(settings, list(stages), has_head and not stages, len(trained))
    recipes = {spec: settings.recipe_for(spec, situation) for arm in arms for spec in arm.recipes}
    workers = here.hardware.workers(settings.workers) if stages or recipes else 1
    apart = choices.own_networks(settings, recipes, train, here)
    if stages and apart and settings.only_comparators:
        raise UserError("--stages train one network for every method. Name it with --arch.")

    known_as = known_dataset(data.train.classes)
    wanted = _ood_sets(settings, source.name, known_as, here.find)
    ood = {name: _ood_images(settings, each, source, classes) for name, (each, _) in wanted.items()}
    test, calibration = _unseen(settings, here.find, train, test) if own else (test, None)
    notes, pool = choices.label_leak(networks[0], {source.name: test} | ood), None
    if stages:
        labelled, named = [*stages.values()][-1].objective.supervised, settings.pretrain_data
        pool = open_images(here.find(named), TRAIN, labelled) if named else train
        pool = pool.first_per_class(settings.train_per_class)
        taught = set(pool.classes) - set(classes) if labelled else set()
        if leaked := [name for name, images in ood.items() if taught & set(images.classes)]:
            notes.append(
                f"Label leak: the intermediate stage learns classes of {list_names(leaked)}."
            )

    starts = {}
    for seed, network in zip(settings.seed, networks, strict=True):
        kept, held_out, pretrain = train, calibration, None
        if not own and (recipes or stages or has_head or network.seen() & set(train.digests)):
            kept, held_out = hold_out(train, seed, settings.tpr, network.seen())
            for spec, recipe in recipes.items():
                choices.check_recipes([recipe], apart.get((spec, seed), network), kept, workers)
            if pool is not None:
                # No stage may see an image that calibrates or tests the network.
                barred = {name for each in (held_out, test, *ood.values()) for name in each.digests}
                usable, checked = hold_out(pool, seed, settings.tpr, network.seen())
                choices.check_recipes(
                    stages.values(), network, usable := usable.without(barred), workers
                )
                pretrain = here.lists(usable, checked)
        elif not own:
            make_split(train.digests, train.labels, seed, settings.tpr)
        starts[seed] = Start(network, here.lists(kept, held_out, **{ID: test}, **ood), pretrain)

    first = starts[settings.seed[0]]
    facts = image_facts(train=(kept := ImageSet.load(first.images.train)), test=test) | {
        "known_as": known_as,
        "ood_images": [f"{name}: {len(images)}" for name, images in ood.items()],
        "ood_fingerprints": [images.fingerprint for images in ood.values()],
    }
    notes += choices.notes_on(networks[0], test, train, calibration, pool, *ood.values())
    return BenchmarkPlan(
        settings=settings,
        dataset=source.name,
        hardware=here.hardware,
        network=first.network,
        images=first.images,
        workers=workers,
        own=apart,
        facts=facts,
        notes=notes + choices.overlap(kept, test),
        distance={name: kind for name, (_, kind) in wanted.items()},
        stages=stages,
        arms=arms,
        recipes=recipes,
        starts=starts,
    )


def _networks(
    settings: BenchmarkSettings, arch: str | None, train: ImageSet, here: Environment
) -> list[Network]:
    """Each seed's starting network. It keeps a head only if that has the data's classes."""
    if arch and settings.own_classifier:
        own = choices.own_classifier(settings, arch, train, train.classes, here.store)
        return [own] * len(settings.seed)
    if settings.calibration or settings.mean or settings.std or settings.class_order:
        raise UserError(
            "--calibration, --mean, --std and --class-order describe your own classifier. "
            "Name it with both --checkpoint and --arch."
        )
    found = (choices.starting_network(settings, arch, train, seed, here) for seed in settings.seed)
    return [n if set(train.classes) <= set(n.classes) else replace(n, classes=()) for n in found]


def _stages(settings: BenchmarkSettings, own: bool) -> list[str]:
    """The specs of --stages in the order in which they run, with any tokenizer that is needed."""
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
    settings: BenchmarkSettings, stages: list[str], head: bool, classes: int
) -> tuple[Arm, ...]:
    """The methods' arms or one that trains nothing, then any for --each-stage."""
    distances, own = feature_detectors(classes), settings.own_classifier
    arms = choices.arms_of(settings.method)
    if own or not settings.finetune:
        if len(arms) > 1 or len(arms[0].recipes) > 1:
            raise UserError(f"--method {list_names(settings.method)} trains networks of its own.")
        usual = METHODS["dml"].arms[0].detectors if own else arms[0].detectors
        arms = [Arm("checkpoint" if own else stages[-1] if stages else "frozen", (), usual)]
    trained = settings.finetune or head
    arms = choices.with_detectors(arms, settings, feature_detectors(classes, trained), head)
    if settings.each_stage and not own:
        plain = [spec for spec in settings.detector if not make_detector(spec).needs]
        steps = [START, *(name for name in stages if name != "tokenizer")]
        for step in reversed(steps if settings.finetune else steps[:-1]):
            name = step if step != START else "random weights" if settings.arch else "frozen"
            arms.append(Arm(name, (), tuple(plain) or distances, after=step))
    return tuple(arms)


def _ood_images(
    settings: BenchmarkSettings, source: Source, data: Source, classes: tuple[str, ...]
) -> ImageSet:
    """An OOD set's test images, without any in the ID `classes`."""
    listed = open_images(source, TEST).first_per_class(settings.test_per_class)
    ood, normal = split_ood_and_normal(listed, classes, source.path.is_relative_to(data.path))
    shared = list_names(choices.chosen_classes((), normal))
    if not len(ood):
        raise UserError(f"The OOD set {source.name} holds only ID classes: {shared}.")
    note = f"{len(normal):,} images of {source.name} are left out as ID classes: {shared}."
    return ood.with_notes(note) if len(normal) else ood


def _ood_sets(
    settings: BenchmarkSettings, name: str, known_as: str | None, find: Callable[[str], Source]
) -> dict[str, tuple[Source, str | None]]:
    """Each OOD set's files and whether it is near or far, from --ood or else the usual suite."""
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
    settings: BenchmarkSettings, find: Callable[[str], Source], train: ImageSet, test: ImageSet
) -> tuple[ImageSet, ImageSet]:
    """Test and calibration images for a classifier that may have seen every training image."""
    if not settings.calibration:
        test, calibration = hold_out(test, settings.seed[0], settings.tpr, set(train.digests))
        test = test.with_notes(
            f"{len(calibration):,} ID test images calibrate the threshold and are not scored. "
            "Pass --calibration DATA to score them all."
        )
        return test, calibration
    calibration = choices.calibration_images(
        open_images(find(settings.calibration), TEST), train, settings.tpr
    )
    if set(calibration.digests) & set(test.digests):
        raise UserError("--calibration holds ID test images. Leave it out to use a tenth of them.")
    return test, calibration
