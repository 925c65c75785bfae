"""Every setting, declared once. Flags, flow parameters and config keys are made from these.

Nothing heavy is imported here, so that `mood --help` stays quick.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, ClassVar, Literal, Self, get_origin

from ood_models.errors import RateExceeded, UserError, unknown
from ood_models.methods import METHODS
from ood_models.recipes import DML_RECIPES, FIELDS, Augmentation, Recipe, Situation, make_recipe

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
PAPER_BACKBONE = "beit_large_patch16_224.in22k_ft_in22k"


def setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_tpr(tpr: float) -> None:
    if not 0 < tpr < 1:
        raise UserError(f"--tpr is a fraction between 0 and 1, such as 0.95, not {tpr:g}.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a flow takes. A preset fills in whatever the user has not set."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"default": {}}
    ARGUMENTS: ClassVar[tuple[str, ...]] = ("dataset",)  # Those given by position, not by flag.

    device: Literal["auto", "cpu", "cuda", "mps"] = setting("auto", "Where networks run.")

    @classmethod
    def defaults(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """What the preset sets, given what the user has."""
        return cls.PRESETS.get(str(chosen.get("preset", "default")), {})

    @classmethod
    def of(cls, **given: Any) -> Self:
        """For Python callers, who may give a path, or one value where several are allowed."""
        types = {each.name: each.type for each in fields(cls)}
        values = cls.defaults(given) | given
        for name, value in values.items():
            if name not in types:
                raise unknown("setting", name, types)
            if get_origin(types[name]) is tuple:
                values[name] = tuple(value) if isinstance(value, list | tuple) else (value,)
            elif isinstance(value, PathLike):
                values[name] = str(value)
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """For the flows that work on a dataset with a network."""

    dataset: str = setting(
        "cifar10", "A built-in name, or a folder with train and test as Parquet or class folders."
    )
    preset: str = setting("default", "A named group of settings; see `mood list`.")
    backbone: str = setting(DEFAULT_BACKBONE, "A timm name, or a folder of weights and config.")
    checkpoint: str | None = setting(None, "A file of weights to load into the backbone.")
    image_size: int | None = setting(None, "Input side in pixels; the backbone's own if unset.")
    crop: bool = setting(False, "Centre-crop as the paper does, instead of using the whole image.")
    train_per_class: int | None = setting(None, "Use only each class's first N training images.")
    test_per_class: int | None = setting(None, "Use only each class's first N test images.")
    tpr: float = setting(0.95, "The share of normal images that the threshold must keep.")
    seed: tuple[int, ...] = setting((0,), "Seeds splits and training. Give several for mean ± SD.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "The networks' arithmetic; auto is 16-bit where the hardware has it."
    )
    imagenet: str | None = setting(None, "Your copy of ImageNet-1k or ImageNet-30.")

    def __post_init__(self) -> None:
        if self.preset not in self.PRESETS:
            raise unknown("preset", self.preset, self.PRESETS)
        check_tpr(self.tpr)
        if not self.seed or min(self.seed) < 0:
            raise UserError("--seed takes whole numbers from 0 up.")
        self._require_positive("image_size", "train_per_class", "test_per_class")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"{flag(name)} must be above 0, not {value}.")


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

    def recipe_for(self, spec: str, situation: Situation, flags: bool = True) -> Recipe:
        if not flags:
            return make_recipe(spec, situation)
        given = {name: getattr(self, name, None) for name in FIELDS}
        chosen = {name: value for name, value in given.items() if value is not None}
        return make_recipe(spec, situation, self.schedule, **chosen)


@dataclass(frozen=True, kw_only=True)
class SweepSettings(TrainingSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {},
        "fast": {"image_size": 112},
        "paper": {
            "backbone": PAPER_BACKBONE,
            "crop": True,
            "detector": ("mahalanobis:shrinkage=0",),
            "superclasses": "csi",
        },
        "tiny": {"image_size": 56},
    }

    detector: tuple[str, ...] = setting(
        ("mahalanobis",), "Detectors to compare, with any options: knn:k=20."
    )
    classes: tuple[str, ...] = setting(
        (), "Treat only these as normal; the rest still count as OOD."
    )
    superclasses: Literal["standard", "csi"] = setting(
        "standard", "CIFAR-100's grouping; csi is the paper's, which misplaces 15 classes."
    )
    finetune: bool = setting(False, "First fine-tune a network on each class.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.detector:
            raise UserError("Name at least one --detector.")

    @classmethod
    def defaults(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        tuned = (chosen.get("preset"), chosen.get("dataset")) == ("paper", "imagenet30")
        return super().defaults(chosen) | ({"finetune": True} if tuned else {})


@dataclass(frozen=True, kw_only=True)
class StartSettings(TrainingSettings):
    """For flows that start from released weights or from random ones."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {},
        "fast": {"image_size": 112},
        "paper": {"backbone": PAPER_BACKBONE, "crop": True},
        "tiny": {"arch": "vit-2-32"},
    }
    DML_ARCHITECTURES: ClassVar[dict[str, str]] = {"fast": "wrn-16-2", "tiny": "wrn-10-1"}

    arch: str | None = setting(
        None, "Start from random weights: wrn-40-2, resnet34-32, vit-4-96, a timm name."
    )

    @classmethod
    def defaults(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """A preset names a network only if the user has not. DML's is trained from scratch."""
        values = super().defaults(chosen)
        if "arch" in chosen:
            if "backbone" in chosen:
                raise UserError("--arch and --backbone each name the network. Pass only one.")
            return {}
        if "backbone" in chosen or "checkpoint" in chosen:
            return {name: value for name, value in values.items() if name != "arch"}
        if not cls._is_dml(chosen):
            return values
        usual = "resnet50" if chosen.get("dataset") == "imagenet" else "wrn-40-2"
        arch = cls.DML_ARCHITECTURES.get(str(chosen.get("preset")), usual)
        return {"arch": arch, "crop": True}

    @classmethod
    def _is_dml(cls, chosen: Mapping[str, Any]) -> bool:
        return str(chosen.get("recipe")).partition(":")[0] in DML_RECIPES

    def situation(self, dataset: str, one_class: bool = False) -> Situation:
        from_scratch = self.arch is not None and self.checkpoint is None
        return Situation(self.preset, from_scratch, one_class, dataset.startswith("imagenet"))


@dataclass(frozen=True, kw_only=True)
class TrainSettings(StartSettings):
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
class ClassifierSettings(Settings):
    """What must be said about a classifier that the user trained."""

    mean: tuple[float, ...] = setting((), "Your classifier's input mean, for pixels from 0 to 1.")
    std: tuple[float, ...] = setting((), "Your classifier's input deviation.")
    interpolation: Literal["bicubic", "bilinear"] = setting(
        "bicubic", "How your classifier's images are resized."
    )
    class_order: tuple[str, ...] = setting(
        (), "Your classifier's classes in logit order; or `sorted`; or `dataset`, as in its files."
    )
    calibration: str | None = setting(None, "ID images that your classifier never trained on.")


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings(StartSettings, ClassifierSettings):
    arch: str | None = setting(
        None,
        "Start from random weights: wrn-40-2, resnet34-32, vit-4-96, a timm name. With "
        "--checkpoint, your trained classifier's: any of those, or module:factory.",
    )
    ood: tuple[str, ...] = setting(
        (), "OOD data, each optionally as near=DATA or far=DATA. Unset: DATA's usual suite."
    )
    method: tuple[str, ...] = setting(("mood",), "Methods or studies; see `mood list`.")
    detector: tuple[str, ...] = setting((), "Detectors to run instead of the method's.")
    finetune: bool = setting(
        True, "Train on the ID data; --no-finetune takes the network as it is."
    )
    stages: tuple[str, ...] = setting(
        (), "Earlier stages to run, with any options: tokenizer pretrain:epochs=20 intermediate."
    )
    pretrain_data: str | None = setting(None, "Those stages' images; DATA's if unset.")
    each_stage: bool = setting(False, "Also measure the network at the start and after each stage.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.method or ("",):
            if name not in METHODS:
                raise unknown("method", name, METHODS)

    @classmethod
    def _is_dml(cls, chosen: Mapping[str, Any]) -> bool:
        methods = chosen.get("method", "mood")
        return "mood" not in (methods if isinstance(methods, list | tuple) else [methods])


@dataclass(frozen=True, kw_only=True)
class FitSettings(ClassifierSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"default": {}, "fast": {"image_size": 112}}

    dataset: str = setting("", "Normal images: a folder, class folders, Parquet or a CSV list.")
    out: str = setting("", "The folder to save the detector in.")
    overwrite: bool = setting(False, "Replace a detector that is already there.")
    ood: tuple[str, ...] = setting((), "OOD images, only to report how many are caught.")
    detector: str | None = setting(None, "If unset, mahalanobis; or relative-knn, given classes.")
    arch: str | None = setting(
        None, "With --checkpoint, your classifier: a name or module:factory."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.seed) > 1:
            raise UserError("One detector is fitted, so --seed takes one value.")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(Options):
    ARGUMENTS: ClassVar[tuple[str, ...]] = ("detector", "paths")

    detector: str = setting("", "A saved detector's folder.")
    paths: tuple[str, ...] = setting((), "Images, folders, CSV lists or Parquet files.")
    out: str = setting("", "The .csv or .parquet file to write.")
    tpr: float | None = setting(None, "The share of normal images to keep; as fitted if unset.")
    fail_above: float | None = setting(None, "Exit 3 if a larger share is OOD or unreadable.")
    gallery: str | None = setting(None, "An HTML file to show the most unusual images in.")
    normal: str | None = setting(None, "Normal images for the gallery, if they have moved.")
    precision: Literal["float32", "bfloat16", "float16"] | None = setting(
        None, "The networks' arithmetic; as fitted if unset."
    )
    trust_code: bool = setting(False, "Run the Python code that the detector was saved with.")

    def __post_init__(self) -> None:
        if not (self.detector and self.paths and self.out):
            raise UserError("Name a detector, the images to score, and --out FILE.")
        if self.tpr is not None:
            check_tpr(self.tpr)
        if self.fail_above is not None and not 0 <= self.fail_above < 1:
            raise UserError(f"--fail-above is a fraction such as 0.1, not {self.fail_above:g}.")

    def gate(self, rate: float) -> None:
        if self.fail_above is not None and rate > self.fail_above:
            raise RateExceeded(
                f"{100 * rate:.1f}% of the images are OOD or unreadable, which is above "
                f"--fail-above {self.fail_above:g}."
            )
