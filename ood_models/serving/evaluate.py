"""Measuring saved detectors on the user's labelled images."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.data.packs import concatenate
from ood_models.data.sources.verdicts import has_verdicts, is_good
from ood_models.errors import UserError, list_names, list_with_reasons, unreadable_note
from ood_models.evaluation.calibration import images_needed
from ood_models.evaluation.defects import Judged, by_kind, by_pixel
from ood_models.evaluation.measured import Measurement
from ood_models.evaluation.metrics import interval, proportion_interval
from ood_models.progress import Progress, silent
from ood_models.serving.saved_detector import Result, SavedDetector

TPRS = (0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999)
NORMAL, OOD = "normal", "ood"


@dataclass(frozen=True, eq=False)
class Examples:
    """Normal and OOD images that none of the detectors is known to have been fitted on."""

    normal: ImageSet
    ood: ImageSet

    @classmethod
    def of(
        cls,
        detectors: Sequence[SavedDetector],
        normal: Sequence[ImageSet],
        ood: Sequence[ImageSet],
        labelled: Sequence[ImageSet] = (),
    ) -> Self:
        """Any set that has `good` beside other classes is divided by them, wherever it is given."""
        known = set(detectors[0].origin.get("classes", ()))
        parts = [(each, _good(each, has_verdicts(each), True)) for each in normal]
        parts += [(each, _good(each, has_verdicts(each), False)) for each in ood]
        parts += [(each, _by_label(each, known)) for each in labelled]
        if not parts:
            raise UserError("Name normal and OOD images.")
        images = concatenate([each for each, _ in parts])
        good = np.concatenate([each for _, each in parts])
        if both := set(images.digests[good]) & set(images.digests[~good]):
            named = images.ids[np.isin(images.digests, list(both))]
            raise UserError(f"These images are given as normal and as OOD: {list_names(named, 4)}.")
        # Paths may overlap, and a copy is no further evidence.
        first = np.sort(np.unique(images.digests, return_index=True)[1])
        images, good = images.take(first), good[first]
        fitted = [name for each in detectors for name in each.seen()]
        if (seen := np.isin(images.digests, fitted)).any():
            images = images.with_notes(f"{seen.sum():,} images were fitted on, and are left out.")
        for name, chosen in (NORMAL, good), ("OOD", ~good):
            if not (chosen & ~seen).any():
                raise UserError(f"It takes {name} images that the detector was not fitted on.")
        return cls(images.take(good & ~seen), images.take(~good & ~seen))


def _good(images: ImageSet, by_name: bool, otherwise: bool) -> np.ndarray:
    """(N,) true for the images that are normal."""
    return np.array([is_good(n) if by_name else otherwise for n in images.classes])[images.labels]


def _by_label(images: ImageSet, fitted_classes: set[str]) -> np.ndarray:
    """(N,) true where the label is `good` or the like, a class that was fitted, or 0 beside 1."""
    names = fitted_classes
    if set(images.classes) == {"0", "1"} and not names & {"0", "1"}:
        names = {"0"}
    good = np.array([is_good(n) or n in names for n in images.classes])[images.labels]
    if len(images.classes) > 1 and not good.any():
        raise UserError(
            f"None of the labels {list_names(images.classes)} says that an image is normal. Label "
            "those as good, or name them with --normal."
        )
    return good


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One detector's decisions on the examples, and its figures."""

    normal: Judged
    ood: Judged
    measured: Measurement
    figures: dict[str, Any]


