"""The base class of detectors. A higher score always means more OOD."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from safetensors.numpy import load, save

from ood_models.errors import UserError
from ood_models.features.embeddings import POOLED, Features
from ood_models.storage.artifact import Artifact, json_bytes

State = dict[str, np.ndarray]
Need = Literal["head", "second", "noise"]


@dataclass
class Detector(ABC):
    """Scores features. A subclass declares options as fields, and writes `_score` and any `_fit`.

    `needs` lists what the features must carry: a classifier's `head`, a `second` network's
    features, or, while fitting, those of `noise` images.
    """

    needs: ClassVar[tuple[Need, ...]] = ()
    recipe: ClassVar[str | None] = None  # if it reads only a network that this recipe has trained
    trims: ClassVar[bool] = True  # whether strays may be left out of what it is fitted on

    def __post_init__(self) -> None:
        self.state: State = {}
        self.fitted_on: tuple[str, int] | None = None

    @property
    def fewest_images(self) -> int:
        """How many images it takes to fit."""
        return 2

    @property
    def cross_fits(self) -> bool:
        """Whether fitting on more images is known not to raise the scores of fresh ones.

        Only then may a threshold from cross-fitting serve a detector that is fitted on all images.
        """
        return False

    @property
    def readout(self) -> str:
        """What to read from the network for each image: a spec for `make_readout`."""
        return POOLED

    @property
    def learns(self) -> bool:
        """Whether fitting looks at the training images."""
        return type(self)._fit is not Detector._fit

    def _fit(self, features: Features) -> State:
        """The arrays that `_score` will find in `self.state`."""
        return {}

    @abstractmethod
    def _score(self, features: Features) -> np.ndarray:
        """Scores for one chunk of rows, each independent of the others."""

    def fit(self, features: Features) -> Self:
        """Learn from the features of normal images."""
        if len(features) < self.fewest_images:
            raise UserError(
                f"{self} needs {self.fewest_images} images to fit, and has {len(features)}."
            )
        self.state = self._fit(features)
        self.fitted_on = features.network, features.embeddings.shape[1]
        return self

    def score(self, features: Features) -> np.ndarray:
        """(N,) float64 scores."""
        if self.fitted_on is None:
            raise UserError(f"{self} has not been fitted.")
        if len(features) and (features.network, features.embeddings.shape[1]) != self.fitted_on:
            raise UserError(
                f"{self} was fitted on another network's features: {self.fitted_on}, not "
                f"{(features.network, features.embeddings.shape[1])}."
            )
        scores = np.concatenate([np.empty(0), *map(self._score, features.chunks())], axis=None)
        if len(scores) != len(features) or not np.isfinite(scores).all():
            raise UserError(f"{self} must give one finite score for each image.")
        return scores

    def save(self, artifact: Artifact) -> None:
        """Store the options and the fitted arrays."""
        arrays = {name: np.array(array, order="C") for name, array in self.state.items()}
        about = {"options": self, "fitted_on": self.fitted_on}
        artifact.write({"state.safetensors": save(arrays), "detector.json": json_bytes(about)})

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        """The fitted detector that `save` stored."""
        about = json.loads(artifact.read("detector.json"))
        detector = cls(**about["options"])
        detector.state = load(artifact.read("state.safetensors"))
        detector.fitted_on = tuple(about["fitted_on"])
        return detector
