"""A Gaussian for each image, of the training images nearest to it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ood_models.batching import batched_indices, evenly_spaced
from ood_models.detectors.base import State
from ood_models.detectors.gaussian import Gaussians
from ood_models.detectors.knn import LARGEST_BANK, largest_products
from ood_models.detectors.mahalanobis import Mahalanobis
from ood_models.features.embeddings import Features, squared_lengths

BLENDED = 50
SHRINKAGE_FOR_SPREAD = 1.3


def from_blend(
    queries: np.ndarray,
    bank: np.ndarray,
    near: np.ndarray,
    ridge_for: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """min ‖h − Σ w_i·n_i‖² + λ·‖w‖² over weights that sum to 1, for the bank's rows `near` each h.

    λ is `ridge_for` those k neighbours' total variance. But for a constant and a factor, this is
    the Mahalanobis distance under their covariance with λ/k added to its diagonal.
    """
    found, k = [], near.shape[1]
    for rows in batched_indices(len(queries), 32):
        around = bank[np.sort(near[rows])]
        mean = around.mean(axis=1)
        around -= mean[:, None]
        gram, offset = (around @ around.mT).astype(float), queries[rows] - mean
        ridge = ridge_for(np.linalg.trace(gram) / k) + 1e-6
        gram += ridge[:, None, None] * np.eye(k)
        along = around @ offset[..., None]
        explained = (along * np.linalg.solve(gram, along)).sum(axis=(1, 2))
        found.append(squared_lengths(offset) - explained + ridge / k)
    return np.concatenate(found)


@dataclass
class LocalMahalanobis(Mahalanobis):
    """Distance from a Gaussian of the fifty nearest images, so a class may have many modes.

    Features are first whitened as `mahalanobis` whitens them, but by default with a shrinkage of
    1.3 times their total variance, which is from 0 to 1 on the unit sphere. A tight class is told
    apart by its small variances, and keeps them. A diffuse one is left almost as it is.
    """

    def _shrinkage(self, fitted: Gaussians) -> float | None:
        if self.shrinkage is not None or not self.normalise:
            return self.shrinkage
        spread = SHRINKAGE_FOR_SPREAD * np.trace(fitted.covariance)
        return float(np.clip(spread, max(fitted.ledoit_wolf(), 1e-6), 1))

    def _whitened(self, features: Features) -> np.ndarray:
        """In float64, so that a row's rounding does not depend on its place among the others."""
        centred = self._rows(features) - self.state["mean"]
        return (centred @ self.state["whitening"]).astype(np.float32)

    def _fit(self, features: Features) -> State:
        self.state = super()._fit(features)
        banked = features.take(evenly_spaced(len(features), LARGEST_BANK))
        bank = np.vstack([self._whitened(chunk) for chunk in banked.chunks()])
        return self.state | {"bank": bank, "halves": squared_lengths(bank) / 2}

    def _score(self, features: Features) -> np.ndarray:
        queries, bank = self._whitened(features), self.state["bank"]
        near = largest_products(queries, bank, min(BLENDED, len(bank)), self.state["halves"])[1]
        return from_blend(queries, bank, near, lambda variance: variance / 4)
