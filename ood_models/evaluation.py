"""Calibrate a detector, score images with it, and measure the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from ood_models import metrics
from ood_models.calibration import Calibration
from ood_models.data.split import Split
from ood_models.detectors import Detector
from ood_models.features import Extracted, Features, required

METRICS = ("auroc", "aupr_in", "aupr_out", "fpr95", "fpr95_ood", "tpr", "ood_rejected")


def fit_rows(features: Features, split: Split | None) -> Features:
    return features if split is None else features.take(split.fit)


def calibrate(fitted: Detector, features: Features, split: Split | None) -> Calibration:
    """Score each held-out image, the split's or else `features.held_out`, as one never seen."""
    if split is None:
        return Calibration(fitted.score(required(features.held_out, "held-out images")))
    scores = []
    for fit, held_out in split.folds:
        detector = replace(fitted).fit(features.take(fit)) if split.cross_fitted else fitted
        scores.append(detector.score(features.take(held_out)))
    return Calibration(np.concatenate(scores))


def score_table(
    detector: Detector, calibration: Calibration, tpr: float, extracted: Extracted
) -> pa.Table:
    """A row for each readable image: id, label, score, p_value, is_ood."""
    scores, images = detector.score(extracted.features), extracted.images
    return pa.table(
        {
            "id": pa.array(images.ids, pa.string()),
            "label": pa.array(images.classes, pa.string()).take(images.labels),
            "score": scores,
            "p_value": calibration.p_values(scores),
            "is_ood": scores > calibration.threshold(tpr),
        }
    )


@dataclass(frozen=True)
class Measured:
    """METRICS, the AUROC against each OOD group, and bootstrap replicates of their mean."""

    values: dict[str, float]
    against: dict[str, float]
    replicates: list[float]

    @classmethod
    def of(cls, groups: Mapping[str, np.ndarray], normal: str, threshold: float) -> Self:
        """AUROC weighs the OOD groups equally, as the paper does; the rest pool their images."""
        others = {name: scores for name, scores in groups.items() if name != normal}
        against = {name: metrics.auroc(groups[normal], scores) for name, scores in others.items()}
        ood = np.concatenate(list(others.values()))
        values = {
            "auroc": float(np.mean(list(against.values()))),
            **metrics.separation(groups[normal], ood),
            "tpr": float(np.mean(groups[normal] <= threshold)),
            "ood_rejected": float(np.mean(ood > threshold)),
        }
        return cls(values, against, metrics.bootstrap_auroc(groups, normal).tolist())

    @classmethod
    def mean(cls, parts: Sequence["Measured"]) -> Self:
        """Over classes, OOD sets or seeds. Replicates are paired, so they average too."""
        names = dict.fromkeys(name for part in parts for name in part.against)
        return cls(
            {key: float(np.mean([part.values[key] for part in parts])) for key in METRICS},
            {n: float(np.mean([p.against[n] for p in parts if n in p.against])) for n in names},
            np.mean([part.replicates for part in parts], axis=0).tolist(),
        )

    def figures(self) -> dict[str, float]:
        return (
            {"auroc": self.values["auroc"]}
            | metrics.interval(np.array(self.replicates))
            | self.values
        )


def over_seeds(runs: Sequence[Measured]) -> dict[str, float]:
    """The mean figures and, given several seeds, each metric's sample deviation as `<name>_sd`."""
    figures = Measured.mean(runs).figures()
    if len(runs) > 1:
        for key in METRICS:
            figures[f"{key}_sd"] = float(np.std([run.values[key] for run in runs], ddof=1))
    return figures
