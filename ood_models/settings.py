"""Every setting, declared once. Flags, flow parameters and config keys are made from these.

Nothing heavy is imported here, so that `mood --help` stays quick.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ood_models.errors import UserError, unknown

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
PAPER_BACKBONE = "beit_large_patch16_224.in22k_ft_in22k"


def setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every flow takes. A preset fills in whatever the user has not set."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"default": {}}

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
    seed: tuple[int, ...] = setting((0,), "Seeds the split. Give several for mean ± SD.")
    device: Literal["auto", "cpu", "cuda", "mps"] = setting("auto", "Where networks run.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "The networks' arithmetic; auto is 16-bit where the hardware has it."
    )
    imagenet: str | None = setting(None, "Your copy of ImageNet-1k or ImageNet-30.")

    def __post_init__(self) -> None:
        if self.preset not in self.PRESETS:
            raise unknown("preset", self.preset, self.PRESETS)
        if not 0 < self.tpr < 1:
            raise UserError(f"--tpr is a fraction between 0 and 1, such as 0.95, not {self.tpr:g}.")
        if not self.seed or min(self.seed) < 0:
            raise UserError("--seed takes whole numbers from 0 up.")
        self._require_positive("image_size", "train_per_class", "test_per_class")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"{flag(name)} must be above 0, not {value}.")


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {},
        "fast": {"image_size": 112},
        "paper": {
            "backbone": PAPER_BACKBONE,
            "crop": True,
            "detector": ("mahalanobis:shrinkage=0",),
            "superclasses": "csi",
        },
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.detector:
            raise UserError("Name at least one --detector.")
