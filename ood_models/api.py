"""Fit, score, predict, save and load from Python."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from ood_models.data.datasets import TEST, TRAIN, Source, open_images
from ood_models.data.imageset import ImageSet
from ood_models.data.inputs import Images, encoded_images, image_set
from ood_models.errors import UserError, list_with_reasons
from ood_models.features.extraction import extract
from ood_models.inference.runtime import choose_runtime
from ood_models.networks.network import Network
from ood_models.plans.fit import plan_fit
from ood_models.serving.export import from_record, record
from ood_models.serving.saved_detector import Row, SavedDetector
from ood_models.settings import FitSettings


class OODDetector:
    """Learns what normal images look like, and flags those that are not.

    `settings` are `mood fit`'s flags: `tpr`, `preset`, `backbone`, `detector` and so on. Images
    are paths (to files, folders, lists or Parquet), encoded bytes, PIL images, or arrays of
    (height, width[, channels]). With `cache`, a folder, features outlive this object.
    """

    def __init__(self, cache: str | Path | None = None, **settings: Any) -> None:
        self.settings, self.cache = FitSettings.of(**settings), cache
        self.unreadable_: dict[str, str] = {}
        self._bundle: SavedDetector | None = None
        self._network: Network | None = None  # a loaded detector's, which a new fit keeps

    def fit(
        self,
        images: Images,
        labels: Sequence[Any] | None = None,
        groups: Sequence[Any] | None = None,
        calibration: Images | None = None,
    ) -> Self:
        """Images that share a group never straddle fitting and calibration.

        Unreadable ones are left out with a warning, and listed in `unreadable_`.
        """
        scratch = tempfile.TemporaryDirectory()
        store = str(Path(self.cache or scratch.name).expanduser().absolute())
        train = _as_set(
            images, TRAIN, store, keep_anomalous=labels is not None or bool(self.settings.arch)
        )
        calibration = self.settings.calibration if calibration is None else calibration
        if any(each is not None and len(each) != len(train) for each in (labels, groups)):
            raise UserError(f"Labels and groups need one value for each of {len(train)} images.")
        if labels is not None:
            classes, numbers = np.unique(labels, return_inverse=True)
            train = replace(train, labels=numbers, classes=tuple(map(str, classes)))
        if groups is not None:
            train = train.grouped(list(map(str, groups)))
        held_out = None if calibration is None else _as_set(calibration, TEST, store)
        runtime = choose_runtime(self.settings.device, self.settings.precision)
        plan = plan_fit(self.settings, train, held_out, runtime, store, network=self._network)
        fitting = plan.fitting
        for note in plan.notes:
            warnings.warn(note, stacklevel=2)
        sets = [each.load_images() for each in fitting.sets]
        extract(sets, fitting.features.networks[0], runtime, store)
        if self.settings.arch or self._network:
            fitting.accuracy()
        fitting.calibrate()
        self.unreadable_ = {
            name: why for s in fitting.sets for name, why in s.load().unreadable.items()
        }
        if self.unreadable_:
            warnings.warn(
                f"Left out as unreadable: {list_with_reasons(self.unreadable_)}", stacklevel=2
            )
        self._bundle = replace(
            from_record(record(fitting), store, trust_code=True), device=runtime.device
        )
        self._scratch = scratch  # It may hold the network.
        return self

    def rows(self, images: Images, tpr: float | None = None) -> list[Row]:
        """Each image's `path`, then `score`, `p_value`, `is_ood` and any `class`, or `error`."""
        names, encoded = encoded_images(images)
        rows = self._fitted.rows(encoded, tpr)
        return [{"path": name} | row for name, row in zip(names, rows, strict=True)]

    def score(self, images: Images) -> np.ndarray:
        """Higher is more OOD. An unreadable image is an error here; `rows` reports it instead."""
        return self._column(images, "score", None).astype(float)

    def predict(self, images: Images, tpr: float | None = None) -> np.ndarray:
        """True where an image is OOD."""
        return self._column(images, "is_ood", tpr).astype(bool)

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        self._fitted.save(folder, overwrite)

    @classmethod
    def load(cls, folder: str | Path, trust_code: bool = False, device: str = "auto") -> Self:
        """A saved detector. Fitting it again keeps its network, its kind of detector and `tpr`."""
        bundle = replace(SavedDetector.load(folder, trust_code), device=device)
        precision = "auto" if bundle.precision == "int8" else bundle.precision
        loaded = cls(detector=bundle.spec, tpr=bundle.tpr, precision=precision, device=device)
        loaded._bundle, loaded._network = bundle, bundle.networks[0]
        return loaded

    @property
    def _fitted(self) -> SavedDetector:
        if self._bundle is None:
            raise UserError("This detector has not been fitted.")
        return self._bundle

    def _column(self, images: Images, name: str, tpr: float | None) -> np.ndarray:
        rows = self.rows(images, tpr)
        if errors := {row["path"]: row["error"] for row in rows if "error" in row}:
            raise UserError(
                f"Unreadable: {list_with_reasons(errors)}. Use rows() to score the others."
            )
        return np.array([row[name] for row in rows])


def _as_set(
    images: Images, split: tuple[str, ...], store: str, keep_anomalous: bool = False
) -> ImageSet:
    """One path is opened as `mood fit` opens it, so that class folders give labels."""
    if isinstance(images, str | PathLike):
        return open_images(Source.at(str(images)), split, keep_anomalous=keep_anomalous)
    return image_set(images, store)
