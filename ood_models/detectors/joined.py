"""Relative Mahalanobis plus a nearest-neighbour score, as the two fail on different images."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.detectors.base import State
from ood_models.detectors.knn import MAX_BANK_ROWS, largest_products, nearest, unit_rows
from ood_models.detectors.local import LOCAL_K, local_distance
from ood_models.detectors.mahalanobis import RelativeMahalanobis
from ood_models.features.embeddings import Features

NEIGHBOURS, SAMPLE_SIZE = 10, 2000


@dataclass
class RelativeKNN(RelativeMahalanobis):
    """Relative Mahalanobis plus the mean cosine distance to the ten nearest training images.

    RMD(h) / σ₁ + kNN(h) / σ₂, with terms after Ren et al. 2021 and Sun et al. 2022. Each σ is that
    term's standard deviation over the training images, where no image counts as its own neighbour.
    The first term sees only the directions that separate the classes, and the second all the rest.
    """

    @property
    def fewest_images(self) -> int:
        return NEIGHBOURS + 1

    def _fit(self, features: Features) -> State:
        banked = features.take(evenly_spaced(len(features), MAX_BANK_ROWS))
        self.state = super()._fit(features) | {"bank": unit_rows(banked)}
        sample = banked.take(evenly_spaced(len(banked), SAMPLE_SIZE))
        return self.state | {"spread": self._terms(sample, skip=1).std(axis=0).clip(1e-6)}

    def _terms(self, features: Features, skip: int = 0) -> np.ndarray:
        """(N, 2): the relative Mahalanobis distance and the neighbour term, both unscaled."""
        return np.stack([super()._score(features), self._neighbour_term(features, skip)], axis=1)

    def _neighbour_term(self, features: Features, skip: int) -> np.ndarray:
        """(N,) distances from the neighbours, leaving out the `skip` nearest (the image itself)."""
        distances = nearest(features.embeddings, self.state["bank"], NEIGHBOURS + skip)[0]
        return distances[:, skip:].mean(axis=1)

    def _score(self, features: Features) -> np.ndarray:
        return (self._terms(features) / self.state["spread"]).sum(axis=1)


@dataclass
class RelativeLocal(RelativeKNN):
    """Relative Mahalanobis plus the distance from a Gaussian of the fifty nearest images.

    w·RMD(h) / σ₁ + `local_distance`(h) / σ₂, with RMD from Ren et al. 2021, σ as in `RelativeKNN`,
    and the cube of the neighbours' total variance as the ridge. The local term measures how well a
    weighted sum of the neighbours reconstructs the feature, where k-NN measures how near each one
    is. What separates a few classes says little about other images, so for K classes w = (K − 2)/8,
    from 0.001 to 1.
    """

    largest_weight: ClassVar[float] = 1

    @staticmethod
    def ridge(variance: Any) -> Any:
        """λ for neighbours of this total variance."""
        return variance**3

    def _fit(self, features: Features) -> State:
        state = super()._fit(features)
        weight = self.largest_weight * np.clip((len(state["labels"]) - 2) / 8, 1e-3, 1)
        return state | {"spread": state["spread"] / [weight, 1]}

    def _neighbour_term(self, features: Features, skip: int) -> np.ndarray:
        bank, queries = self.state["bank"], unit_rows(features)
        near = largest_products(queries, bank, min(LOCAL_K + skip, len(bank)))[1][:, skip:]
        return local_distance(queries, bank, near, self.ridge)


@dataclass
class RelativeTight(RelativeLocal):
    """`relative-local` for the tight classes of a network that was trained on them.

    The cube of a small variance all but vanishes, so the ridge is a quarter of it instead. Such a
    network's directions already separate the classes, so w is halved.
    """

    largest_weight = 1 / 2

    @staticmethod
    def ridge(variance: Any) -> Any:
        return variance / 4
