"""The one-class support vector machine."""

from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.features.embeddings import Features, squared_lengths
from ood_models.settings.recipes import check_range


@dataclass
class OneClassSVM(Detector):
    """How far a feature lies outside a one-class SVM's boundary.

    ρ − Σ_i α_i·exp(−γ·‖u − u_i‖²) with Σ α = 1 (Schölkopf et al. 2001), where u = tanh(h), an
    autoencoder's code, or h itself with `tanh=false`. Golan and El-Yaniv (2018) choose ν and γ by
    test AUROC. Our ν is the middle of their range, and γ is one over the training total variance.
    """

    trims = False

    nu: float = 0.5
    gamma: float | None = None
    tanh: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "nu", most=0.99, zero=False)
        if self.gamma is not None:
            check_range(self, "gamma", zero=False)

    def _codes(self, features: Features) -> np.ndarray:
        rows = features.embeddings.astype(float)
        return np.tanh(rows) if self.tanh else rows

    def _fit(self, features: Features) -> State:
        from sklearn import svm  # Slow, and scoring never needs it.

        rows = self._codes(features)
        gamma = self.gamma or 1 / max(rows.var(axis=0).sum(), 1e-6)
        fitted = svm.OneClassSVM(gamma=gamma, nu=self.nu).fit(rows)
        total = fitted.dual_coef_.sum()
        return {
            "vectors": fitted.support_vectors_,
            "weights": fitted.dual_coef_[0] / total,
            "offset": fitted.offset_ / total,
            "gamma": np.array([gamma]),
        }

    def _score(self, features: Features) -> np.ndarray:
        rows, vectors = self._codes(features), self.state["vectors"]
        distances = squared_lengths(rows)[:, None] - 2 * rows @ vectors.T + squared_lengths(vectors)
        kernel = np.exp(-self.state["gamma"] * distances)
        return self.state["offset"] - kernel @ self.state["weights"]
