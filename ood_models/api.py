"""The Python interface, which needs no running service."""

import tempfile
import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from ood_models.data.datasets import TEST, TRAIN, Source, open_path
from ood_models.data.imageset import ImageSet
from ood_models.data.inputs import Images, encoded_images, image_set, separate_images
from ood_models.errors import UserError, list_with_reasons, unreadable_note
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
from ood_models.plans.survey import plan_survey
from ood_models.reports.audit import findings
from ood_models.reports.info import describe
from ood_models.serving.evaluate import Examples, evaluate
from ood_models.serving.export import from_fitting
from ood_models.serving.saved_detector import Row, SavedDetector
from ood_models.serving.update import to_remove, update
from ood_models.settings import AuditSettings, ClassifierSettings, FitSettings


class OODDetector:
    """Learns what normal images look like, and flags those that are not.

    `settings` are `mood fit`'s flags: `tpr`, `preset`, `backbone`, `detector` and so on. Images
    are paths (to files, folders, lists or Parquet), encoded bytes, PIL images, or arrays or
    tensors. With `cache`, a folder, features outlive this object.
    """

    def __init__(self, cache: str | Path | None = None, **settings: Any) -> None:
        self.settings, self.cache = FitSettings.of(**settings), cache
        if self.settings.register:
            raise UserError("Registering takes MLflow: call mood.flows.fit.fit with register=.")
        self.unreadable_: dict[str, str] = {}
        self._saved: SavedDetector | None = None
        self._network: Network | None = None  # a loaded detector's, which a new fit keeps

    def fit(
        self,
        images: Images,
        labels: Sequence[Any] | None = None,
        groups: Sequence[Any] | None = None,
        calibration: Images | None = None,
        bad: Images | None = None,
    ) -> Self:
        """Learn from normal images, and set the threshold.

        `labels` and `groups` have a value for each image; a group stays on one side of the split.
        `calibration` holds other normal images to set the threshold on, and `bad` a few known bad
        ones. Unreadable images are left out with a warning, and listed in `unreadable_`.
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
        known_bad = None if bad is None else _as_set(bad, TEST, store)
        plan = plan_detector(self.settings, train, held_out, here, self._network, known_bad)
        _warn(plan.notes)
        runtime, spec = here.hardware.runtime, plan.detector
        sets = FeatureSets.of(plan.images, (plan.network,), runtime, [spec])
        for network, readouts, lists in sets.passes([spec]):
            extract(lists, network, runtime, store, readouts=readouts)
        if self.settings.arch or self._network:
            classifier_accuracy(sets)
        fitting = Fitting.of(spec, sets, self.settings, self.settings.seed[0]).with_known_bad()
        if plan.patches:
            fitting = PatchFitting.upon(fitting, plan.patches)
        fitting.calibrate()
        self.unreadable_ = {name: why for s in sets for name, why in s.load().unreadable.items()}
        _warn(unreadable_note(self.unreadable_))
        self._saved = replace(from_fitting(fitting), device=runtime.device)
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

    def drift(self, images: Images) -> float:
        """The p-value that the batch as a whole is drawn as the normal images were."""
        names, encoded = encoded_images(images)
        found = [each._replace(heatmap=None) for each in self._fitted.results(encoded)]
        pairs = zip(names, found, strict=True)
        _refuse({name: each.row["error"] for name, each in pairs if "error" in each.row})
        scores = np.array([each.row["score"] for each in found])
        return self._fitted.drift(scores, np.array([each.embedding for each in found]))

    def evaluate(self, normal: Images, ood: Images) -> dict[str, Any]:
        """What `mood evaluate --json` gives: `auroc`, `kinds`, `thresholds` and the rest."""
        with tempfile.TemporaryDirectory() as store:
            sets = ([_as_set(each, TEST, store)] for each in (normal, ood))
            return evaluate({"The detector": self._fitted}, Examples.of([self._fitted], *sets))[0]

    def update(
        self, add: Images | None = None, remove: Images | None = None, label: str | None = None
    ) -> Self:
        """A new detector with more normal images or without some, as `mood update` makes one."""
        with tempfile.TemporaryDirectory() as store:
            wanted = [
                str(each) if isinstance(each, str | PathLike) else image_set(each, store)
                for each in ([] if remove is None else separate_images(remove))
            ]
            more = None if add is None else _as_set(add, TRAIN, store)
            saved, notes = update(self._fitted, more, to_remove(self._fitted, wanted), label)
        _warn(notes)
        updated = copy(self)
        updated._saved = saved
        return updated

    def info(self) -> dict[str, Any]:
        """What `mood info --json` gives: what it is, what it was fitted on, and any `parent`."""
        return describe(self._fitted)

    def export_onnx(self, file: str | Path, overwrite: bool = False) -> None:
        """Write one ONNX graph, from a uint8 image to its score, decision and any map."""
        from ood_models.onnx.graph import export_onnx

        export_onnx(self._fitted, file, overwrite)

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
        """Open a saved detector's folder, or `models:/NAME@ALIAS` in MLflow's registry.

        Fitting it again keeps its network, detectors and `tpr`.
        """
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


def _warn(notes: Sequence[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)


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
        _warn(network.notes)
        rows = list(Encoder(network, here.hardware.runtime).embed(listed.encoded()))
        for name, row in zip(listed.ids, rows, strict=True):
            if isinstance(row, Exception):
                raise UserError(f"{name} is unreadable: {row}.")
        labels = np.zeros(len(rows), int)
        return Features(np.array(rows), labels, network.fingerprint, network.head())


def audit(data: str | Path, cache: str | Path | None = None, **settings: Any) -> list[Row]:
    """The rows of `mood audit`'s table, for a folder or a file. `settings` are its flags."""
    chosen = AuditSettings.of(**settings)
    with tempfile.TemporaryDirectory() as scratch:
        store = str(Path(cache or scratch).expanduser().absolute())
        here = Environment(Hardware.here(chosen.device, chosen.precision), store)
        plan = plan_survey(replace(chosen, out=""), Source.at(str(data)), here)
        sets = FeatureSets.of(plan.images, (plan.network,), here.hardware.runtime, [])
        extract([ImageSet.load(plan.images.train)], plan.network, here.hardware.runtime, store)
        found = sets.train.load()
        _warn(plan.notes + unreadable_note(found.unreadable))
        return findings(found, plan.splits_of(found))[1]


def _as_set(
    images: Images, split: tuple[str, ...], store: str, keep_anomalous: bool = False
) -> ImageSet:
    """One path is opened as `mood fit` opens it, so that class folders give labels."""
    if isinstance(images, str | PathLike):
        return open_path(str(images), split, keep_anomalous)
    return image_set(images, store)
