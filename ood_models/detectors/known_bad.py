"""A second way to be flagged: by deviating from normal as a known bad image does."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.detectors.gaussian import Gaussians
from ood_models.features.embeddings import Features, l2_normalise
from ood_models.storage.artifact import Artifact


@dataclass
class KnownBad(Detector):
    """The larger of `base`'s score and scale·likeness + offset.

    An image's likeness is its largest component along any of the `examples`, once all are whitened
    by the normal images' covariance: a matched filter for each.
    """

    base: Detector
    examples: Sequence[Sequence[float]]  # the bad images' embeddings
    scale: float = 1.0
    offset: float = 0.0

    @property
    def fewest_images(self) -> int:
        return self.base.fewest_images

    @property
    def cross_fits(self) -> bool:
        return self.base.cross_fits

    @property
    def readout(self) -> str:
        return self.base.readout

    def _filters(self, features: Features) -> State:
        """The arrays that `matches` needs."""
        pooled = replace(features, labels=np.zeros(len(features), int))
        normal = Gaussians.of(pooled, lambda chunk: l2_normalise(chunk.embeddings))
        whitening, mean, examples = normal.whitening(None), normal.means[0], np.array(self.examples)
        filters = whitening @ l2_normalise((l2_normalise(examples) - mean) @ whitening).T
        return {
            "bad_filters": self.scale * filters,
            "bad_offsets": self.offset - self.scale * mean @ filters,
            "bad_examples": examples,
            "bad_lift": np.array([self.scale, self.offset]),
        }

    def matches(self, features: Features) -> np.ndarray:
        """(N, examples) scaled components along each example."""
        state = self.state
        return l2_normalise(features.embeddings) @ state["bad_filters"] + state["bad_offsets"]

    def _fit(self, features: Features) -> State:
        self.base = replace(self.base).fit(features)
        return self.base.state | self._filters(features)

    def _score(self, features: Features) -> np.ndarray:
        return np.maximum(self.base.score(features), self.matches(features).max(axis=1))

    def save(self, artifact: Artifact) -> None:
        """Store it as `base`, with more arrays. `with_any_known_bad` restores it."""
        stored = copy(self.base)
        stored.state = self.state
        stored.save(artifact)


@dataclass
class Likeness(KnownBad):
    """The likeness alone, which is split and cross-fitted as `base` would be."""

    def _fit(self, features: Features) -> State:
        return self._filters(features)

    def _score(self, features: Features) -> np.ndarray:
        return self.matches(features).max(axis=1)


def with_any_known_bad(loaded: Detector) -> Detector:
    """The `KnownBad` that was stored as this detector, or else the detector itself."""
    if "bad_examples" not in loaded.state:
        return loaded
    state = loaded.state
    whole = KnownBad(loaded, state["bad_examples"].tolist(), *state["bad_lift"].tolist())
    whole.state, whole.fitted_on = state, loaded.fitted_on
    return whole
