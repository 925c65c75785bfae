"""Two scores that fail on different images, added."""

from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import State
from ood_models.detectors.knn import bank_of, nearest
from ood_models.detectors.mahalanobis import RelativeMahalanobis
from ood_models.features import Features
from ood_models.rows import thinned

NEIGHBOURS = 10
LARGEST_BANK, SAMPLED = 100_000, 2000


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
        banked = features.take(thinned(len(features), LARGEST_BANK))
        self.state = super()._fit(features) | {"bank": bank_of(banked)}
        sample = banked.take(thinned(len(banked), SAMPLED))
        return self.state | {"spread": self._parts(sample, skip=1).std(axis=0).clip(1e-6)}

    def _parts(self, features: Features, skip: int = 0) -> np.ndarray:
        distances = nearest(features.embeddings, self.state["bank"], NEIGHBOURS + skip)[0]
        return np.stack([super()._score(features), distances[:, skip:].mean(axis=1)], axis=1)

    def _score(self, features: Features) -> np.ndarray:
        return (self._parts(features) / self.state["spread"]).sum(axis=1)
