"""The settings of `mood sweep`, `train`, `tune` and `benchmark`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ood_models.errors import UserError, unknown_name
from ood_models.settings.base import (
    COMMON_PRESETS,
    PAPER_BACKBONE,
    ClassifierSettings,
    PatchSettings,
    Settings,
    setting,
)
from ood_models.settings.comparators import COMPARATORS
from ood_models.settings.methods import METHODS, ONE_CLASS_DETECTOR
from ood_models.settings.recipes import (
    DML_RECIPES,
    Augmentation,
    Recipe,
    Scale,
    Situation,
    make_recipe,
)

RECIPE_FLAGS = (
    *("epochs", "lr", "batch_size", "accumulate", "weight_decay", "layer_decay", "drop_path"),
    *("label_smoothing", "augment", "gamma", "omega"),
)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    """How networks are trained. Whatever is left unset comes from the schedule."""

    workers: int | None = setting(None, "Ray workers for each network; every local GPU if unset.")
    schedule: str | None = setting(None, "A named set of the values below; see `mood list`.")
    epochs: int | None = setting(None, "Passes over the training images.")
    lr: float | None = setting(None, "The peak learning rate.")
    batch_size: int | None = setting(None, "Images in one update, over all workers.")
    accumulate: int | None = setting(None, "Passes for each update; more need less memory.")
    weight_decay: float | None = setting(None, "Weight decay.")
    layer_decay: float | None = setting(None, "Each layer's rate as a share of the next one's.")
    drop_path: float | None = setting(None, "Stochastic depth.")
    label_smoothing: float | None = setting(None, "Label smoothing.")
    augment: Augmentation | None = setting(None, "Augmentation; shift is a flip and a pad-crop.")
    gamma: float | None = setting(None, "Focal loss's exponent.")
    omega: float | None = setting(None, "Center loss's final weight.")
    save_every: float = setting(60.0, "Seconds between checkpoints.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("workers")
        if not self.save_every >= 0:
            raise UserError(f"--save-every is a number of seconds, not {self.save_every:g}.")

    @property
    def recipe_flags(self) -> dict[str, Any]:
        """The recipe's values that the user has set."""
        return {k: getattr(self, k) for k in RECIPE_FLAGS if getattr(self, k) is not None}

    def recipe_for(self, spec: str, situation: Situation) -> Recipe:
        """The recipe that `spec` names, with the user's schedule and flags."""
        return make_recipe(spec, situation, self.schedule, **self.recipe_flags)


@dataclass(frozen=True, kw_only=True)
class StartSettings(TrainingSettings):
    """For flows that start from released weights or from random ones."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        **COMMON_PRESETS,
        "paper": {"backbone": PAPER_BACKBONE, "crop": True, "trim": False},
        "tiny": {"arch": "vit-2-32"},
    }
    DML_ARCHITECTURES: ClassVar[dict[str, str]] = {"fast": "wrn-16-2", "tiny": "wrn-10-1"}

    arch: str | None = setting(
        None, "Start from random weights: wrn-40-2, resnet34-32, vit-4-96, a timm name."
    )

    @classmethod
    def defaults(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The preset's values. It names a network only if the user has not; DML's is untrained."""
        values = super().defaults(chosen)
        if "arch" in chosen:
            if "backbone" in chosen:
                raise UserError("--arch and --backbone each name the network. Pass only one.")
            return {}
        if "backbone" in chosen or "checkpoint" in chosen:
            return {name: value for name, value in values.items() if name != "arch"}
        names = cls._trained(chosen)
        if all(name in COMPARATORS for name in names):
            return {"arch": "auto", "crop": True}
        if not cls._is_dml(names):
            return values
        return {"arch": cls.DML_ARCHITECTURES.get(str(chosen.get("preset")), "auto"), "crop": True}

    @classmethod
    def _trained(cls, chosen: Mapping[str, Any]) -> list[str]:
        """The names of the recipe or the methods."""
        return [str(chosen.get("recipe")).partition(":")[0]]

    @classmethod
    def _is_dml(cls, names: list[str]) -> bool:
        return names[0] in DML_RECIPES

    @property
    def only_comparators(self) -> bool:
        """Whether nothing else is trained, so that the network's flags describe theirs."""
        return all(name in COMPARATORS for name in self._trained(vars(self)))

    def situation(self, scale: Scale, one_class: bool = False) -> Situation:
        """What decides the schedule for data of that scale."""
        from_scratch = self.arch is not None and self.checkpoint is None
        return Situation(self.preset, from_scratch, one_class, scale)

    def architecture(self, scale: Scale) -> str | None:
        """--arch, where `auto` is a comparator's own network, or DML's for data of that scale."""
        if self.arch != "auto":
            return self.arch
        if self.only_comparators:
            return COMPARATORS[self._trained(vars(self))[0]].architecture(self.preset)
        return "resnet50" if scale == "imagenet" else "wrn-40-2"


