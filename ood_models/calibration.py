"""From held-out in-distribution scores to a threshold and p-values (split conformal)."""

import math
from fractions import Fraction
from typing import Self

import numpy as np
from safetensors.numpy import load, save

from ood_models.errors import UserError
from ood_models.settings import check_tpr
from ood_models.store import Artifact


def _exact(rate: float) -> Fraction:
    # In floating point 0.95 * 20 may land just above 19, and ceil would then ask for a 20th score.
    return Fraction(str(rate))


def images_needed(tpr: float) -> int:
    """The fewest calibration images that can support `tpr`: 19 for 0.95."""
    return math.ceil(_exact(tpr) / (1 - _exact(tpr)))


class Calibration:
    """The scores of n in-distribution images, each from a detector that was not fitted on it."""

    def __init__(self, scores: np.ndarray) -> None:
        self.scores = np.sort(scores)

    def threshold(self, tpr: float) -> float:
        """The ⌈(n + 1)·tpr⌉-th smallest score. An image is OOD if it scores above this.

        A fresh in-distribution image is then kept with probability at least `tpr`. The paper's
        plain percentile keeps fewer than that when n is small.
        """
        check_tpr(tpr)
        rank = math.ceil((len(self.scores) + 1) * _exact(tpr))
        if rank > len(self.scores):
            raise UserError(
                f"Keeping {tpr:g} of normal images takes {images_needed(tpr)} calibration images, "
                f"and there are {len(self.scores)}. Add images or lower --tpr."
            )
        return float(self.scores[rank - 1])

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """(1 + the number of calibration scores at least as high) / (n + 1)."""
        n = len(self.scores)
        return (1 + n - np.searchsorted(self.scores, scores, side="left")) / (n + 1)

    def save(self, artifact: Artifact) -> None:
        artifact.write({"scores.safetensors": save({"scores": self.scores})})

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        return cls(load(artifact.read("scores.safetensors"))["scores"])
