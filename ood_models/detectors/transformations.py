"""Scores from how well a network tells an image's geometric views apart."""

import math
from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.detectors.logits import log_sum_exp
from ood_models.features.embeddings import Features
from ood_models.features.views import TURNS

TOTALS = (1e-3, 1e7)  # between which the sum of a Dirichlet's α is sought
BISECTIONS, NEWTON_STEPS = 32, 4


def fit_dirichlets(mean_logs: np.ndarray) -> np.ndarray:
    """The most likely (V, K) α of V Dirichlet distributions, from each one's mean of log p.

    That is the fixed point α = ψ⁻¹(ψ(Σα) + mean log p) of Minka (2000). Iterating it can take
    thousands of steps, so Σα is found by bisection.
    """
    from scipy.special import digamma, polygamma  # Slow, and scoring never needs them.

    def alphas(total: np.ndarray) -> np.ndarray:
        wanted = digamma(total) + mean_logs
        small = -1 / (wanted.clip(max=-2) + np.euler_gamma)
        found = np.where(wanted < -2.22, small, np.exp(wanted) + 0.5)
        for _ in range(NEWTON_STEPS):
            found -= (digamma(found) - wanted) / polygamma(1, found)
        return found

    low, high = (np.full((len(mean_logs), 1), each) for each in TOTALS)
    for _ in range(BISECTIONS):
        middle = np.sqrt(low * high)
        grows = alphas(middle).sum(axis=1, keepdims=True) > middle
        low, high = np.where(grows, middle, low), np.where(grows, high, middle)
    return alphas(low)


@dataclass
class Geom(Detector):
    """How unlike the training images' softmaxes are an image's, in each of 72 views.

    −mean_t Σ_j (α_tj − 1)·log p_j(T_t x), where α_t is the Dirichlet distribution that is fitted to
    the training softmaxes in view t (Golan and El-Yaniv 2018).
    """

    recipe, trims = "geom", False

    @property
    def readout(self) -> str:
        return "view-softmaxes"

    def _fit(self, features: Features) -> State:
        means = features.embeddings.mean(axis=0, dtype=float)
        return {"alphas": fit_dirichlets(means.reshape(math.isqrt(len(means)), -1))}

    def _score(self, features: Features) -> np.ndarray:
        alphas = self.state["alphas"]
        return features.embeddings @ (1 - alphas.ravel()) / len(alphas)


@dataclass
class _TrueViews(Detector):
    """A score of the log-probabilities that its recipe's network gives to the true views."""

    @property
    def readout(self) -> str:
        return f"view-likelihoods:part={self.recipe}"


@dataclass
class Rot(_TrueViews):
    """How unsure a network is of an image's four turns.

    −Σ_t p(t | T_t x) (Hendrycks et al. 2019).
    """

    recipe = "rot"

    def _score(self, features: Features) -> np.ndarray:
        return -np.exp(features.embeddings.astype(float)).sum(axis=1)


@dataclass
class RotTrans(Rot):
    """How unsure a network is of an image's shifts and turn, in 36 views.

    −Σ_t [p(x shift of t) + p(y shift of t) + p(turn of t)], each given T_t x (Hendrycks et al.
    2019).
    """

    recipe = "rot-trans"


@dataclass
class GOAD(_TrueViews):
    """How far an image's 72 views lie from their own centres, against the other centres.

    −Σ_t log softmax_j(−‖h(T_t x) − c_j‖²)_t (Bergman and Hoshen 2020).
    """

    recipe = "goad"

    def _score(self, features: Features) -> np.ndarray:
        return -features.embeddings.sum(axis=1, dtype=float)


@dataclass
class RotLabelled(Detector):
    """A classifier's doubt of the class, plus its loss on the image's four turns.

    −KL(uniform ‖ softmax(z)) − mean_t log p(t | T_t x) (Hendrycks et al. 2019).
    """

    needs, recipe = ("head",), "rot-labelled"

    @property
    def readout(self) -> str:
        return "view-likelihoods:part=rot-labelled,pooled=true"

    def _score(self, features: Features) -> np.ndarray:
        logits = features.logits
        divergence = log_sum_exp(logits) - logits.mean(axis=1) - math.log(logits.shape[1])
        return -divergence - features.embeddings[:, -TURNS:].mean(axis=1)
