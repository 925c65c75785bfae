"""What a training stage optimises, and on which schedule. Nothing heavy is imported here."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from ood_models.errors import UserError, unknown_name
from ood_models.settings.specs import read_options

Augmentation = Literal["none", "shift", "resized-crop"]
Scale = Literal["cifar", "photographs", "imagenet"]
"""Images of up to 64 px; larger ones; and larger ones in about ImageNet's numbers."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides a stage's result, but for its data, start and seed."""

    loss: Literal["vae", "masked-tokens", "cross-entropy", "focal", "center", "logit-norm"]
    head: Literal["linear", "cosine"] = "linear"
    label_smoothing: float = 0.0
    gamma: float = 2.0  # focal loss's exponent
    omega: float = 0.005  # center loss's final weight
    omega_from: float = 60 / 200  # the share of the run after which it is a fifth of that
    omega_full: float = 80 / 200
    centre_scaled: bool = True  # Center loss on a cosine head's 40·h/‖h‖, or else on the raw h.
    vocabulary: int = 512
    mask_ratio: float = 0.4

    optimizer: Literal["adamw", "sgd"] = "adamw"
    epochs: int = 1
    batch_size: int = 64  # images in one update, over all workers
    accumulate: int = 1  # the passes in which a worker gets through its share of them
    lr: float = 1e-3
    head_lr_scale: float = 1.0
    warmup: float = 0.1  # share of the run
    weight_decay: float = 0.05
    layer_decay: float = 1.0
    drop_path: float = 0.0
    dropout: float = 0.0  # in a WRN's blocks
    augment: Augmentation = "shift"
    recompute: bool | None = None  # Activation checkpointing; if unset, for large models.

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "accumulate", "lr", "vocabulary", "mask_ratio"):
            if not 0 < getattr(self, name) < math.inf:
                raise UserError(f"{name} must be above 0, not {getattr(self, name)}.")
        for name in ("gamma", "omega", "weight_decay", "head_lr_scale"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UserError(f"{name} must be 0 or more, not {getattr(self, name)}.")
        for name in SHARES:
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"{name} must be from 0 to 1, not {getattr(self, name)}.")

    @property
    def supervised(self) -> bool:
        return self.loss not in ("vae", "masked-tokens")


SHARES = ("label_smoothing", "mask_ratio", "warmup", "layer_decay", "drop_path", "dropout")
FIELDS = tuple(field.name for field in fields(Recipe))

STAGES = ("tokenizer", "pretrain", "intermediate")
"""MOOD's stages before the one on ID data, in order."""

RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "tokenizer": ("A discrete VAE that gives each patch a visual token.", {"loss": "vae"}),
    "pretrain": ("Masked image modelling; needs no labels.", {"loss": "masked-tokens"}),
    "intermediate": (
        "Supervised training on the pre-training set.",
        {"loss": "cross-entropy", "label_smoothing": 0.1},
    ),
    "finetune": (
        "MOOD's fine-tuning on ID data. With one of --classes, its one-class form.",
        {"loss": "cross-entropy", "label_smoothing": 0.1},
    ),
    "cross-entropy": ("DML's plain classifier.", {"loss": "cross-entropy"}),
    "mcf": ("A cosine head with focal loss.", {"loss": "focal", "head": "cosine"}),
    "mnc": ("A cosine head with center loss.", {"loss": "center", "head": "cosine"}),
    "logit-norm": ("Cross-entropy on logits of a fixed length.", {"loss": "logit-norm"}),
}
DML_RECIPES = ("cross-entropy", "mcf", "mnc", "logit-norm")

_FINETUNE = {"epochs": 2, "batch_size": 32, "lr": 3e-5, "layer_decay": 0.8, "head_lr_scale": 30.0}
# Table A1 updates after every second batch, so our batch is twice the size that it lists.
_A1 = {"accumulate": 2, "augment": "resized-crop"}
_A1_ONE = _A1 | {"epochs": 90, "batch_size": 128, "lr": 2e-3, "warmup": 5 / 90}
_A1_MULTI = _A1 | {"lr": 2e-5, "layer_decay": 0.9, "drop_path": 0.4, "weight_decay": 1e-8}
_C2 = {"optimizer": "sgd", "lr": 0.1, "weight_decay": 5e-4, "warmup": 0.0, "batch_size": 128}

SCHEDULES: dict[str, dict[str, Any]] = {
    "finetune": _FINETUNE,
    "one-class": _FINETUNE | {"lr": 2e-5, "head_lr_scale": 100.0},
    "tokenizer": {"epochs": 3, "lr": 2e-3, "weight_decay": 0.0},
    "keep-pretraining": {"epochs": 10, "lr": 1e-4, "layer_decay": 0.8, "head_lr_scale": 10.0},
    "from-scratch": {"epochs": 100, "batch_size": 128, "lr": 1e-3},
    "paper-one-class": _A1_ONE | {"layer_decay": 0.85, "drop_path": 0.1},
    "paper-cifar": _A1_MULTI | {"epochs": 30, "warmup": 5 / 30},
    "paper-imagenet": _A1_MULTI | {"epochs": 50, "warmup": 5 / 50},
    "dml-cifar": _C2 | {"epochs": 200, "dropout": 0.3},
    "dml-imagenet": _C2
    | {"epochs": 90, "batch_size": 256, "augment": "resized-crop"}
    | {"omega_from": 50 / 90, "omega_full": 70 / 90},
    "dml-short": _C2 | {"epochs": 20, "batch_size": 64, "warmup": 0.15},
    "tiny": {"epochs": 2, "batch_size": 16, "lr": 3e-3, "vocabulary": 32},
}


@dataclass(frozen=True)
class Situation:
    """What decides the schedule when the user names none."""

    preset: str = "default"
    from_scratch: bool = False
    one_class: bool = False
    scale: Scale = "cifar"

    def schedule(self, recipe: str) -> str:
        if self.preset == "tiny" or recipe == "tokenizer":
            return "tiny" if self.preset == "tiny" else "tokenizer"
        if self.from_scratch and recipe in DML_RECIPES:
            full = "dml-imagenet" if self.scale == "imagenet" else "dml-cifar"
            return "dml-short" if self.preset == "fast" else full
        if self.from_scratch:
            return "from-scratch"
        if recipe == "pretrain":
            return "keep-pretraining"
        one_class = self.one_class and recipe == "finetune"
        if self.preset == "paper":
            multi_class = "paper-cifar" if self.scale == "cifar" else "paper-imagenet"
            return "paper-one-class" if one_class else multi_class
        return "one-class" if one_class else "finetune"


def recipe_name(spec: str) -> str:
    name = spec.partition(":")[0]
    if name not in RECIPES:
        raise unknown_name("recipe", name, RECIPES)
    return name


def make_recipe(
    spec: str, situation: Situation | None = None, schedule: str | None = None, **flags: Any
) -> Recipe:
    """From `name` or `name:option=value,…`. Options win over `flags`, those over the schedule."""
    name, situation = recipe_name(spec), situation or Situation()
    schedule = schedule or situation.schedule(name)
    if schedule not in SCHEDULES:
        raise unknown_name("schedule", schedule, SCHEDULES)
    values = RECIPES[name][1] | SCHEDULES[schedule]
    if situation.preset == "paper":
        values["vocabulary"] = 8192
    return Recipe(**values | flags | read_options(spec, spec.partition(":")[2], Recipe))
