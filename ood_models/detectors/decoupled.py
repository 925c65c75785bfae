"""MaxLogit split into a cosine and a norm (Zhang and Xiang 2023), negated as all scores are."""

from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.evaluation.metrics import auroc
from ood_models.features.embeddings import Features, required

LAMBDAS = np.logspace(-2, 3, 21)  # in units of the mean ID norm


def max_cosine(features: Features) -> np.ndarray:
    """(N,) largest cosine between each feature and any class's weights."""
    head = required(features.head, "a classifier's head")
    return np.concatenate([head.cosines(c.embeddings).max(axis=1) for c in features.chunks()])


def max_norm(features: Features) -> np.ndarray:
    """(N,) L2 norm of each feature."""
    return np.concatenate(
        [np.linalg.norm(chunk.embeddings.astype(float), axis=1) for chunk in features.chunks()]
    )


@dataclass
class MaxCosine(Detector):
    """The largest cosine between the feature and a class's weights.

    −max_k cos(h, w_k) (Zhang and Xiang 2023).
    """

    needs = ("head",)

    def _score(self, features: Features) -> np.ndarray:
        return -max_cosine(features)


@dataclass
class MaxNorm(Detector):
    """The L2 norm of a classifier's raw feature.

    −‖h‖ (Zhang and Xiang 2023).
    """

    needs = ("head",)

    def _score(self, features: Features) -> np.ndarray:
        return -max_norm(features)


@dataclass
class DML(Detector):
    """Decoupled MaxLogit: λ·MaxCosine + MaxNorm, with λ tuned against Gaussian noise.

    −(λ·max_k cos(h, w_k) + ‖h‖) (Zhang and Xiang 2023), for the λ chosen by the AUROC of ID images
    against noise images. The paper gives no grid. Ours is logarithmic; of the values within one
    standard error of the best, we take the nearest to MaxLogit's own balance of the two terms.
    """

    needs = ("head", "noise")

    def _fit(self, features: Features) -> State:
        sets = features.unseen, required(features.noise, "features of noise images")
        parts = [(max_cosine(each), max_norm(each)) for each in sets]
        grid = LAMBDAS * parts[0][1].mean()
        found = np.array([auroc(*(-(w * cosine + norm) for cosine, norm in parts)) for w in grid])
        error = np.sqrt(found.max() * (1 - found.max()) / min(map(len, sets)))
        good = found >= found.max() - error
        # Near the means, cos·‖h‖ ranks images as (mean norm / mean cosine)·cos + ‖h‖ does.
        from_max_logit = np.abs(np.log(LAMBDAS * parts[0][0].mean().clip(1e-6)))
        return {"lambda": grid[good][[from_max_logit[good].argmin()]]}

    def _score(self, features: Features) -> np.ndarray:
        return -(self.state["lambda"] * max_cosine(features) + max_norm(features))


@dataclass
class MCF(Detector):
    """MaxCosine of DML+'s first network: a cosine head trained with focal loss.

    −max_k cos(h₁, w_k) (Zhang and Xiang 2023).
    """

    needs = ("head", "second")

    def _score(self, features: Features) -> np.ndarray:
        return -max_cosine(features)


@dataclass
class MNC(Detector):
    """MaxNorm of DML+'s second network: a cosine head trained with center loss.

    −‖h₂‖ (Zhang and Xiang 2023).
    """

    needs = ("head", "second")

    def _score(self, features: Features) -> np.ndarray:
        return -max_norm(required(features.second, "a second network"))


@dataclass
class DMLPlus(Detector):
    """MCF + MNC, each first divided by its mean on ID images.

    −(max_k cos(h₁, w_k) / m₁ + ‖h₂‖ / m₂) (Zhang and Xiang 2023). The paper's code takes the means
    m from the ID test set; ours are from held-out images.
    """

    needs = ("head", "second")

    def _terms(self, features: Features) -> np.ndarray:
        """(N, 2): the first network's largest cosine and the second network's feature norm."""
        other = required(features.second, "a second network")
        return np.stack([max_cosine(features), max_norm(other)], axis=1)

    def _fit(self, features: Features) -> State:
        return {"means": np.abs(self._terms(features.unseen).mean(axis=0)).clip(1e-12)}

    def _score(self, features: Features) -> np.ndarray:
        return -(self._terms(features) / self.state["means"]).sum(axis=1)