@dataclass(frozen=True, kw_only=True)
class TrainSettings(StartSettings):
    """The settings of `mood train`."""

    COMMAND: ClassVar[str] = "train"
    ARGUMENTS: ClassVar[tuple[str, ...]] = ("recipe", "dataset")

    recipe: str = setting("finetune", "What to train, with any options: mcf:gamma=3.")
    classes: tuple[str, ...] = setting((), "Train on these classes only; the head keeps them all.")
    tokenizer: str | None = setting(None, "For pretrain: a trained tokenizer, not a new one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.seed) > 1:
            raise UserError("One network is trained, so --seed takes one value.")


@dataclass(frozen=True, kw_only=True)
class TuneSettings(TrainSettings):
    """The settings of `mood tune`."""

    COMMAND: ClassVar[str] = "tune"

    trials: int = setting(8, "How many settings to try.")
    against: str | None = setting(
        None, "Validation OOD: noise, classes (held out; the default), or DATA's training images."
    )
    detector: str | None = setting(None, "The detector to judge by; the recipe's own if unset.")
    out: str | None = setting(None, "A new TOML file for the best settings.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("trials")


@dataclass(frozen=True, kw_only=True)
class MethodSettings(StartSettings):
    """For the flows that compare methods: which networks to train, and which detectors to run."""

    method: tuple[str, ...] = setting(("mood",), "Methods or studies; see `mood list`.")
    detector: tuple[str, ...] = setting(
        (), "Detectors to run instead of the method's, with any options: knn:k=20."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.method or ("",):
            if name not in METHODS:
                raise unknown_name("method", name, METHODS)

    @classmethod
    def _trained(cls, chosen: Mapping[str, Any]) -> list[str]:
        methods = chosen.get("method", "mood")
        return list(map(str, methods)) if isinstance(methods, list | tuple) else [str(methods)]

    @classmethod
    def _is_dml(cls, names: list[str]) -> bool:
        return "mood" not in names


@dataclass(frozen=True, kw_only=True)
class SweepSettings(MethodSettings, PatchSettings):
    """The settings of `mood sweep`."""

    COMMAND: ClassVar[str] = "sweep"
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        **COMMON_PRESETS,
        "paper": StartSettings.PRESETS["paper"]
        | {"detector": ("mahalanobis:shrinkage=0",), "superclasses": "csi"},
        "tiny": {"image_size": 56},
    }

    classes: tuple[str, ...] = setting(
        (), "Treat only these as normal; the rest still count as OOD."
    )
    superclasses: Literal["standard", "csi"] = setting(
        "standard", "CIFAR-100's grouping; csi is the paper's, which misplaces 15 classes."
    )
    finetune: bool = setting(False, "First fine-tune the backbone on each class.")

    @classmethod
    def defaults(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """With comparators, `paper` keeps its grouping, and its detector is for `mood` alone."""
        values = super().defaults(chosen)
        if chosen.get("preset") != "paper" or COMPARATORS.keys().isdisjoint(cls._trained(chosen)):
            return values
        return values | {"superclasses": "csi", "detector": ()}

    @property
    def usual_detectors(self) -> tuple[str, ...]:
        """Those of a method that names none."""
        beside = not COMPARATORS.keys().isdisjoint(self.method)
        return (beside and self.PRESETS[self.preset].get("detector")) or (ONE_CLASS_DETECTOR,)


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings(MethodSettings, ClassifierSettings):
    """The settings of `mood benchmark`."""

    COMMAND: ClassVar[str] = "benchmark"

    arch: str | None = setting(
        None,
        "Start from random weights: wrn-40-2, resnet34-32, vit-4-96, a timm name. With "
        "--checkpoint, your trained classifier's: any of those, or module:factory.",
    )
    ood: tuple[str, ...] = setting(
        (), "OOD data, each optionally as near=DATA or far=DATA. Unset: DATA's usual suite."
    )
    finetune: bool = setting(
        True, "Train on the ID data; --no-finetune takes the network as it is."
    )
    stages: tuple[str, ...] = setting(
        (), "Earlier stages to run, with any options: tokenizer pretrain:epochs=20 intermediate."
    )
    pretrain_data: str | None = setting(None, "Those stages' images; DATA's if unset.")
    each_stage: bool = setting(False, "Also measure the network at the start and after each stage.")

    @property
    def own_classifier(self) -> bool:
        """Whether the user brings a trained classifier, which is measured as it is."""
        return bool(self.arch and self.checkpoint)
