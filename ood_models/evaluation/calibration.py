"""From held-out in-distribution scores to a threshold and p-values (split conformal)."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Self

import numpy as np
from safetensors.numpy import load, save

from ood_models.errors import UserError
from ood_models.features.embeddings import Features
from ood_models.settings import check_tpr
from ood_models.storage.artifact import Artifact


def _as_fraction(rate: float) -> Fraction:
    """The rate as the exact fraction that its decimal digits spell."""
    # In floating point 0.95 * 20 may land just above 19, and ceil would then ask for a 20th score.
    return Fraction(str(rate))


def images_needed(tpr: float) -> int:
    """The fewest calibration images that can support `tpr`: 19 for 0.95."""
    return math.ceil(_as_fraction(tpr) / (1 - _as_fraction(tpr)))


def conformal_rank(count: int, tpr: float) -> int:
    """Which of `count` ascending scores, counted from 1, is the threshold: ⌈(count + 1)·tpr⌉."""
    return math.ceil((count + 1) * _as_fraction(tpr))


def is_rare(counts: np.ndarray) -> np.ndarray:
    """For each class's image count, whether it is under half of the largest."""
    return 2 * counts < counts.max()


def nearest_mean(features: Features, means: np.ndarray) -> np.ndarray:
    """(N,) index of the (K, d) unit-length `means` with the largest cosine to each feature."""
    nearest = ((chunk.embeddings @ means.T).argmax(axis=1) for chunk in features.chunks())
    return np.concatenate([np.empty(0, int), *nearest])


class Calibration:
    """Thresholds and p-values from the scores of n held-out in-distribution images.

    Each score is from a detector that was not fitted on that image. Classes that the shared
    threshold would flag too often also have scores of their own, in `by_class`. Its keys are rows
    of `means`, and an image belongs to the nearest of those.
    """

    def __init__(
        self,
        scores: np.ndarray,
        means: np.ndarray | None = None,
        by_class: Mapping[int, np.ndarray] | None = None,
    ) -> None:
        self.scores, self.means = np.sort(scores), means
        self.by_class = {label: Calibration(own) for label, own in (by_class or {}).items()}

    def threshold(self, tpr: float) -> float:
        """The ⌈(n + 1)·tpr⌉-th smallest score. An image is OOD if it scores above this.

        A fresh in-distribution image is then kept with probability at least `tpr`. The paper's
        plain percentile keeps fewer than that when n is small.
        """
        check_tpr(tpr)
        rank = conformal_rank(len(self.scores), tpr)
        if rank > len(self.scores):
            raise UserError(
                f"Keeping {tpr:g} of normal images takes {images_needed(tpr)} calibration images, "
                f"and there are {len(self.scores)}. Add images or lower --tpr."
            )
        return float(self.scores[rank - 1])

    def class_threshold(self, label: int, tpr: float) -> float:
        """The shared threshold, or the class's own if that is higher."""
        own = self.by_class.get(label, self).scores
        return max(self.threshold(tpr), float(own[: conformal_rank(len(own), tpr)][-1]))

    def allowances(self, features: Features, tpr: float) -> np.ndarray:
        """(N,) how far each image's threshold lies above the shared one."""
        if self.means is None:
            return np.zeros(len(features))
        own = np.array([self.class_threshold(label, tpr) for label in range(len(self.means))])
        return own[nearest_mean(features, self.means)] - self.threshold(tpr)

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """(N,) conformal p-values: (1 + calibration scores at least as high) / (n + 1)."""
        n = len(self.scores)
        return (1 + n - np.searchsorted(self.scores, scores, side="left")) / (n + 1)

    def decide(self, scores: np.ndarray, features: Features, tpr: float) -> dict[str, np.ndarray]:
        """The (N,) columns `score`, `p_value` and `is_ood` for the images with these features."""
        p_values, is_ood = self.p_values(scores), scores > self.threshold(tpr)
        if self.means is not None:
            nearest = nearest_mean(features, self.means)
            for label in self.by_class.keys() & set(nearest.tolist()):
                rows = nearest == label
                own = self.by_class[label].p_values(scores[rows])
                p_values[rows] = np.maximum(p_values[rows], own)
                is_ood[rows] = scores[rows] > self.class_threshold(label, tpr)
        return {"score": scores, "p_value": p_values, "is_ood": is_ood}

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that `save` stores: `scores`, and any `means` and each class's scores."""
        own = {str(label): each.scores for label, each in self.by_class.items()}
        return {"scores": self.scores} | ({} if self.means is None else {"means": self.means} | own)

    def save(self, artifact: Artifact) -> None:
        artifact.write({"scores.safetensors": save(self.arrays())})

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        arrays = load(artifact.read("scores.safetensors"))
        scores, means = arrays.pop("scores"), arrays.pop("means", None)
        return cls(scores, means, {int(label): own for label, own in arrays.items()})
