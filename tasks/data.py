"""Get the data, check the job against it, and list its images in the store."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from prefect import task

from mood.infra import workspace
from mood.infra.cluster.hardware import hardware
from mood.infra.workspace.locations import find_data
from mood.infra.workspace.terminal import progress
from mood.tasks.options import RETRIED
from ood_models.data.datasets import Source
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import noise_like
from ood_models.data.split import hold_out
from ood_models.evaluation.fitting import ID
from ood_models.networks.network import Network
from ood_models.plans.benchmark import plan_benchmark
from ood_models.plans.sweep import plan_sweep
from ood_models.plans.train import Stage, plan_train
from ood_models.settings import BenchmarkSettings, Settings, SweepSettings, TrainSettings
from ood_models.settings.methods import Arm
from ood_models.settings.recipes import Recipe
from ood_models.storage.artifact import Artifact

Pair = tuple[Artifact, Artifact]
"""Images to train on, and images held out from that."""


@task(**RETRIED)
def download(dataset: str, settings: Settings) -> Source:
    return find_data(dataset, settings)


def _listed(*sets: ImageSet) -> list[Artifact]:
    with progress(f"Reading {sum(map(len, sets)):,} images", None):
        return [images.save(workspace.storage()) for images in sets]


def _pair(train: ImageSet, held_out: ImageSet) -> Pair:
    return train.save(workspace.storage()), held_out.save(workspace.storage())


def _facts(**sets: ImageSet) -> dict[str, Any]:
    counts = {f"{name}_images": len(images) for name, images in sets.items()}
    return counts | {f"{name}_fingerprint": images.fingerprint for name, images in sets.items()}


def _overlap(train: ImageSet, test: ImageSet) -> list[str]:
    seen = len(set(test.digests) & set(train.digests))
    note = f"{seen:,} test images are also training images, which flatters the result."
    return [note] if seen else []


@dataclass(frozen=True)
class SweepInputs:
    train: Artifact
    test: Artifact
    classes: tuple[str, ...]
    network: Network
    recipe: Recipe | None
    holds_out: bool
    facts: dict[str, Any]
    notes: list[str]


@task(**RETRIED)
def prepare_sweep(settings: SweepSettings, source: Source) -> SweepInputs:
    plan = plan_sweep(settings, source, hardware(settings), progress)
    data = plan.data
    train, test = _listed(data.train, data.test)
    facts = {"superclasses": data.superclasses, "label_leak": plan.label_leak}
    facts |= _facts(train=data.train, test=data.test)
    notes = plan.notes + _overlap(data.train, data.test)
    return SweepInputs(
        train, test, plan.classes, plan.network, plan.recipe, plan.holds_out, facts, notes
    )


@task(**RETRIED)
def hold_out_class(train: Artifact, name: str, seed: int, tpr: float, network: Network) -> Pair:
    return _pair(*hold_out(ImageSet.load(train).only([name]), seed, tpr, network.seen()))


@dataclass(frozen=True)
class Start:
    """A network, and the stages to take it through."""

    network: Network
    stages: tuple[Stage, ...] = ()
    images: Pair | None = None
    tokenizer: Artifact | None = None


@task(**RETRIED)
def prepare_training(
    settings: TrainSettings, source: Source
) -> tuple[Start, dict[str, Any], list[str]]:
    plan = plan_train(settings, source, hardware(settings), workspace.storage(), progress)
    start = Start(plan.network, plan.stages, _pair(plan.train, plan.held_out), plan.tokenizer)
    return start, _facts(train=plan.train, held_out=plan.held_out), plan.notes


@dataclass(frozen=True)
class SeedInputs:
    start: Start
    train: Artifact
    held_out: Artifact | None


@dataclass(frozen=True)
class BenchmarkInputs:
    name: str
    tests: dict[str, Artifact]  # ID, then each OOD set
    distance: dict[str, str | None]
    arms: tuple[Arm, ...]
    recipes: dict[str, Recipe]
    seeds: dict[int, SeedInputs]
    own_classifier: bool
    facts: dict[str, Any]
    notes: list[str]


@task(**RETRIED)
def prepare_benchmark(settings: BenchmarkSettings) -> BenchmarkInputs:
    find = partial(download, settings=settings)
    plan = plan_benchmark(settings, find, hardware(settings), workspace.storage(), progress)
    tests, seeds = {ID: plan.test, **plan.ood}, {}
    for seed, parts in plan.seeds.items():
        pool = _pair(*parts.pretrain) if parts.pretrain else None
        held_out = None if parts.held_out is None else parts.held_out.save(workspace.storage())
        start = Start(parts.network, plan.stages, pool)
        seeds[seed] = SeedInputs(start, parts.train.save(workspace.storage()), held_out)
    train = plan.seeds[settings.seed[0]].train
    listed = dict(zip(tests, _listed(*tests.values()), strict=True))
    facts = _facts(train=train, test=plan.test) | {"known_as": plan.known_as}
    facts["ood_images"] = [f"{name}: {len(images)}" for name, images in plan.ood.items()]
    facts["ood_fingerprints"] = [images.fingerprint for images in plan.ood.values()]
    notes = plan.notes + _overlap(train, plan.test)
    return BenchmarkInputs(
        plan.name,
        listed,
        plan.distance,
        plan.arms,
        plan.recipes,
        seeds,
        plan.own_classifier,
        facts,
        notes,
    )


@task(**RETRIED)
def make_noise(like: Artifact, network: Network) -> Artifact:
    return noise_like(ImageSet.load(like), network.preprocessing.size, like.store).save(like.store)
