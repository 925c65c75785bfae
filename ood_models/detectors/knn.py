"""Nearest neighbours, which assume no shape for the normal data."""

from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.errors import UserError
from ood_models.features import Features, unit

BANK_CHUNK = 8192


@dataclass
class KNN(Detector):
    """Cosine distance to the k-th nearest training image.

    This ranks images as the Euclidean distance between L2-normalised features does (Sun et al.
    2022).
    """

    k: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k < 1:
            raise UserError(f"k must be at least 1, not {self.k}.")

    @property
    def fewest_images(self) -> int:
        return self.k

    def _fit(self, features: Features) -> State:
        return {
            "bank": np.vstack([unit(c.embeddings).astype(np.float32) for c in features.chunks()])
        }

    def _score(self, features: Features) -> np.ndarray:
        queries, bank = unit(features.embeddings).astype(np.float32), self.state["bank"]
        nearest = np.full((len(queries), self.k), -np.inf, np.float32)
        for start in range(0, len(bank), BANK_CHUNK):
            similar = np.hstack([nearest, queries @ bank[start : start + BANK_CHUNK].T])
            similar.partition(-self.k, axis=1)
            nearest = similar[:, -self.k :]
        return 1 - nearest.min(axis=1)
