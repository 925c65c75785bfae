"""The settings that several flows share."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, ClassVar, Literal, Self, get_origin

from ood_models.errors import UserError, unknown_name

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
PAPER_BACKBONE = "beit_large_patch16_224.in22k_ft_in22k"
SIZE = r"([1-9]\d*)(?:[xX×]([1-9]\d*))?"
COMMON_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {"image_size": 112},
    "accurate": {"backbone": "vit_base_patch14_dinov2.lvd142m"},
}


def setting(default: Any, description: str) -> Any:
    """Declare a setting: a dataclass field with the text that --help shows."""
    return field(default=default, metadata={"help": description})


def flag(name: str) -> str:
    """A setting's name as it is written on the command line."""
    return "--" + name.replace("_", "-")


def check_tpr(tpr: float) -> None:
    if not 0 < tpr < 1:
        raise UserError(f"--tpr is a fraction between 0 and 1, such as 0.95, not {tpr:g}.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a flow takes. A preset fills in whatever the user has not set."""

    COMMAND: ClassVar[str] = ""
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"default": {}}
    ARGUMENTS: ClassVar[tuple[str, ...]] = ("dataset",)  # Those given by position, not by flag.

    device: Literal["auto", "cpu", "cuda", "mps"] = setting("auto", "Where networks run.")

    @classmethod
    def defaults(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """What the preset sets, given what the user has."""
        return cls.PRESETS.get(str(chosen.get("preset", "default")), {})

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Settings from keyword arguments, with the preset's values for the rest."""
        return cls(**cls.completed(given))

    @classmethod
    def completed(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Add the preset's values, and accept a path for text and one value for a list."""
        types = {each.name: each.type for each in fields(cls)}
        values = {**cls.defaults(given), **given}
        for name, value in values.items():
            if name not in types:
                raise unknown_name("setting", name, types)
            if get_origin(types[name]) is tuple:
                values[name] = tuple(value) if isinstance(value, list | tuple) else (value,)
            elif isinstance(value, PathLike):
                values[name] = str(value)
        return values


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Options):
    """For the flows that read a dataset with a network."""

    dataset: str = setting(
        "cifar10", "A built-in name, or a folder with train and test as Parquet or class folders."
    )
    preset: str = setting("default", "A named group of settings; see `mood list`.")
    backbone: str = setting(DEFAULT_BACKBONE, "A timm name, or a model's folder or hf-hub:NAME.")
    checkpoint: str | None = setting(None, "A file of weights to load into the backbone.")
    image_size: int | str | None = setting(
        None, "Input side in pixels, or a classifier's HEIGHTxWIDTH; the backbone's own if unset."
    )
    pixel_range: tuple[float, ...] = setting(
        (), "The values of black and white in images that are not 8-bit; learned if unset."
    )
    crop: bool = setting(False, "Centre-crop as the paper does, instead of using the whole image.")
    interpolation: Literal["auto", "bicubic", "bilinear", "dct"] = setting(
        "auto", "How images are resized; auto suits the backbone, and is bicubic for a classifier."
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "The networks' arithmetic; auto is int8 or 16-bit where the hardware has it."
    )
    imagenet: str | None = setting(None, "Your copy of ImageNet-1k or ImageNet-30.")

    def __post_init__(self) -> None:
        if self.preset not in self.PRESETS:
            raise unknown_name("preset", self.preset, self.PRESETS)
        if self.image_size is not None and not re.fullmatch(SIZE, str(self.image_size)):
            raise UserError(f"--image-size is such as 224 or 128x256, not {self.image_size}.")
        ends = self.pixel_range
        if ends and not (len(ends) == 2 and 0 < ends[1] - ends[0] < math.inf):
            raise UserError("--pixel-range takes the value of black, then a higher one for white.")

    @property
    def shape(self) -> tuple[int, int] | None:
        """The height and width that --image-size gives."""
        found = re.fullmatch(SIZE, str(self.image_size))
        return (int(found[1]), int(found[2] or found[1])) if found else None

    @property
    def side(self) -> int | None:
        """--image-size for a backbone, whose input is square."""
        if self.shape and len(set(self.shape)) > 1:
            raise UserError("Only your own classifier (--arch, --checkpoint) takes HEIGHTxWIDTH.")
        return self.shape[0] if self.shape else None

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"{flag(name)} must be above 0, not {value}.")


@dataclass(frozen=True, kw_only=True)
class Settings(NetworkSettings):
    """For those that also fit or train on it."""

    train_per_class: int | None = setting(None, "Use only each class's first N training images.")
    test_per_class: int | None = setting(None, "Use only each class's first N test images.")
    tpr: float = setting(0.95, "The share of normal images that the threshold must keep.")
    seed: tuple[int, ...] = setting((0,), "Seeds splits and training. Give several for mean ± SD.")
    trim: bool = setting(True, "Leave stray training images out of what a detector is fitted on.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_tpr(self.tpr)
        if not self.seed or min(self.seed) < 0:
            raise UserError("--seed takes whole numbers from 0 up.")
        self._require_positive("train_per_class", "test_per_class")

    def title(self, name: str, seed: int) -> str:
        """A run's name, with its seed if there are several."""
        return name if len(self.seed) == 1 else f"{name} (seed {seed})"


@dataclass(frozen=True, kw_only=True)
class PatchSettings(Settings):
    """How local defects are looked for. What is left at auto is chosen from the normal images."""

    patches: str = setting(
        "auto", "bank, gaussians or none; auto is bank for large images, unless --detector is set."
    )
    patch_side: int | None = setting(None, "The short side, in pixels, at which patches are seen.")
    patch_reduction: float = setting(2.5, "Without --patch-side, the most that images shrink by.")
    patch_weight: float | None = setting(None, "The patches' weight against the whole image's.")
    align: Literal["auto", "always", "never"] = setting(
        "auto", "Turn and cut each image to the part on its plain background."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("patch_side", "patch_reduction", "patch_weight")


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings(Settings):
    """What must be said about a classifier that the user trained."""

    mean: tuple[float, ...] = setting((), "Your classifier's input mean, for pixels from 0 to 1.")
    std: tuple[float, ...] = setting((), "Your classifier's input deviation.")
    class_order: tuple[str, ...] = setting(
        (), "Your classifier's classes in logit order; or `sorted`; or `dataset`, as in its files."
    )
    calibration: str | None = setting(None, "ID images that your classifier never trained on.")
