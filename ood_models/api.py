"""The Python interface, which needs no running service."""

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
from ood_models.evaluation.classes import classifier_accuracy
from ood_models.evaluation.fitting import Fitting
from ood_models.evaluation.patch_fitting import PatchFitting
from ood_models.features.embeddings import Features
from ood_models.features.extraction import extract
from ood_models.features.references import FeatureSets
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.patches.heatmap import Heatmap
from ood_models.plans.base import Environment
from ood_models.plans.choices import own_classifier, starting_network
from ood_models.plans.fit import plan_detector
from ood_models.serving.export import from_record, record
from ood_models.serving.saved_detector import Row, SavedDetector
from ood_models.settings import ClassifierSettings, FitSettings


class OODDetector:
    """Learns what normal images look like, and flags those that are not.

    `settings` are `mood fit`'s flags: `tpr`, `preset`, `backbone`, `detector` and so on. Images
    are paths (to files, folders, lists or Parquet), encoded bytes, PIL images, or arrays or
    tensors. With `cache`, a folder, features outlive this object.
    """

    def __init__(self, cache: str | Path | None = None, **settings: Any) -> None:
        self.settings, self.cache = FitSettings.of(**settings), cache
        self.unreadable_: dict[str, str] = {}
        self._saved: SavedDetector | None = None
        self._network: Network | None = None  # a loaded detector's, which a new fit keeps

    def fit(
        self,
        images: Images,
        labels: Sequence[Any] | None = None,
        groups: Sequence[Any] | None = None,
        calibration: Images | None = None,
    ) -> Self:
        """Learn from normal images, and set the threshold.

        `labels` and `groups` have a value for each image; a group stays on one side of the split.
        `calibration` holds other normal images to set the threshold on. Unreadable images are left
        out with a warning, and listed in `unreadable_`.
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
            train = train.with_groups(list(map(str, groups)))
        held_out = None if calibration is None else _as_set(calibration, TEST, store)
        here = Environment(Hardware.here(self.settings.device, self.settings.precision), store)
        plan = plan_detector(self.settings, train, held_out, here, self._network)
        for note in plan.notes:
            warnings.warn(note, stacklevel=2)
        runtime, spec = here.hardware.runtime, plan.detector
        sets = FeatureSets.of(plan.images, (plan.network,), runtime, [spec])
        for network, readouts, lists in sets.passes([spec]):
            extract(lists, network, runtime, store, readouts=readouts)
        if self.settings.arch or self._network:
            classifier_accuracy(sets)
        fitting = Fitting.of(spec, sets, self.settings, self.settings.seed[0])
        if plan.patches:
            fitting = PatchFitting.upon(fitting, plan.patches)
        fitting.calibrate()
        self.unreadable_ = {name: why for s in sets for name, why in s.load().unreadable.items()}
        if self.unreadable_:
            warnings.warn(
                f"Left out as unreadable: {list_with_reasons(self.unreadable_)}", stacklevel=2
            )
        self._saved = replace(
            from_record(record(fitting), store, trust_code=True), device=runtime.device
        )
        self._scratch = scratch  # It may hold the network.
        return self

    def rows(self, images: Images, tpr: float | None = None) -> list[Row]:
        """Each image's `path`, `score`, `p_value`, `is_ood`, any `class` and box; or `error`."""
        names, encoded = encoded_images(images)
        rows = self._fitted.rows(encoded, tpr)
        return [{"path": name} | row for name, row in zip(names, rows, strict=True)]

    def score(self, images: Images) -> np.ndarray:
        """(N,) scores, higher for OOD. An unreadable image is an error; `rows` reports it."""
        return self._column(images, "score", None).astype(float)

    def predict(self, images: Images, tpr: float | None = None) -> np.ndarray:
        """(N,) true where an image is OOD. `tpr` picks another threshold, without refitting."""
        return self._column(images, "is_ood", tpr).astype(bool)

    def maps(self, images: Images) -> list[np.ndarray]:
        """For each image, a float32 heatmap of its own height and width.

        Normal regions are near 0, and about one normal image in twenty reaches 1 anywhere.
        """
        names, encoded = encoded_images(images)
        found = list(self._fitted.heatmaps(encoded))
        pairs = zip(names, found, strict=True)
        _refuse({name: str(each) for name, each in pairs if not isinstance(each, Heatmap)})
        return [each.pixels() for each in found if isinstance(each, Heatmap)]

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a folder that `load` and `mood score` open anywhere."""
        self._fitted.save(folder, overwrite)

    def __str__(self) -> str:
        """What the fit chose."""
        if not (saved := self._saved):
            return "An OODDetector that has not been fitted."
        return f"Whole images are scored by {saved.spec}. {saved.inspector or ''}".strip()

    @classmethod
    def load(cls, folder: str | Path, trust_code: bool = False, device: str = "auto") -> Self:
        """Open a saved detector. Fitting it again keeps its network, detectors and `tpr`."""
        saved = replace(SavedDetector.load(folder, trust_code), device=device)
        precision = "auto" if saved.precision == "int8" else saved.precision
        kept: dict[str, Any] = {
            "detector": saved.spec,
            "patches": saved.inspector.spec if saved.inspector else "none",
        }
        loaded = cls(tpr=saved.tpr, precision=precision, device=device, **kept)
        loaded._saved, loaded._network = saved, saved.networks[0]
        return loaded

    @property
    def _fitted(self) -> SavedDetector:
        if self._saved is None:
            raise UserError("This detector has not been fitted.")
        return self._saved

    def _column(self, images: Images, name: str, tpr: float | None) -> np.ndarray:
        """One column of `rows`, where every image must be readable."""
        rows = self.rows(images, tpr)
        _refuse({row["path"]: row["error"] for row in rows if "error" in row})
        return np.array([row[name] for row in rows])


def _refuse(errors: dict[str, str]) -> None:
    """Raise if there are any unreadable images, each named with its reason."""
    if errors:
        raise UserError(f"Unreadable: {list_with_reasons(errors)}. Use rows() to score the others.")


def features_of(images: Images, arch: str | None = None, **settings: Any) -> Features:
    """The images' `.embeddings` (N, d) and, from a classifier, `.logits` (N, K) and `.head`.

    `settings` are named as the flags are: `backbone`, or for your own classifier `arch` with
    `checkpoint`, `image_size`, `mean`, `std` and `class_order` (the names, in logit order).
    """
    chosen = ClassifierSettings.of(**settings)
    with tempfile.TemporaryDirectory() as store:
        here, listed = (
            Environment(Hardware.here(chosen.device, chosen.precision), store),
            image_set(images, store),
        )
        if arch:
            network = own_classifier(chosen, arch, listed, chosen.class_order, store)
        else:
            network = starting_network(chosen, None, listed, 0, here)
        for note in network.notes:
            warnings.warn(note, stacklevel=2)
        rows = list(Encoder(network, here.hardware.runtime).embed(listed.encoded()))
        for name, row in zip(listed.ids, rows, strict=True):
            if isinstance(row, Exception):
                raise UserError(f"{name} is unreadable: {row}.")
        labels = np.zeros(len(rows), int)
        return Features(np.array(rows), labels, network.fingerprint, network.head())


def _as_set(
    images: Images, split: tuple[str, ...], store: str, keep_anomalous: bool = False
) -> ImageSet:
    """One path is opened as `mood fit` opens it, so that class folders give labels."""
    if isinstance(images, str | PathLike):
        return open_images(Source.at(str(images)), split, keep_anomalous=keep_anomalous)
    return image_set(images, store)
