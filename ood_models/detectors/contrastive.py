"""Scores from networks that were trained with a contrastive loss: CSI, SSD and KNN+."""

from dataclasses import dataclass

import numpy as np

from ood_models.detectors.base import Detector, State
from ood_models.detectors.knn import largest_products, nearest, unit_rows
from ood_models.detectors.logits import softmax
from ood_models.detectors.mahalanobis import Mahalanobis
from ood_models.features.embeddings import Features, l2_normalise, required
from ood_models.features.views import TURNS
from ood_models.settings.recipes import check_range

IMAGES_A_NEIGHBOUR = 1000


@dataclass
class CSI(Detector):
    """Each turn's likeness to the nearest training image, its norm, and the turn's own logit.

    −Σ_r [max_m cos(z_r, z_mr)·‖z_r‖ / mean_m ‖z_mr‖ + l_r / mean_m l_mr] (Tack et al. 2020), over
    the turns r and the training images m. The projection z_r and the logit l_r are means over
    `samples` augmentations, so each image takes 4·`samples` forward passes.
    """

    recipe, trims = "csi", False

    samples: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "samples", zero=False)

    @property
    def readout(self) -> str:
        return f"turned-projections:samples={self.samples}"

    def _turns(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """The (TURNS, N, d) projections and the (TURNS, N) logits."""
        rows = features.embeddings.reshape(len(features), TURNS, -1).transpose(1, 0, 2)
        return rows[..., :-1], rows[..., -1]

    def _fit(self, features: Features) -> State:
        projections, logits = self._turns(features)
        means = np.stack([np.linalg.norm(projections, axis=2), logits]).mean(axis=2, dtype=float)
        bank = np.stack(list(map(l2_normalise, projections))).astype(np.float32)
        return {"bank": bank, "means": np.abs(means).clip(1e-6)}

    def _score(self, features: Features) -> np.ndarray:
        projections, logits = self._turns(features)
        pairs = zip(projections, self.state["bank"], strict=True)
        products = [largest_products(rows, bank, 1)[0][:, 0] for rows, bank in pairs]
        return -(np.stack([products, logits]) / self.state["means"][..., None]).sum(axis=(0, 1))


@dataclass
class CSILabelled(Detector):
    """MSP of the class logits, as a mean over the image's four turns.

    −max_k softmax(mean_r z_r)_k, where z_r is turn r's own block of a head over (class, turn), on
    the image in that turn (Tack et al. 2020).
    """

    needs, recipe = ("head",), "csi-labelled"

    @property
    def readout(self) -> str:
        return "turned-logits"

    def _score(self, features: Features) -> np.ndarray:
        classes = len(required(features.head, "a classifier's head").weight)
        return -softmax(features.embeddings[:, -classes:].astype(float)).max(axis=1)


@dataclass
class SSD(Mahalanobis):
    """The distance from one Gaussian, of a SimCLR network's features.

    (h − μ)·Σ⁺·(h − μ)ᵀ on L2-normalised h (Sehwag et al. 2021). Their code first standardises each
    dimension, which changes nothing where Σ has full rank.
    """

    trims = False

    shrinkage: float | None = 0.0


@dataclass
class SSDPlus(SSD):
    """The distance from one Gaussian, of a SupCon network's features.

    The formula is that of `ssd` (Sehwag et al. 2021).
    """


@dataclass
class KNNPlus(Detector):
    """The distance to the k-th nearest training image, in a SupCon network's features.

    ‖h − n_k‖ on L2-normalised features (Sun et al. 2022). They choose k from a grid for each
    dataset. Ours is a thousandth of the training images, as their 50 is of CIFAR-10's.
    """

    trims = False

    def _fit(self, features: Features) -> State:
        return {"bank": unit_rows(features)}

    def _score(self, features: Features) -> np.ndarray:
        k = max(1, round(len(bank := self.state["bank"]) / IMAGES_A_NEIGHBOUR))
        return np.sqrt(2 * nearest(features.embeddings, bank, k)[0][:, -1].clip(0), dtype=float)
