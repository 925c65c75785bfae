"""One training stage."""

from dataclasses import dataclass

from ood_models.data.datasets import TRAIN, Source, open_images
from ood_models.data.split import hold_out
from ood_models.errors import UserError
from ood_models.plans import choices
from ood_models.plans.base import Environment, Plan, image_facts
from ood_models.settings import TrainSettings
from ood_models.settings.recipes import Recipe, Situation, make_recipe, recipe_name
from ood_models.storage.artifact import Artifact
from ood_models.training.objectives.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class TrainPlan(Plan[TrainSettings]):
    """`stages` has the recipe that was asked for, after a tokenizer's if it needs a new one."""

    stages: dict[str, Recipe]
    tokenizer: Artifact | None


def plan_train(settings: TrainSettings, source: Source, here: Environment) -> TrainPlan:
    """Choose the schedule and the starting network, and hold out a tenth of the images."""
    workers, seed = here.hardware.workers(settings.workers), settings.seed[0]
    objective = settings.recipe_for(settings.recipe, Situation()).objective
    images = open_images(source, TRAIN, labelled=objective.supervised)
    classes = choices.chosen_classes(settings.classes, images)
    situation = settings.situation(choices.scale_of(images), one_class=len(classes) == 1)
    recipe = settings.recipe_for(settings.recipe, situation)
    stages = {recipe_name(settings.recipe): recipe}
    images = images.only(classes).first_per_class(settings.train_per_class)
    arch = settings.architecture(situation.scale)
    network = choices.starting_network(settings, arch, images, seed, here)

    tokenizer = Artifact.at(settings.tokenizer) if settings.tokenizer else None
    if tokenizer and not objective.needs_tokenizer:
        raise UserError("Only the pretrain recipe takes --tokenizer.")
    if tokenizer:
        Tokenizer.load(tokenizer, network.build())
    elif objective.needs_tokenizer:
        stages = {"tokenizer": make_recipe("tokenizer", situation)} | stages
    train, held_out = hold_out(images, seed, settings.tpr, network.seen())
    choices.check_recipes(stages.values(), network, train, workers)
    return TrainPlan(
        settings=settings,
        dataset=source.name,
        hardware=here.hardware,
        network=network,
        images=here.lists(train, held_out),
        workers=workers,
        facts=image_facts(train=train, held_out=held_out) | recipe.values(),
        notes=choices.notes_on(network, images),
        stages=stages,
        tokenizer=tokenizer,
    )
