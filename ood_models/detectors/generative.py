"""Scores from networks that model the images themselves: DAGMM, DSEBM and ADGAN."""

from dataclasses import dataclass

import numpy as np
import torch

from ood_models.detectors.base import Detector, State
from ood_models.detectors.mixture import Mixture
from ood_models.features.embeddings import Features
from ood_models.networks.parts import COMPONENTS
from ood_models.settings.recipes import check_range


@dataclass
class DAGMM(Detector):
    """The energy of an image's code and reconstruction error under a Gaussian mixture.

    −log Σ_k φ_k·N(z; μ_k, Σ_k) for z = [code, ‖x − x̂‖ / ‖x‖, cos(x, x̂)] (Zong et al. 2018). The
    mixture comes from all the training images, weighted by the network's memberships.
    """

    recipe, trims = "dagmm", False

    @property
    def readout(self) -> str:
        return "memberships"

    def _fit(self, features: Features) -> State:
        rows = torch.tensor(features.embeddings, dtype=torch.float64)
        mixture = Mixture.of(rows[:, :-COMPONENTS], rows[:, -COMPONENTS:])
        return {name: each.numpy() for name, each in mixture._asdict().items()}

    def _score(self, features: Features) -> np.ndarray:
        mixture = Mixture(**{name: torch.tensor(each) for name, each in self.state.items()})
        return mixture.energy(torch.tensor(features.embeddings[:, :-COMPONENTS]).double()).numpy()


@dataclass
class DSEBM(Detector):
    """The energy of a network that was trained to denoise by its gradient.

    ½‖x − b‖² − Σ ReLU(h(x)) (Zhai et al. 2016).
    """

    recipe = "dsebm"

    @property
    def readout(self) -> str:
        return "energy-terms"

    def _score(self, features: Features) -> np.ndarray:
        return features.embeddings.sum(axis=1, dtype=float)


@dataclass
class ADGAN(Detector):
    """How far a generator stays from the image after a short search for it.

    The mean over `restarts` of MSE(x, G(z)), after `steps` steps on z and on G (Deecke et al.
    2018). Each image takes 2·`restarts`·`steps` backward passes.
    """

    recipe = "adgan"

    restarts: int = 8
    steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "restarts", "steps", zero=False)

    @property
    def readout(self) -> str:
        return f"inversion-errors:restarts={self.restarts},steps={self.steps}"

    def _score(self, features: Features) -> np.ndarray:
        return features.embeddings.mean(axis=1, dtype=float)
