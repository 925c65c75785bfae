"""MaxLogit parted into a cosine and a norm (Zhang and Xiang 2023), negated as all scores are."""

from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.evaluation.metrics import auroc
from ood_models.features.embeddings import Features, required

LAMBDAS = np.logspace(-2, 3, 21)  # in units of the mean ID norm


def max_cosine(features: Features) -> np.ndarray:
    head = required(features.head, "a classifier's head")
    return np.concatenate([head.cosines(c.embeddings).max(axis=1) for c in features.chunks()])


def max_norm(features: Features) -> np.ndarray:
    return np.concatenate(
        [np.linalg.norm(chunk.embeddings.astype(float), axis=1) for chunk in features.chunks()]
    )


def _fresh(features: Features) -> Features:
    """A network is surer of its training images than of others, so prefer held-out ones."""
    return features if features.held_out is None else features.held_out


@dataclass
class MaxCosine(Detector):
    """The largest cosine between the feature and a class's weights."""

    needs = ("head",)

    def _score(self, features: Features) -> np.ndarray:
        return -max_cosine(features)


@dataclass
class MaxNorm(Detector):
    """The length of a classifier's raw feature."""

    needs = ("head",)

    def _score(self, features: Features) -> np.ndarray:
        return -max_norm(features)


@dataclass
class DML(Detector):
    """λ·MaxCosine + MaxNorm, with λ chosen against Gaussian noise.

    The paper gives no grid. Ours is logarithmic, and a tie goes to its middle.
    """

    needs = ("head", "noise")

    def _fit(self, features: Features) -> State:
        sets = _fresh(features), required(features.noise, "features of noise images")
        parts = [(max_cosine(each), max_norm(each)) for each in sets]
        grid = LAMBDAS * parts[0][1].mean()
        found = np.array([auroc(*(-(w * cosine + norm) for cosine, norm in parts)) for w in grid])
        best = np.flatnonzero(found == found.max())
        return {"lambda": grid[[best[len(best) // 2]]]}

    def _score(self, features: Features) -> np.ndarray:
        return -(self.state["lambda"] * max_cosine(features) + max_norm(features))


@dataclass
class MCF(Detector):
    """MaxCosine of DML+'s first network: a cosine head trained with focal loss."""

    needs = ("head", "second")

    def _score(self, features: Features) -> np.ndarray:
        return -max_cosine(features)


@dataclass
class MNC(Detector):
    """MaxNorm of DML+'s second network: a cosine head trained with center loss."""

    needs = ("head", "second")

    def _score(self, features: Features) -> np.ndarray:
        return -max_norm(required(features.second, "a second network"))


@dataclass
class DMLPlus(Detector):
    """MCF + MNC, each first divided by its mean on ID images.

    The paper's code takes those means from the ID test set; ours are from held-out images.
    """

    needs = ("head", "second")

    def _parts(self, features: Features) -> np.ndarray:
        other = required(features.second, "a second network")
        return np.stack([max_cosine(features), max_norm(other)], axis=1)

    def _fit(self, features: Features) -> State:
        return {"means": np.abs(self._parts(_fresh(features)).mean(axis=0)).clip(1e-12)}

    def _score(self, features: Features) -> np.ndarray:
        return -(self._parts(features) / self.state["means"]).sum(axis=1)
