"""A search over a recipe's settings, judged on images from training files alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.data.datasets import TRAIN, Source, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import noise_like, pack
from ood_models.detectors import check_needs
from ood_models.errors import UserError
from ood_models.plans.base import Environment, Plan
from ood_models.plans.choices import chosen_classes
from ood_models.plans.train import plan_train
from ood_models.settings import TuneSettings
from ood_models.settings.comparators import COMPARATORS
from ood_models.settings.methods import feature_detectors
from ood_models.settings.recipes import Recipe, Situation
from ood_models.training.validation import Validation

MOST_TO_FIT, MOST_OOD = 2000, 1000
DETECTOR_FOR = {
    "cross-entropy": "max-logit",
    "mcf": "max-cosine",
    "mnc": "max-norm",
    "logit-norm": "msp",
    **{name: name for name in COMPARATORS},
}
WEIGHT_DECAYS = {
    "adamw": (1e-3, 0.3),
    "sgd": (5e-5, 5e-3),
    "adam": (1e-7, 1e-3),
    "lars": (1e-7, 1e-3),
}
Ranges = dict[str, tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class TunePlan(Plan[TuneSettings]):
    """Trials vary `recipe` within `ranges`, log-uniformly, and `validation` judges them."""

    recipe: Recipe
    ranges: Ranges
    validation: Validation

    @property
    def chosen(self) -> dict[str, Any]:
        searched = {name: f"{low:g} to {high:g}" for name, (low, high) in self.ranges.items()}
        return self.recipe.values() | searched


def plan_tune(settings: TuneSettings, source: Source, here: Environment) -> TunePlan:
    """Plan the training, then choose the validation OOD images and the search space."""
    objective = settings.recipe_for(settings.recipe, Situation()).objective
    if objective.needs_tokenizer or objective.stored_in != "networks":
        raise UserError("A tokenizer and masked pre-training cannot be tuned.")
    out = Path(settings.out).expanduser() if settings.out else None
    if out and (out.exists() or not out.parent.is_dir()):
        raise UserError(f"--out must be a new file in a folder that exists, not {out}.")
    plan = plan_train(settings, source, here)
    ((name, recipe),) = plan.stages.items()
    train, held_out = (ImageSet.load(s) for s in (plan.images.train, plan.images.held_out) if s)
    classes = chosen_classes((), train)
    against = settings.against or ("classes" if len(classes) > 2 else "noise")
    if against == "classes":
        if len(classes) < 3:
            raise UserError("Holding out classes takes three or more. Pass --against noise.")
        shuffled = np.random.default_rng(settings.seed[0]).permutation(classes).tolist()
        hidden, kept = np.split(shuffled, [max(1, len(classes) // 5)])
        ood, against = train.only(hidden.tolist()), f"held-out classes {', '.join(hidden)}"
        train, held_out = train.only(kept.tolist()), held_out.only(kept.tolist())
    elif against == "noise":
        ood = noise_like(train, plan.network.preprocessing.size, here.store)
    else:
        ood = open_images(here.find(against), TRAIN)

    usual = feature_detectors(len(classes), objective.supervised)[0]
    detector = settings.detector or DETECTOR_FOR.get(name, usual)
    if "noise" in check_needs(detector, head=objective.supervised).needs:
        raise UserError(f"{detector} needs more than a trial's features. Pick another --detector.")
    fit, tested = (
        pack(each.take(evenly_spaced(len(each), most)), here.store).save(here.store)
        for each, most in ((train, MOST_TO_FIT), (ood, MOST_OOD))
    )
    return TunePlan(
        settings=settings,
        dataset=source.name,
        hardware=here.hardware,
        network=plan.network,
        images=here.lists(train, held_out),
        workers=settings.workers or 1,
        facts={"detector": detector, "against": against},
        notes=plan.notes,
        recipe=recipe,
        ranges=_ranges(settings, recipe),
        validation=Validation(detector, fit, tested),
    )


def _ranges(settings: TuneSettings, usual: Recipe) -> Ranges:
    """The search space around the schedule's values. What the user has set stays fixed."""
    sgd = usual.optimizer == "sgd"
    ranges = {"lr": (usual.lr / 10, usual.lr * (3 if sgd else 10))}
    ranges["weight_decay"] = WEIGHT_DECAYS[usual.optimizer]
    ranges |= (
        {"layer_decay": (0.6, 0.95)} if usual.layer_decay < 1 else {}
    ) | usual.objective.search_ranges
    if ranges := {name: ends for name, ends in ranges.items() if name not in settings.recipe_flags}:
        return ranges
    raise UserError("Every searched setting is fixed by a flag. Leave out --lr, for one.")


def config_file(settings: TuneSettings, best: dict[str, float]) -> str:
    """TOML that `mood train` and `mood benchmark` take as --config.

    An objective's option that has no flag is written as a comment, to pass after its recipe.
    """
    network = ("arch",) if settings.arch else ("backbone", "checkpoint")
    names = ("preset", *network, "image_size", "crop", "schedule")
    values: dict[str, Any] = {k: getattr(settings, k) for k in names} | settings.recipe_flags | best
    return "".join(
        f"{'' if hasattr(settings, k) else '# '}{k} = {json.dumps(v, ensure_ascii=False)}\n"
        for k, v in values.items()
        if v is not None
    )
