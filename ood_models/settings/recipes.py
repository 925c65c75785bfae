"""What a training stage optimises, and on which schedule. Nothing heavy is imported here."""

import math
import re
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from ood_models.errors import UserError, unknown_name
from ood_models.settings.comparators import COMPARATORS
from ood_models.settings.specs import UserCode, absolute, read_options

if TYPE_CHECKING:
    from ood_models.training.objectives.base import Objective

Augmentation = Literal["none", "shift", "resized-crop", "simclr", "supcon"]
Decay = Literal["cosine", "steps", "none"]
Scale = Literal["cifar", "photographs", "imagenet"]
"""Images of up to 64 px; larger ones; and larger ones in about ImageNet's numbers."""
REPLICA_STRIDE = 1_000_003  # so that one seed's replica is not the next seed's network

OBJECTIVES = {
    "cross-entropy": "ood_models.training.objectives.cross_entropy:CrossEntropy",
    "focal": "ood_models.training.objectives.focal:Focal",
    "center": "ood_models.training.objectives.center:Center",
    "logit-norm": "ood_models.training.objectives.logit_norm:LogitNorm",
    "vae": "ood_models.training.objectives.tokenizer:Tokenizer",
    "masked-tokens": "ood_models.training.objectives.masked_tokens:MaskedTokens",
    "autoencoder": "ood_models.training.objectives.autoencoder:Autoencoder",
    "dagmm": "ood_models.training.objectives.dagmm:DAGMM",
    "dsebm": "ood_models.training.objectives.dsebm:DSEBM",
    "wgan": "ood_models.training.objectives.wgan:WGAN",
    "geom": "ood_models.training.objectives.transformations:Geom",
    "rot": "ood_models.training.objectives.transformations:Rot",
    "rot-trans": "ood_models.training.objectives.transformations:RotTrans",
    "rot-labelled": "ood_models.training.objectives.transformations:RotLabelled",
    "goad": "ood_models.training.objectives.goad:GOAD",
    "simclr": "ood_models.training.objectives.contrastive:SimCLR",
    "supcon": "ood_models.training.objectives.contrastive:SupCon",
    "csi": "ood_models.training.objectives.csi:CSI",
    "csi-labelled": "ood_models.training.objectives.csi:CSILabelled",
    "godin": "ood_models.training.objectives.godin:GODIN",
}
"""Each objective's class, named so that PyTorch loads only when one is used."""


def objective_class(loss: str) -> type["Objective"]:
    """The class for a name in OBJECTIVES, or for `file.py:Class`."""
    from ood_models.training.objectives.base import Objective

    if not (code := UserCode.parse(OBJECTIVES.get(loss, loss), modules=loss in OBJECTIVES)):
        raise unknown_name("loss", loss, OBJECTIVES)
    return code.subclass_of(Objective)  # type: ignore[type-abstract]


def check_range(options: object, *names: str, most: float = math.inf, zero: bool = True) -> None:
    """Refuse the named values unless they are finite and from 0 to `most`."""
    for name in names:
        value = getattr(options, name)
        if not (0 <= value <= most and math.isfinite(value) and (zero or value)):
            span = ("0 or more" if zero else "above 0") + f", up to {most:g}" * (most < math.inf)
            raise UserError(f"{name} must be {span}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How any objective is optimised."""

    optimizer: Literal["adamw", "adam", "sgd", "lars"] = "adamw"
    momentum: float = 0.9  # Adam's β₁ too
    beta2: float = 0.999
    nesterov: bool = True  # SGD's kind of momentum
    epochs: int = 1
    batch_size: int = 64  # images in one update, over all workers
    accumulate: int = 1  # the passes in which a worker gets through its share of them
    lr: float = 1e-3
    head_lr_scale: float = 1.0
    warmup: float = 0.1  # share of the run
    decay: Decay = "cosine"  # of the rate, after that
    weight_decay: float = 0.05
    layer_decay: float = 1.0
    drop_path: float = 0.0
    dropout: float = 0.0  # in a WRN's blocks
    augment: Augmentation = "shift"
    recompute: bool | None = None  # Activation checkpointing; if unset, for large models.
    replica: int = 0  # Any other number trains on the same images with another seed.


@dataclass(frozen=True, kw_only=True)
class Recipe(Schedule):
    """An objective with its options and schedule: all that decides a stage but data and seed."""

    loss: str  # what `objective_class` takes
    given: dict[str, Any]  # values for objectives' options; this one's takes those that it knows

    def __post_init__(self) -> None:
        check_range(self, "epochs", "batch_size", "accumulate", "lr", zero=False)
        check_range(self, "weight_decay", "head_lr_scale", "replica")
        check_range(self, "warmup", "layer_decay", "drop_path", "dropout", most=1)
        check_range(self, "momentum", "beta2", most=0.99999)
        self.options  # noqa: B018  It checks them.

    @classmethod
    def of(cls, loss: str, **values: Any) -> Self:
        """From the schedule's values and the objective's options, mixed."""
        common = {each.name: values.pop(each.name, each.default) for each in fields(Schedule)}
        return cls(loss=loss, given=values, **common)

    @property
    def objective(self) -> type["Objective"]:
        return objective_class(self.loss)

    @property
    def options(self) -> Any:
        """The objective's own `Options`."""
        names = {each.name for each in fields(self.objective.Options)}
        return self.objective.Options(**{k: v for k, v in self.given.items() if k in names})

    def seed(self, seed: int) -> int:
        """The seed that it trains with in a run that has `seed`."""
        return seed + REPLICA_STRIDE * self.replica

    def values(self) -> dict[str, Any]:
        """The loss, its options and the schedule, as `of` takes them."""
        return {k: v for k, v in asdict(self).items() if k != "given"} | asdict(self.options)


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
    **{name: (f"The network of the method {name}.", c.recipe) for name, c in COMPARATORS.items()},
}
"""The papers' uses of the objectives. An objective's own name is a recipe too."""
DML_RECIPES = ("cross-entropy", "mcf", "mnc", "logit-norm")

