"""Score images with a calibrated detector, and measure the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from ood_models.evaluation import metrics
from ood_models.evaluation.calibration import Calibration
from ood_models.features.cache import Extracted

METRICS = ("auroc", "aupr_in", "aupr_out", "fpr95", "fpr95_ood", "tpr", "ood_rejected")


def score_table(
    scores: np.ndarray, calibration: Calibration, tpr: float, extracted: Extracted
) -> pa.Table:
    """A row for each readable image: id, label, score, p_value, is_ood."""
    images = extracted.images
    return pa.table(
        {
            "id": pa.array(images.ids, pa.string()),
            "label": pa.array(images.classes, pa.string()).take(images.labels),
            **calibration.decide(scores, extracted.features, tpr),
        }
    )


@dataclass(frozen=True)
class Measurement:
    """METRICS, the AUROC against each OOD group, and bootstrap replicates of their mean."""

    values: dict[str, float]
    against: dict[str, float]
    replicates: list[float]
    weights: dict[str, float]  # for each group, the share of that mean which one image decides

    @classmethod
    def of(
        cls, groups: Mapping[str, np.ndarray], normal: str, flagged: Mapping[str, np.ndarray]
    ) -> Self:
        """Measure from each group's (N,) scores and OOD decisions. `normal` names the ID group.

        AUROC weighs the OOD groups equally, as the paper does; the rest pool their images.
        """
        others = {name: scores for name, scores in groups.items() if name != normal}
        against = {name: metrics.auroc(groups[normal], scores) for name, scores in others.items()}
        ood = np.concatenate(list(others.values()))
        values = {
            "auroc": float(np.mean(list(against.values()))),
            **metrics.aupr_and_fpr95(groups[normal], ood),
            "tpr": float(np.mean(~flagged[normal])),
            "ood_rejected": float(np.concatenate([flagged[name] for name in others]).mean()),
        }
        weights = {name: 1 / (len(others) * len(scores)) for name, scores in others.items()}
        weights[normal] = 1 / len(groups[normal])
        return cls(values, against, metrics.bootstrap_auroc(groups, normal).tolist(), weights)

    @classmethod
    def mean(cls, parts: Sequence["Measurement"]) -> Self:
        """Average over classes, OOD sets or seeds. Replicates are paired, so they average too."""
        names = dict.fromkeys(name for part in parts for name in part.against)
        groups = {name for part in parts for name in part.weights}
        return cls(
            {key: float(np.mean([part.values[key] for part in parts])) for key in METRICS},
            {n: float(np.mean([p.against[n] for p in parts if n in p.against])) for n in names},
            np.mean([part.replicates for part in parts], axis=0).tolist(),
            {n: sum(part.weights.get(n, 0) for part in parts) / len(parts) for n in groups},
        )

    def figures(self) -> dict[str, float]:
        """The metrics, with the AUROC's 95% interval as `auroc_low` and `auroc_high`."""
        auroc, weight = self.values["auroc"], max(self.weights.values())
        low, high = metrics.interval(
            auroc, np.array(self.replicates), weight * auroc, weight * (1 - auroc)
        )
        return {"auroc": auroc, "auroc_low": max(low, 0), "auroc_high": min(high, 1)} | self.values


def mean_over_seeds(runs: Sequence[Measurement]) -> dict[str, float]:
    """The mean figures and, given several seeds, each metric's sample deviation as `<name>_sd`."""
    figures = Measurement.mean(runs).figures()
    if len(runs) > 1:
        for key in METRICS:
            figures[f"{key}_sd"] = float(np.std([run.values[key] for run in runs], ddof=1))
    return figures
