"""The settings of `mood fit` and `mood score`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ood_models.errors import RateExceeded, UserError
from ood_models.settings.base import (
    COMMON_PRESETS,
    ClassifierSettings,
    Options,
    PatchSettings,
    check_tpr,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class FitSettings(ClassifierSettings, PatchSettings):
    """The settings of `mood fit`."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = COMMON_PRESETS

    dataset: str = setting("", "Normal images: a folder, class folders, Parquet or a CSV list.")
    out: str = setting("", "The folder to save the detector in.")
    overwrite: bool = setting(False, "Replace a detector that is already there.")
    ood: tuple[str, ...] = setting(
        (), "OOD images, to report how many are caught; else any test defects."
    )
    detector: str | None = setting(
        None, "If unset, local-mahalanobis; from three classes up, relative-local."
    )
    arch: str | None = setting(
        None, "With --checkpoint, your classifier: a name or module:factory."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.seed) > 1:
            raise UserError("One detector is fitted, so --seed takes one value.")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(Options):
    """The settings of `mood score`."""

    ARGUMENTS: ClassVar[tuple[str, ...]] = ("detector", "paths")

    detector: str = setting("", "A saved detector's folder.")
    paths: tuple[str, ...] = setting((), "Images, folders, CSV lists or Parquet files.")
    out: str = setting("", "The .csv or .parquet file to write.")
    tpr: float | None = setting(None, "The share of normal images to keep; as fitted if unset.")
    fail_above: float | None = setting(None, "Exit 3 if a larger share is OOD or unreadable.")
    gallery: str | None = setting(None, "An HTML file to show the most unusual images in.")
    maps: str | None = setting(None, "A folder to write each image's heatmap and overlay in.")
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
        """Raise RateExceeded if this share of flagged images is above --fail-above."""
        if self.fail_above is not None and rate > self.fail_above:
            raise RateExceeded(
                f"{100 * rate:.1f}% of the images are OOD or unreadable, which is above "
                f"--fail-above {self.fail_above:g}."
            )
