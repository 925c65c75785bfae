"""Which in-distribution images fit the detector, and which calibrate it."""

import math
from dataclasses import dataclass

import numpy as np

from ood_models.calibration import images_needed
from ood_models.errors import UserError
from ood_models.store import checksum

FOLDS = 10
SMALLEST_HOLDOUT = 100


@dataclass(frozen=True, eq=False)
class Split:
    """Row numbers. The final detector is fitted on `fit`.

    Each fold is (rows to fit on, rows to score for calibration). A plain hold-out has one fold,
    which fits on `fit`. Cross-fitting has several, and `fit` is then every row.
    """

    fit: np.ndarray
    folds: list[tuple[np.ndarray, np.ndarray]]

    @property
    def cross_fitted(self) -> bool:
        return len(self.folds) > 1


def fewest_images(tpr: float, to_fit: int = 2) -> int:
    """How many images it takes to calibrate at `tpr` while every fold has `to_fit` to fit on."""
    return max(images_needed(tpr), math.ceil(to_fit * FOLDS / (FOLDS - 1)))


def make_split(digests: np.ndarray, labels: np.ndarray, seed: int, tpr: float) -> Split:
    """Hold out a tenth of each class, or cross-fit where a tenth is too few to calibrate.

    Copies of one image stay on one side and count once for calibration. An image's side depends
    on its content and the seed, not on the order of the files.
    """
    distinct, first, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    needed = fewest_images(tpr)
    if len(distinct) < needed:
        raise UserError(
            f"{len(distinct)} distinct readable images cannot calibrate a threshold that keeps "
            f"{tpr:g} of them; it takes {needed}. Add images or lower --tpr."
        )
    shuffled = np.array([checksum(f"{seed}:{digest}".encode()) for digest in distinct])
    fold = np.empty(len(distinct), dtype=int)
    fold[np.lexsort((shuffled, labels[first]))] = np.arange(1, len(distinct) + 1) % FOLDS
    folds = [
        (np.flatnonzero(fold[copy_of] != k), np.sort(first[fold == k])) for k in np.unique(fold)
    ]
    if len(distinct) // FOLDS >= max(SMALLEST_HOLDOUT, needed):
        return Split(folds[0][0], folds[:1])
    return Split(np.arange(len(digests)), folds)
