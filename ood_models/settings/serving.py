"""The settings of the commands that work on the user's own images."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ood_models.errors import RateExceeded, UserError
from ood_models.settings.base import (
    COMMON_PRESETS,
    ClassifierSettings,
    NetworkSettings,
    Options,
    PatchSettings,
    check_tpr,
    setting,
)

SAVED = "A saved detector's folder, or models:/NAME@ALIAS."
TRUST = "Run the Python code that the detector was saved with."


@dataclass(frozen=True, kw_only=True)
class SavingSettings(Options):
    """Where a new detector goes."""

    out: str = setting("", "The folder to save the detector in.")
    overwrite: bool = setting(False, "Replace a detector that is already there.")
    register: str | None = setting(None, "Also add it to MLflow's registry, as NAME or NAME@ALIAS.")

    def check_register(self) -> None:
        """Refuse a name that the registry would refuse only once the work is done."""
        pattern = r"[\w.-]+(@(?!(?i:latest|v\d+)$)[\w-]+)?"
        if self.register is not None and not re.fullmatch(pattern, self.register, re.ASCII):
            raise UserError(
                "--register takes NAME or NAME@ALIAS, of letters, digits, - and _. MLflow keeps "
                "the aliases latest, v1, v2 and so on for itself."
            )


@dataclass(frozen=True, kw_only=True)
class FitSettings(SavingSettings, ClassifierSettings, PatchSettings):
    """The settings of `mood fit`."""

    COMMAND: ClassVar[str] = "fit"
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = COMMON_PRESETS

    dataset: str = setting("", "Normal images: a folder, class folders, Parquet or a CSV list.")
    bad: tuple[str, ...] = setting((), "Known bad images, which raise their like if that helps.")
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
        self.check_register()
        if len(self.seed) > 1:
            raise UserError("One detector is fitted, so --seed takes one value.")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(Options):
    """The settings of `mood score`."""

    COMMAND: ClassVar[str] = "score"
    ARGUMENTS: ClassVar[tuple[str, ...]] = ("detector", "paths")

    detector: str = setting("", SAVED)
    paths: tuple[str, ...] = setting((), "Images, folders, CSV lists or Parquet files.")
    out: str = setting("", "The .csv or .parquet file to write.")
    tpr: float | None = setting(None, "The share of normal images to keep; as fitted if unset.")
    fail_above: float | None = setting(None, "Exit 3 if a larger share is OOD or unreadable.")
    fail_on_drift: float | None = setting(None, "Exit 3 if the batch's drift p-value is this low.")
    gallery: str | None = setting(None, "An HTML file to show the most unusual images in.")
    maps: str | None = setting(None, "A folder to write each image's heatmap and overlay in.")
    normal: str | None = setting(None, "Normal images for the gallery, if they have moved.")
    precision: Literal["float32", "bfloat16", "float16"] | None = setting(
        None, "The networks' arithmetic; as fitted if unset."
    )
    trust_code: bool = setting(False, TRUST)

    def __post_init__(self) -> None:
        if not (self.detector and self.paths and self.out):
            raise UserError("Name a detector, the images to score, and --out FILE.")
        if self.tpr is not None:
            check_tpr(self.tpr)
        if self.fail_above is not None and not 0 <= self.fail_above < 1:
            raise UserError(f"--fail-above is a fraction such as 0.1, not {self.fail_above:g}.")
        if self.fail_on_drift is not None and not 0 < self.fail_on_drift < 1:
            raise UserError(f"--fail-on-drift is a level such as 0.01, not {self.fail_on_drift:g}.")

    def gate(self, summary: dict[str, Any]) -> None:
        """Raise RateExceeded if a batch's summary fails --fail-above or --fail-on-drift."""
        rate, drift = summary["rate"], summary["drift_p"]
        if self.fail_above is not None and rate > self.fail_above:
            raise RateExceeded(
                f"{100 * rate:.1f}% of the images are OOD or unreadable, which is above "
                f"--fail-above {self.fail_above:g}."
            )
        if self.fail_on_drift is not None and (drift or 0) <= self.fail_on_drift:
            raise RateExceeded(
                f"The batch has drifted (p = {drift:.2g}), which fails --fail-on-drift."
                if drift is not None
                else "No image could be read, which fails --fail-on-drift."
            )


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Options):
    """The settings of `mood evaluate`."""

    COMMAND: ClassVar[str] = "evaluate"
    ARGUMENTS: ClassVar[tuple[str, ...]] = ("detectors",)

    detectors: tuple[str, ...] = setting((), f"{SAVED} Several are compared with the first.")
    normal: tuple[str, ...] = setting((), "Normal images that it was not fitted on.")
    ood: tuple[str, ...] = setting((), "Images that it should flag. Each class is a kind.")
    labelled: tuple[str, ...] = setting((), "Lists or class folders with both, as good and others.")
    trust_code: bool = setting(False, TRUST)

    def __post_init__(self) -> None:
        if not (self.detectors and (self.ood or self.labelled)):
            raise UserError("Name a detector, and images with --normal and --ood, or --labelled.")


@dataclass(frozen=True, kw_only=True)
class UpdateSettings(SavingSettings):
    """The settings of `mood update`."""

    COMMAND: ClassVar[str] = "update"
    ARGUMENTS: ClassVar[tuple[str, ...]] = ("detector",)

    detector: str = setting("", SAVED)
    add: tuple[str, ...] = setting((), "More normal images, such as false alarms.")
    label: str | None = setting(None, "A class for them all, such as a new product's name.")
    remove: tuple[str, ...] = setting((), "Training images to take out, or where they were.")
    trust_code: bool = setting(False, TRUST)

    def __post_init__(self) -> None:
        self.check_register()
        if not (self.detector and self.out and (self.add or self.remove)):
            raise UserError("Name a detector, images to --add or --remove, and --out FOLDER.")


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(NetworkSettings):
    """The settings of `mood embed`."""

    COMMAND: ClassVar[str] = "embed"
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = COMMON_PRESETS

    dataset: str = setting("", "A folder, class folders, Parquet or a CSV list, with any splits.")
    out: str = setting("", "The .parquet file to write.")


@dataclass(frozen=True, kw_only=True)
class AuditSettings(EmbedSettings):
    """The settings of `mood audit`."""

    COMMAND: ClassVar[str] = "audit"

    out: str = setting("", "A .csv or .parquet file for the table, besides the run's own.")