def evaluate(
    detectors: Mapping[str, SavedDetector], examples: Examples, progress: Progress = silent
) -> tuple[dict[str, Any], list[Evaluation]]:
    """A summary with the first detector's figures at its top, and each one's evaluation."""
    images = concatenate([examples.normal, examples.ood])
    scored = []
    for name, detector in detectors.items():
        scored.append(results := list[Result]())
        with (
            progress(f"Scoring with {name}", len(images)) as advance,
            closing(detector.results(images.verified())) as found,
        ):
            for each in found:
                results.append(each)
                advance(1)
    errors = {
        at: r.row["error"] for each in scored for at, r in enumerate(each) if "error" in r.row
    }
    unreadable = {images.ids[at]: why for at, why in errors.items()}
    rows = np.setdiff1d(np.arange(len(images)), list(errors))
    good = rows < len(examples.normal)
    if good.all() or not good.any():
        raise UserError(f"Too few images are readable: {list_with_reasons(unreadable)}.")
    done = [
        _evaluation(detector, images.take(rows), [results[at] for at in rows], good)
        for detector, results in zip(detectors.values(), scored, strict=True)
    ]
    listed = [
        {"name": name} | each.figures | _difference(each.measured, done[0].measured)
        for name, each in zip(detectors, done, strict=True)
    ]
    first, counts = listed[0], (int(good.sum()), int((~good).sum()))
    caught, alarms = int(done[0].ood.flagged.sum()), int(done[0].normal.flagged.sum())
    return done[0].figures | {
        "headline": f"{first['name']} catches {caught:,} of {counts[1]:,} OOD images and flags "
        f"{alarms:,} of {counts[0]:,} normal ones. Its AUROC is {100 * first['auroc']:.2f}%.",
        "next_step": "Look at the mistakes. Add false alarms with mood update --add, teach it "
        "missed defects with mood fit --bad, or choose another threshold.",
        "normal_images": counts[0],
        "ood_images": counts[1],
        "detectors": listed,
        "unreadable": unreadable,
        "notes": [*images.notes, *unreadable_note(unreadable)],
    }, done


def _evaluation(
    detector: SavedDetector, images: ImageSet, results: list[Result], good: np.ndarray
) -> Evaluation:
    """From the results of readable images, of which the (N,) `good` are normal."""
    scores, flagged = (np.array([r.row[key] for r in results]) for key in ("score", "is_ood"))
    judged = Judged(images, scores, flagged, [r.heatmap for r in results if r.heatmap])
    normal, ood = judged.take(np.flatnonzero(good)), judged.take(np.flatnonzero(~good))
    groups = [{NORMAL: each[good], OOD: each[~good]} for each in (scores, flagged)]
    measured = Measurement.of(groups[0], NORMAL, groups[1])
    calibration, thresholds = detector.calibration, []
    features = detector.features([r.embedding for r in results if r.embedding is not None])
    for tpr in sorted({*TPRS, detector.tpr}):
        if images_needed(tpr) <= len(calibration.scores):
            decided = calibration.decide(scores, features, tpr)["is_ood"]
            at = {"tpr": tpr, "threshold": calibration.threshold(tpr)}
            thresholds.append(at | _rates(decided, good))
    kept = ("auroc", "auroc_low", "auroc_high", "aupr_in", "aupr_out", "fpr95", "fpr95_ood")
    figures = {key: measured.figures()[key] for key in kept} | _rates(flagged, good)
    more = {"tpr": detector.tpr, "kinds": by_kind(ood, normal.scores), "thresholds": thresholds}
    return Evaluation(normal, ood, measured, figures | more | by_pixel(ood, [normal]))


def _rates(flagged: np.ndarray, good: np.ndarray) -> dict[str, float]:
    """The shares of normal and of OOD images that are flagged, with their intervals."""
    found: dict[str, float] = {}
    for name, part in ("false_alarms", flagged[good]), ("caught", flagged[~good]):
        low, high = proportion_interval(int(part.sum()), len(part))
        found |= {name: float(part.mean()), f"{name}_low": low, f"{name}_high": high}
    return found


def _difference(own: Measurement, first: Measurement) -> dict[str, float]:
    """The AUROC less the first detector's, with a paired 95% interval."""
    difference = own.values["auroc"] - first.values["auroc"]
    weight = max(own.weights.values()) * (own is not first)
    low, high = interval(difference, np.subtract(own.replicates, first.replicates), weight, weight)
    return {"difference": difference, "difference_low": low, "difference_high": high}
