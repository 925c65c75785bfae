"""Generalized ODIN's score."""

from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.features.embeddings import Features
from ood_models.features.readouts.base import STEP_SIZES


@dataclass
class GODIN(Detector):
    """MaxCosine after a step on the image that raises it, of a size chosen without outliers.

    −S(x + ε·sign ∇S(x)) for S = max_k cos(h, w_k) (Hsu et al. 2020). Of seven sizes from 0 to 0.08,
    ε gives the highest mean S on the held-out normal images.
    """

    needs = ("head",)

    @property
    def readout(self) -> str:
        return "perturbed-cosines"

    @property
    def learns(self) -> bool:
        return False

    def _fit(self, features: Features) -> State:
        cosines = features.unseen.embeddings[:, -len(STEP_SIZES) :]
        return {"step": cosines.mean(axis=0, dtype=float).argmax(keepdims=True)}

    def _score(self, features: Features) -> np.ndarray:
        return -features.embeddings[:, self.state["step"][0] - len(STEP_SIZES)].astype(float)
