"""Local Mahalanobis: a Gaussian for each image, fitted to the training images nearest to it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ood_models.batching import batched_indices, evenly_spaced
from ood_models.detectors.base import State
from ood_models.detectors.gaussian import Gaussians
from ood_models.detectors.knn import MAX_BANK_ROWS, largest_products
from ood_models.detectors.mahalanobis import Mahalanobis
from ood_models.features.embeddings import Features, squared_lengths

LOCAL_K = 50  # the neighbours to which each Gaussian is fitted
SHRINKAGE_PER_VARIANCE = 1.3


def local_distance(
    queries: np.ndarray,
    bank: np.ndarray,
    near: np.ndarray,
    ridge_for: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """(N,) errors of reconstructing each (N, d) query h from its neighbours n_i, with a ridge.

    min ‖h − Σ w_i·n_i‖² + λ·‖w‖² over weights that sum to 1, where the (N, k) `near` indexes the
    neighbours in `bank` and λ is `ridge_for` their total variance. But for a constant and a factor,
    this is the Mahalanobis distance under their covariance with λ/k added to its diagonal.
    """
    found, k = [], near.shape[1]
    for rows in batched_indices(len(queries), 32):
        neighbours = bank[np.sort(near[rows])]
        mean = neighbours.mean(axis=1)
        neighbours -= mean[:, None]
        gram, offset = (neighbours @ neighbours.mT).astype(float), queries[rows] - mean
        ridge = ridge_for(np.linalg.trace(gram) / k) + 1e-6
        gram += ridge[:, None, None] * np.eye(k)
        along = neighbours @ offset[..., None]
        explained = (along * np.linalg.solve(gram, along)).sum(axis=(1, 2))
        found.append(squared_lengths(offset) - explained + ridge / k)
    return np.concatenate(found)


@dataclass
class LocalMahalanobis(Mahalanobis):
    """Distance from a Gaussian of the fifty nearest images, so a class may have many modes.

    min ‖h − Σ w_i·n_i‖² + λ·‖w‖² over weights that sum to 1, where λ is a quarter of the total
    variance of the neighbours n_i. It is a local form of MOOD's detector (Li et al. 2023).

    Features are first whitened as `mahalanobis` whitens them, but by default with a shrinkage of
    1.3 times their total variance, which is from 0 to 1 on the unit sphere. A tight class is told
    apart by its small variances, and keeps them. A diffuse one is left almost as it is.
    """

    def _shrinkage(self, fitted: Gaussians) -> float | None:
        if self.shrinkage is not None or not self.normalise:
            return self.shrinkage
        shrink = SHRINKAGE_PER_VARIANCE * np.trace(fitted.covariance)
        return float(np.clip(shrink, max(fitted.ledoit_wolf(), 1e-6), 1))

    def _whitened(self, features: Features) -> np.ndarray:
        """(N, d) whitened features, computed in float64 so that they round alike in any batch."""
        centred = self._vectors(features) - self.state["mean"]
        return (centred @ self.state["whitening"]).astype(np.float32)

    def _fit(self, features: Features) -> State:
        self.state = super()._fit(features)
        banked = features.take(evenly_spaced(len(features), MAX_BANK_ROWS))
        bank = np.vstack([self._whitened(chunk) for chunk in banked.chunks()])
        return self.state | {"bank": bank, "halves": squared_lengths(bank) / 2}

    def _score(self, features: Features) -> np.ndarray:
        queries, bank = self._whitened(features), self.state["bank"]
        near = largest_products(queries, bank, min(LOCAL_K, len(bank)), self.state["halves"])[1]
        return local_distance(queries, bank, near, lambda variance: variance / 4)
