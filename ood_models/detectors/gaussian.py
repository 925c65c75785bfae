"""Means and covariances, accumulated a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ood_models.features.embeddings import Features, squared_lengths

# Keeps a direction with no variance at all finite, and still far outside the normal range.
SMALLEST_VARIANCE = 1e-12


def class_means(
    features: Features, rows: Callable[[Features], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The (K,) labels that occur, and the (K, d) mean of each one's features.

    `rows` maps a chunk of features to the (n, d) vectors to average, for instance normalised ones.
    """
    labels, counts = np.unique(features.labels, return_counts=True)
    sums = np.zeros((len(labels), features.embeddings.shape[1]))
    for chunk in features.chunks():
        order = np.argsort(chunk.labels, kind="stable")
        present, starts = np.unique(chunk.labels[order], return_index=True)
        sums[np.searchsorted(labels, present)] += np.add.reduceat(rows(chunk)[order], starts)
    return labels, sums / counts[:, None]


@dataclass(frozen=True)
class Gaussians:
    """(K, d) class means, and the (d, d) covariance S = XᵀX / N of the class-centred rows X."""

    labels: np.ndarray
    means: np.ndarray
    covariance: np.ndarray
    squared_norms: np.ndarray  # of each centred row

    @classmethod
    def of(cls, features: Features, rows: Callable[[Features], np.ndarray]) -> Self:
        """Fit to labelled features. `rows` maps a chunk of them to (n, d) vectors."""
        labels, means = class_means(features, rows)
        scatter, norms = np.zeros((means.shape[1],) * 2), []
        for chunk in features.chunks():
            centred = rows(chunk) - means[np.searchsorted(labels, chunk.labels)]
            scatter += centred.T @ centred
            norms.append(squared_lengths(centred))
        return cls(labels, means, scatter / len(features), np.concatenate(norms))

    def ledoit_wolf(self) -> float:
        """The shrinkage intensity, from 0 to 1, that Ledoit and Wolf (2004) estimate to be best."""
        n, d = len(self.squared_norms), len(self.covariance)
        total = np.square(self.covariance).sum()
        sampling_error = (np.square(self.squared_norms).mean() - total) / n
        from_target = total - np.trace(self.covariance) ** 2 / d
        return float(np.clip(sampling_error / from_target, 0, 1)) if from_target > 0 else 1.0

    def whitening(self, shrinkage: float | None) -> np.ndarray:
        """W such that ‖x·W‖² = x·Σ⁻¹·xᵀ, for Σ = (1 − r)·S + r·tr(S)/d·I.

        `shrinkage` is r, or None for Ledoit and Wolf's. With 0, Σ⁻¹ is the pseudo-inverse.
        """
        variances, directions = np.linalg.eigh(self.covariance)
        if shrinkage == 0:
            # Features are float32, so what lies below its resolution is rounding, not variance.
            kept = variances > variances[-1] * np.finfo(np.float32).eps ** 2 * len(variances)
            return (directions[:, kept] / np.sqrt(variances[kept])).astype(np.float32)
        if shrinkage is None:
            shrinkage = self.ledoit_wolf()
        variances = (1 - shrinkage) * variances + shrinkage * variances.mean()
        return (directions / np.sqrt(np.maximum(variances, SMALLEST_VARIANCE))).astype(np.float32)
