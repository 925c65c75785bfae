"""MOOD's detector: the distance from one Gaussian."""

from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import Detector, State, unit
from ood_models.detectors.gaussian import whitening
from ood_models.errors import UserError
from ood_models.features import Features


@dataclass
class Mahalanobis(Detector):
    """Squared Mahalanobis distance from one Gaussian.

    (h − μ)·Σ⁻¹·(h − μ)ᵀ on L2-normalised features h (Li et al. 2023, Algorithm 1). The paper
    takes the pseudo-inverse, `shrinkage=0`, which ignores every direction that the training
    images do not span. By default Σ is shrunk as Ledoit and Wolf choose.
    """

    shrinkage: float | None = None
    normalise: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shrinkage is not None and not 0 <= self.shrinkage <= 1:
            raise UserError(f"shrinkage must be from 0 to 1, not {self.shrinkage}.")

    def _rows(self, features: Features) -> np.ndarray:
        return unit(features.embeddings) if self.normalise else features.embeddings.astype(float)

    def _fit(self, features: Features) -> State:
        rows = self._rows(features)
        mean = rows.mean(axis=0)
        return {"mean": mean, "whitening": whitening(rows - mean, self.shrinkage)}

    def _score(self, features: Features) -> np.ndarray:
        whitened = (self._rows(features) - self.state["mean"]) @ self.state["whitening"]
        return np.square(whitened).sum(axis=1)
