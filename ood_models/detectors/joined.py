"""Two scores that fail on different images, added."""

from dataclasses import dataclass

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.detectors.base import State
from ood_models.detectors.knn import LARGEST_BANK, largest_products, nearest, unit_rows
from ood_models.detectors.local import BLENDED, from_blend
from ood_models.detectors.mahalanobis import RelativeMahalanobis
from ood_models.features.embeddings import Features

NEIGHBOURS, SAMPLED = 10, 2000


@dataclass
class RelativeKNN(RelativeMahalanobis):
    """Relative Mahalanobis plus the mean distance to the ten nearest training images.

    Each is first divided by its deviation over the training images, where no image counts as its
    own neighbour. The first sees only what parts the classes, and the second all the rest.
    """

    @property
    def fewest_images(self) -> int:
        return NEIGHBOURS + 1

    def _fit(self, features: Features) -> State:
        banked = features.take(evenly_spaced(len(features), LARGEST_BANK))
        self.state = super()._fit(features) | {"bank": unit_rows(banked)}
        sample = banked.take(evenly_spaced(len(banked), SAMPLED))
        return self.state | {"spread": self._parts(sample, skip=1).std(axis=0).clip(1e-6)}

    def _parts(self, features: Features, skip: int = 0) -> np.ndarray:
        return np.stack([super()._score(features), self._from_neighbours(features, skip)], axis=1)

    def _from_neighbours(self, features: Features, skip: int) -> np.ndarray:
        distances = nearest(features.embeddings, self.state["bank"], NEIGHBOURS + skip)[0]
        return distances[:, skip:].mean(axis=1)

    def _score(self, features: Features) -> np.ndarray:
        return (self._parts(features) / self.state["spread"]).sum(axis=1)


@dataclass
class RelativeLocal(RelativeKNN):
    """Relative Mahalanobis plus the distance from a Gaussian of the fifty nearest images.

    That asks how well they blend into the image, where k-NN asks how near each one is. What parts
    a few classes says little about other images, so the first term's weight is (K − 2)/8, up to 1.
    """

    def _fit(self, features: Features) -> State:
        state = super()._fit(features)
        weight = np.clip((len(state["labels"]) - 2) / 8, 1e-3, 1)
        return state | {"spread": state["spread"] / [weight, 1]}

    def _from_neighbours(self, features: Features, skip: int) -> np.ndarray:
        bank, queries = self.state["bank"], unit_rows(features)
        near = largest_products(queries, bank, min(BLENDED + skip, len(bank)))[1][:, skip:]
        return from_blend(queries, bank, near, lambda variance: variance**3)
