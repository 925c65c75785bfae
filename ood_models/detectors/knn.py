"""Nearest neighbours, which assume no shape for the normal data."""

from dataclasses import dataclass

import numpy as np
import torch

from ood_models.detectors.base import Detector, State
from ood_models.errors import UserError
from ood_models.features import Features, unit

QUERIES_AT_ONCE, BANK_CHUNK = 512, 8192


def bank_of(features: Features) -> np.ndarray:
    return np.vstack([unit(chunk.embeddings).astype(np.float32) for chunk in features.chunks()])


def nearest(queries: np.ndarray, bank: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """(N, k) cosine distances to the bank's nearest rows, nearest first, and their numbers."""
    distances, numbers = [], []
    for part in np.split(
        unit(queries).astype(np.float32), range(QUERIES_AT_ONCE, len(queries), QUERIES_AT_ONCE)
    ):
        values, rows = [], []
        for start in range(0, len(bank), BANK_CHUNK):
            similar = torch.from_numpy(part @ bank[start : start + BANK_CHUNK].T)
            top = similar.topk(min(k, similar.shape[1]), sorted=False)
            values.append(top.values)
            rows.append(top.indices + start)
        best = torch.cat(values, 1).topk(k)
        distances.append(1 - best.values.numpy())
        numbers.append(torch.cat(rows, 1).gather(1, best.indices).numpy())
    return np.vstack(distances), np.vstack(numbers)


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
        return {"bank": bank_of(features)}

    def _score(self, features: Features) -> np.ndarray:
        return nearest(features.embeddings, self.state["bank"], self.k)[0][:, -1]
