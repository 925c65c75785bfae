"""Scores read from a classifier's logits z. Each is the negative of its paper's confidence."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ood_models.detectors.base import Detector
from ood_models.errors import UserError
from ood_models.features.embeddings import Features, l2_normalise, required
from ood_models.storage.artifact import Artifact


def log_sum_exp(logits: np.ndarray) -> np.ndarray:
    """(N, K) to (N,), without overflow."""
    top = logits.max(axis=1)
    return top + np.log(np.exp(logits - top[:, None]).sum(axis=1))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - log_sum_exp(logits)[:, None])


@dataclass
class LogitDetector(Detector):
    """A score of the logits. With `raw`, a cosine head's are ‖h‖·cos(h, w_k), not its outputs."""

    needs = ("head",)

    raw: bool = field(default=True, kw_only=True)

    def _logits(self, features: Features) -> np.ndarray:
        """(N, K), in float64."""
        head = required(features.head, "a classifier's head")
        if self.raw and head.kind == "cosine":
            return features.embeddings @ l2_normalise(head.weight).T
        return features.logits

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        detector = super().load(artifact)
        # One that was stored without the option was calibrated on the head's outputs.
        detector.raw = artifact.read_json("detector.json")["options"].get("raw", False)
        return detector


@dataclass
class MaxLogit(LogitDetector):
    """The largest logit.

    −max_k z_k (Hendrycks et al. 2022). Here and wherever `raw` is true, a cosine head's z_k is
    ‖h‖·cos(h, w_k), as in the DML supplement's Table 6.
    """

    def _score(self, features: Features) -> np.ndarray:
        return -self._logits(features).max(axis=1)


@dataclass
class MaxAvgLogit(Detector):
    """The largest of two networks' averaged logits.

    The DML paper's control for what ensembling alone gives (section E).
    """

    needs = ("head", "second")

    def _score(self, features: Features) -> np.ndarray:
        other = required(features.second, "a second network")
        return -(features.logits + other.logits).max(axis=1) / 2


@dataclass
class _Tempered(LogitDetector):
    """A score of the logits divided by a temperature T."""

    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.temperature > 0:
            raise UserError(f"temperature must be above 0, not {self.temperature}.")


@dataclass
class MSP(_Tempered):
    """The largest softmax probability.

    −max_k softmax(z / T)_k (Hendrycks and Gimpel 2017), in float64, where fewer confident
    images tie at 1.
    """

    def _score(self, features: Features) -> np.ndarray:
        return -softmax(self._logits(features) / self.temperature).max(axis=1)


@dataclass
class ODIN(MSP):
    """MSP at a high temperature, after a small step on the image that raises it.

    Liang et al. 2018. `epsilon` is the step for pixels from 0 to 1. It takes an extraction of
    its own, about three times as long for each image.
    """

    temperature: float = 1000.0
    epsilon: float = 0.0014
    raw: bool = field(default=False, kw_only=True)  # The step raises the head's own output.

    @property
    def readout(self) -> str:
        return f"perturbed:epsilon={self.epsilon},temperature={self.temperature}"


@dataclass
class Energy(_Tempered):
    """The free energy of the logits.

    −T·log Σ_k exp(z_k / T) (Liu et al. 2020).
    """

    def _score(self, features: Features) -> np.ndarray:
        return -self.temperature * log_sum_exp(self._logits(features) / self.temperature)


@dataclass
class GradNorm(_Tempered):
    """The size of the gradient that pulls the softmax towards uniform.

    For a linear head's weights its L1 norm is ‖h‖₁·‖softmax(z / T) − 1/K‖₁ / T (Huang et al.
    2021), so no backward pass is needed. The bias is left out, as in that paper, and a cosine
    head gets the same formula.
    """

    def _score(self, features: Features) -> np.ndarray:
        shares = softmax(self._logits(features) / self.temperature)
        from_uniform = np.abs(shares - 1 / shares.shape[1]).sum(axis=1)
        return -np.abs(features.embeddings).sum(axis=1) * from_uniform / self.temperature
