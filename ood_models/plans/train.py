"""One training stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from ood_models.data.datasets import TRAIN, Source, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.split import hold_out
from ood_models.errors import UserError
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.plans.choices import chosen_classes, notes_on, scale_of, starting_network
from ood_models.progress import Progress, silent
from ood_models.settings import TrainSettings
from ood_models.settings.recipes import Recipe, Situation, recipe_name
from ood_models.storage.artifact import Artifact
from ood_models.training.job import check_job, read_tokenizer
from ood_models.training.objectives.masked_tokens import patch_size


@dataclass(frozen=True)
class Stage:
    name: str
    recipe: Recipe


@dataclass(frozen=True)
class TrainPlan:
    stages: tuple[Stage, ...]  # the one asked for, after a tokenizer if it needs one
    network: Network
    train: ImageSet
    held_out: ImageSet
    tokenizer: Artifact | None
    notes: list[str]


def check_stages(stages: Sequence[Stage], network: Network, images: ImageSet, workers: int) -> None:
    for stage in stages:
        check_job(stage.recipe, len(images), len(images.classes), workers)
    if not all(stage.recipe.supervised for stage in stages):
        patch_size(network.build())


def plan_train(
    settings: TrainSettings,
    source: Source,
    hardware: Hardware,
    store: str,
    progress: Progress = silent,
) -> TrainPlan:
    workers = hardware.workers(settings.workers)
    recipe = settings.recipe_for(settings.recipe, Situation())
    images = open_images(source, TRAIN, labelled=recipe.supervised)
    classes = chosen_classes(settings.classes, images)
    situation = settings.situation(scale_of(images), one_class=len(classes) == 1)
    stages = [Stage(recipe_name(settings.recipe), settings.recipe_for(settings.recipe, situation))]
    images = images.only(classes).first_per_class(settings.train_per_class)
    arch = settings.architecture(situation.scale)
    network = starting_network(settings, arch, images, settings.seed[0], store, progress)
    tokenizer = Artifact.at(settings.tokenizer) if settings.tokenizer else None
    if tokenizer and recipe.loss != "masked-tokens":
        raise UserError("Only the pretrain recipe takes --tokenizer.")
    if tokenizer:
        read_tokenizer(tokenizer, network.build())
    elif recipe.loss == "masked-tokens":
        stages.insert(0, Stage("tokenizer", settings.recipe_for("tokenizer", situation, False)))
    train, held_out = hold_out(images, settings.seed[0], settings.tpr, network.seen())
    check_stages(stages, network, train, workers)
    return TrainPlan(tuple(stages), network, train, held_out, tokenizer, notes_on(network, images))
