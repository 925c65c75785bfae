"""Nearest neighbours, which assume no shape for the normal data."""

from dataclasses import dataclass

import numpy as np

from ood_models.batching import batched_indices
from ood_models.detectors.base import Detector, State
from ood_models.errors import UserError
from ood_models.features.embeddings import Features, l2_normalise

QUERIES_AT_ONCE, BANK_CHUNK, GROUP = 1024, 8192, 8
MAX_BANK_ROWS = 100_000  # for the detectors that are defaults


def unit_rows(features: Features) -> np.ndarray:
    """(N, d) L2-normalised features in float32."""
    bank = np.empty(features.embeddings.shape, np.float32)
    for rows in batched_indices(len(features), 256):  # Few enough to stay in the processor's cache.
        bank[rows] = l2_normalise(features.embeddings[rows])
    return bank


def _top_k(values: np.ndarray, k: int) -> np.ndarray:
    """(N, k) column indices of each row's k largest values, in any order."""
    count, width = values.shape
    if width < 4 * GROUP * k:
        return np.argpartition(values, -min(k, width), axis=1)[:, -k:]
    # They are all in the k groups with the largest maxima, or among the columns left over.
    groups = width // GROUP
    best = _top_k(values[:, : GROUP * groups].reshape(count, GROUP, groups).max(axis=1), k)
    columns = np.hstack(
        [best + member * groups for member in range(GROUP)]
        + [np.tile(np.arange(GROUP * groups, width), (count, 1))]
    )
    return np.take_along_axis(columns, _top_k(np.take_along_axis(values, columns, 1), k), 1)


def largest_products(
    queries: np.ndarray, bank: np.ndarray, k: int, less: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's k largest dot products with the bank's rows, descending, and their indices.

    `queries` is (N, d), `bank` (M, d), and both results (N, k). The (M,) `less` is subtracted from
    the products: with half of each row's squared length, this finds the Euclidean nearest rows.
    """
    products, indices = [], []
    for part in batched_indices(len(queries), QUERIES_AT_ONCE):
        values, rows = [], []
        for start in range(0, len(bank), BANK_CHUNK):
            similar = queries[part] @ bank[start : start + BANK_CHUNK].T
            if less is not None:
                similar -= less[start : start + BANK_CHUNK]
            top = _top_k(similar, k)
            values.append(np.take_along_axis(similar, top, 1))
            rows.append(top + start)
        best = np.argsort(-np.hstack(values), axis=1)[:, :k]
        products.append(np.take_along_axis(np.hstack(values), best, 1))
        indices.append(np.take_along_axis(np.hstack(rows), best, 1))
    return np.vstack(products), np.vstack(indices)


def nearest(queries: np.ndarray, bank: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """(N, k) cosine distances to the nearest rows of a unit-length bank, ascending, and indices."""
    cosines, indices = largest_products(l2_normalise(queries).astype(np.float32), bank, k)
    return 1 - cosines, indices


@dataclass
class KNN(Detector):
    """Cosine distance to the k-th nearest training image.

    1 − cos(h, n_k) for the k-th nearest training feature n_k. This ranks images as the Euclidean
    distance between L2-normalised features does (Sun et al. 2022).
    """

    k: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k < 1:
            raise UserError(f"k must be at least 1, not {self.k}.")

    @property
    def fewest_images(self) -> int:
        return self.k

    @property
    def cross_fits(self) -> bool:
        return True

    def _fit(self, features: Features) -> State:
        return {"bank": unit_rows(features)}

    def _score(self, features: Features) -> np.ndarray:
        return nearest(features.embeddings, self.state["bank"], self.k)[0][:, -1]
