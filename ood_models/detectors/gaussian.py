"""Covariance estimation for the Mahalanobis detectors."""

import numpy as np

# Keeps a direction with no variance at all finite, and still far outside the normal range.
SMALLEST_VARIANCE = 1e-12


def ledoit_wolf(covariance: np.ndarray, squared_norms: np.ndarray) -> float:
    """The shrinkage of Ledoit and Wolf (2004), from S and each centred row's squared length."""
    n, d = len(squared_norms), len(covariance)
    total = np.square(covariance).sum()
    sampling_error = (np.square(squared_norms).mean() - total) / n
    from_target = total - np.trace(covariance) ** 2 / d
    return float(np.clip(sampling_error / from_target, 0, 1)) if from_target > 0 else 1.0


def whitening(centred: np.ndarray, shrinkage: float | None) -> np.ndarray:
    """W such that ‖x·W‖² = x·Σ⁻¹·xᵀ, for Σ = (1 − r)·S + r·tr(S)/d·I and S = XᵀX / N.

    `shrinkage` is r, or None for Ledoit and Wolf's. With 0, Σ⁻¹ is the pseudo-inverse.
    """
    covariance = centred.T @ centred / len(centred)
    variances, directions = np.linalg.eigh(covariance)
    if shrinkage == 0:
        # Features are float32, so what lies below its resolution is rounding, not variance.
        kept = variances > variances[-1] * np.finfo(np.float32).eps ** 2 * len(covariance)
        return directions[:, kept] / np.sqrt(variances[kept])
    if shrinkage is None:
        shrinkage = ledoit_wolf(covariance, np.square(centred).sum(axis=1))
    variances = (1 - shrinkage) * variances + shrinkage * variances.mean()
    return directions / np.sqrt(np.maximum(variances, SMALLEST_VARIANCE))
