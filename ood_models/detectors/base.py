"""What every detector is: options, then plain arrays once fitted. Higher is more OOD, always."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
from safetensors.numpy import load, save

from ood_models.errors import UserError
from ood_models.features import Features
from ood_models.store import Artifact, json_bytes

State = dict[str, np.ndarray]
CHUNK_ROWS = 2048


def unit(embeddings: np.ndarray) -> np.ndarray:
    """Rows scaled to length 1, in float64. An all-zero row stays zero."""
    rows = embeddings.astype(np.float64)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


@dataclass
class Detector(ABC):
    """Subclasses declare their options as dataclass fields and write `_fit` and `_score`."""

    def __post_init__(self) -> None:
        self.state: State = {}
        self.fitted_on: tuple[str, int] | None = None

    @property
    def fewest_images(self) -> int:
        return 2

    @abstractmethod
    def _fit(self, features: Features) -> State:
        """All that `_score` will need."""

    @abstractmethod
    def _score(self, features: Features) -> np.ndarray:
        """Scores for at most CHUNK_ROWS rows, each independent of the others."""

    def fit(self, features: Features) -> Self:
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
        scores = np.empty(len(features))
        if len(features) and (features.network, features.embeddings.shape[1]) != self.fitted_on:
            raise UserError(
                f"{self} was fitted on another network's features: {self.fitted_on}, not "
                f"{(features.network, features.embeddings.shape[1])}."
            )
        for start in range(0, len(features), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            scores[rows] = self._score(features.take(rows))
        return scores

    def save(self, artifact: Artifact) -> None:
        arrays = {name: np.array(array, order="C") for name, array in self.state.items()}
        about = {"options": self, "fitted_on": self.fitted_on}
        artifact.write({"state.safetensors": save(arrays), "detector.json": json_bytes(about)})

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        about = json.loads(artifact.read("detector.json"))
        detector = cls(**about["options"])
        detector.state = load(artifact.read("state.safetensors"))
        detector.fitted_on = tuple(about["fitted_on"])
        return detector
