"""MOOD's detector, the distance from one Gaussian, and its two forms for several classes."""

from dataclasses import dataclass, replace

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.detectors.gaussian import Gaussians
from ood_models.errors import UserError
from ood_models.features.embeddings import Features, l2_normalise, squared_lengths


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

    @property
    def cross_fits(self) -> bool:
        return self.shrinkage != 0

    def _vectors(self, features: Features) -> np.ndarray:
        """(N, d) float64 features, L2-normalised if `normalise` is set."""
        return (
            l2_normalise(features.embeddings)
            if self.normalise
            else features.embeddings.astype(float)
        )

    def _fit(self, features: Features) -> State:
        one = Gaussians.of(replace(features, labels=np.zeros(len(features), int)), self._vectors)
        return {"mean": one.means[0], "whitening": one.whitening(self._shrinkage(one))}

    def _shrinkage(self, fitted: Gaussians) -> float | None:
        """The shrinkage with which to whiten `fitted`; None for Ledoit and Wolf's."""
        return self.shrinkage

    def _whitened(self, features: Features) -> np.ndarray:
        """The features centred and whitened, so that a row's squared length is its distance."""
        centred = self._vectors(features) - self.state["mean"]
        return centred.astype(np.float32) @ self.state["whitening"]

    def _score(self, features: Features) -> np.ndarray:
        return squared_lengths(self._whitened(features))


@dataclass
class ClassMahalanobis(Mahalanobis):
    """Distance from the nearest class mean, under a covariance that the classes share.

    min_k (h − μ_k)·Σ⁻¹·(h − μ_k)ᵀ (Lee et al. 2018), without their input perturbation.
    """

    def _fit(self, features: Features) -> State:
        classes = Gaussians.of(features, self._vectors)
        whitening, mean = classes.whitening(self.shrinkage), _class_shares(features) @ classes.means
        centres = (classes.means - mean) @ whitening
        return {"mean": mean, "whitening": whitening, "centres": centres, "labels": classes.labels}

    def _whitened(self, features: Features) -> np.ndarray:
        """The whitened features as float64.

        Far-apart classes make the distances small differences of large terms.
        """
        return super()._whitened(features).astype(float)

    def _to_centres(self, whitened: np.ndarray) -> np.ndarray:
        """(N, K) of ‖x − c‖² − ‖x‖² for each class centre c, made without an N × K × d array."""
        centres = self.state["centres"]
        distances = whitened @ centres.T
        distances *= -2
        distances += squared_lengths(centres)
        return distances

    def _score(self, features: Features) -> np.ndarray:
        whitened = self._whitened(features)
        return self._to_centres(whitened).min(axis=1) + squared_lengths(whitened)

    def nearest_class(self, features: Features) -> np.ndarray:
        """(N,) label of the class whose mean is nearest to each feature."""
        nearest = [self._to_centres(self._whitened(c)).argmin(axis=1) for c in features.chunks()]
        return self.state["labels"][np.concatenate(nearest)]


@dataclass
class RelativeMahalanobis(ClassMahalanobis):
    """The distance from the nearest class, less the distance from one Gaussian over them all.

    min_k (h − μ_k)·Σ⁻¹·(h − μ_k)ᵀ − (h − μ₀)·Σ₀⁻¹·(h − μ₀)ᵀ (Ren et al. 2021). Σ₀ is the shrunk Σ
    plus the class means' own covariance, so directions that do not tell the classes apart cancel
    exactly. Shrinking the two separately leaves a difference that swamps the score.
    """

    def _fit(self, features: Features) -> State:
        if len(shares := _class_shares(features)) < 2:
            raise UserError("A relative distance needs two classes or more. Use mahalanobis.")
        state = super()._fit(features)
        # Once whitened, its covariance is I + V·s²·Vᵀ, whose inverse is I − V·s²/(1 + s²)·Vᵀ.
        weighted = np.sqrt(shares)[:, None] * state["centres"]
        _, singular, directions = np.linalg.svd(weighted, full_matrices=False)
        return state | {"between": directions.T * singular / np.hypot(1, singular)}

    def _score(self, features: Features) -> np.ndarray:
        whitened = self._whitened(features)
        return self._to_centres(whitened).min(axis=1) + squared_lengths(
            whitened @ self.state["between"]
        )


def _class_shares(features: Features) -> np.ndarray:
    """(K,) fraction of the images in each class, in label order."""
    return np.unique(features.labels, return_counts=True)[1] / len(features)
