"""A search over a recipe's settings, judged on images from training files alone."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.data.datasets import TRAIN, Source, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import noise_like
from ood_models.detectors import check_needs
from ood_models.errors import UserError
from ood_models.inference.runtime import Hardware
from ood_models.plans.choices import chosen_classes
from ood_models.plans.train import TrainPlan, plan_train
from ood_models.progress import Progress, silent
from ood_models.settings import TuneSettings
from ood_models.settings.methods import feature_detectors
from ood_models.settings.recipes import FIELDS, Recipe

MOST_TO_FIT, MOST_OOD = 2000, 1000
DETECTOR_FOR = {
    "cross-entropy": "max-logit",
    "mcf": "max-cosine",
    "mnc": "max-norm",
    "logit-norm": "msp",
}


@dataclass(frozen=True)
class TunePlan:
    training: TrainPlan
    trials: list[dict[str, Any]]
    detector: str
    against: str
    fit: ImageSet
    ood: ImageSet


def plan_tune(
    settings: TuneSettings,
    find: Callable[[str], Source],
    hardware: Hardware,
    store: str,
    progress: Progress = silent,
) -> TunePlan:
    source = find(settings.dataset)
    if settings.recipe not in (tunable := ("finetune", *DETECTOR_FOR)):
        raise UserError(f"These recipes can be tuned: {', '.join(tunable)}.")
    out = Path(settings.out).expanduser() if settings.out else None
    if out and (out.exists() or not out.parent.is_dir()):
        raise UserError(f"--out must be a new file in a folder that exists, not {out}.")
    plan = plan_train(settings, source, hardware, store, progress)
    classes = chosen_classes((), plan.train)
    against = settings.against or ("classes" if len(classes) > 2 else "noise")
    if against == "classes":
        if len(classes) < 3:
            raise UserError("Holding out classes takes three or more. Pass --against noise.")
        shuffled = np.random.default_rng(settings.seed[0]).permutation(classes).tolist()
        hidden, kept = np.split(shuffled, [max(1, len(classes) // 5)])
        ood, against = plan.train.only(hidden.tolist()), f"held-out classes {', '.join(hidden)}"
        train, held_out = (each.only(kept.tolist()) for each in (plan.train, plan.held_out))
        plan = replace(plan, train=train, held_out=held_out)
    elif against == "noise":
        ood = noise_like(plan.train, plan.network.preprocessing.size, store)
    else:
        ood = open_images(find(against), TRAIN)
    usual = DETECTOR_FOR.get(settings.recipe, feature_detectors(len(classes))[0])
    detector = settings.detector or usual
    needs = check_needs(detector, head=True)
    if "noise" in needs.needs or needs.perturbation:
        raise UserError(f"{detector} needs more than a trial's features. Pick another --detector.")
    trials = _trials(settings, plan.stages[-1].recipe)
    fit = plan.train.take(evenly_spaced(len(plan.train), MOST_TO_FIT))
    return TunePlan(
        plan, trials, detector, against, fit, ood.take(evenly_spaced(len(ood), MOST_OOD))
    )


def _trials(settings: TuneSettings, usual: Recipe) -> list[dict[str, float]]:
    """The schedule's own values, then seeded log-uniform draws. What the user set stays fixed."""
    ranges = {"lr": (usual.lr / 10, usual.lr * (3 if usual.optimizer == "sgd" else 10))}
    ranges["weight_decay"] = (5e-5, 5e-3) if usual.optimizer == "sgd" else (1e-3, 0.3)
    if usual.layer_decay < 1:
        ranges["layer_decay"] = 0.6, 0.95
    if usual.loss == "focal":
        ranges["gamma"] = 0.5, 4
    if usual.loss == "center":
        ranges["omega"] = 5e-4, 2e-2
    ranges = {name: ends for name, ends in ranges.items() if getattr(settings, name) is None}
    if not ranges:
        raise UserError("Every searched setting is fixed by a flag. Leave out --lr, for one.")
    random = np.random.default_rng(settings.seed[0])
    draws = [
        {
            name: float(f"{np.exp(random.uniform(*np.log(ends))):.3g}")
            for name, ends in ranges.items()
        }
        for _ in range(settings.trials - 1)
    ]
    return [{name: getattr(usual, name) for name in ranges}, *draws]


def config_file(settings: TuneSettings, best: dict[str, float]) -> str:
    """TOML that `mood train` and `mood benchmark` take as --config."""
    network = ("arch",) if settings.arch else ("backbone", "checkpoint")
    names = ("preset", *network, "image_size", "crop", "schedule", *FIELDS)
    values: dict[str, Any] = {name: getattr(settings, name, None) for name in names} | best
    lines = [
        f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in values.items() if v is not None
    ]
    return "\n".join(lines) + "\n"