_FINETUNE = {"epochs": 2, "batch_size": 32, "lr": 3e-5, "layer_decay": 0.8, "head_lr_scale": 30.0}
# Table A1 updates after every second batch, so our batch is twice the size that it lists.
_A1 = {"accumulate": 2, "augment": "resized-crop"}
_A1_ONE = _A1 | {"epochs": 90, "batch_size": 128, "lr": 2e-3, "warmup": 5 / 90}
_A1_MULTI = _A1 | {"lr": 2e-5, "layer_decay": 0.9, "drop_path": 0.4, "weight_decay": 1e-8}
_C2 = {"optimizer": "sgd", "lr": 0.1, "weight_decay": 5e-4, "warmup": 0.0, "batch_size": 128}
_C2 |= {"nesterov": False, "bias": False}
_C2_SHORT = _C2 | {"epochs": 20, "batch_size": 64, "warmup": 0.15}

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
    "dml-short": _C2_SHORT,
    # A network that is still unsure tames a scale of 40 by turning all its class weights one way.
    "mcf-short": _C2_SHORT | {"scale": 8.0},
    "tiny": {"epochs": 2, "batch_size": 16, "lr": 3e-3, "vocabulary": 32},
    **{k: v for name, each in COMPARATORS.items() for k, v in each.schedules(name).items()},
}


@dataclass(frozen=True)
class Situation:
    """What decides the schedule when the user names none."""

    preset: str = "default"
    from_scratch: bool = False
    one_class: bool = False
    scale: Scale = "cifar"

    def schedule(self, recipe: str) -> str:
        """The name in SCHEDULES for this recipe here."""
        if recipe in COMPARATORS:
            return f"{recipe}-{self.preset}" if self.preset in ("fast", "tiny") else recipe
        if self.preset == "tiny" or recipe == "tokenizer":
            return "tiny" if self.preset == "tiny" else "tokenizer"
        if self.from_scratch and recipe in DML_RECIPES:
            full = "dml-imagenet" if self.scale == "imagenet" else "dml-cifar"
            short = "mcf-short" if recipe == "mcf" else "dml-short"
            return short if self.preset == "fast" else full
        if self.from_scratch:
            return "from-scratch"
        if recipe == "pretrain":
            return "keep-pretraining"
        one_class = self.one_class and recipe == "finetune"
        if self.preset == "paper":
            multi_class = "paper-cifar" if self.scale == "cifar" else "paper-imagenet"
            return "paper-one-class" if one_class else multi_class
        return "one-class" if one_class else "finetune"


def _parse(spec: str) -> tuple[str, dict[str, Any], str]:
    """A spec's recipe name, the values that the name sets, and the text of its options."""
    if code := UserCode.parse(spec):
        return code.name, {"loss": absolute(f"{code.source}:{code.name}")}, code.options
    name, _, listed = spec.partition(":")
    if name not in RECIPES | OBJECTIVES:
        raise unknown_name("recipe", name, RECIPES | OBJECTIVES)
    return name, RECIPES[name][1] if name in RECIPES else {"loss": name}, listed


def recipe_name(spec: str) -> str:
    """The recipe's name, without any file or options."""
    return _parse(spec)[0]


def make_recipe(
    spec: str, situation: Situation | None = None, schedule: str | None = None, **flags: Any
) -> Recipe:
    """From a name or `file.py:Class`, then any `:option=value,…`.

    Those options win over `flags`, and those over the schedule.
    """
    (name, values, listed), situation = _parse(spec), situation or Situation()
    schedule = schedule or situation.schedule(name)
    if schedule not in SCHEDULES:
        raise unknown_name("schedule", schedule, SCHEDULES)
    values = (
        values
        | SCHEDULES[schedule]
        | ({"vocabulary": 8192} if situation.preset == "paper" else {})
        | flags
    )
    if other := re.search(r"\bloss *= *([\w-]+)", listed):
        values["loss"], listed = other[1], listed.replace(other[0], "")
    options = read_options(spec, listed, Schedule, objective_class(values["loss"]).Options)
    return Recipe.of(**values | options)
