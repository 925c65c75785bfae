"""Virtual-logit matching: a score from the logits plus one from the feature's residual."""

from dataclasses import dataclass

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.detectors.base import Detector, State
from ood_models.detectors.logits import log_sum_exp
from ood_models.errors import UserError
from ood_models.features.embeddings import Features, required

SAMPLE_SIZE = 4096


@dataclass
class ViM(Detector):
    """The feature's distance from the training data's principal subspace, plus its energy.

    α·‖(h − o)·R‖ − log Σ_k exp(z_k) (Wang et al. 2022). The origin o = −W⁺b cancels the bias,
    R spans all but the `dimensions` principal directions, and α makes the mean residual equal the
    mean top logit, over up to 4,096 training images. `dimensions` defaults to half the width, up
    to 1,000.
    """

    needs = ("head",)

    dimensions: int | None = None

    def _fit(self, features: Features) -> State:
        head, width = required(features.head, "a classifier's head"), features.embeddings.shape[1]
        principal = min(width // 2, 1000) if self.dimensions is None else self.dimensions
        if not 0 <= principal < width:
            raise UserError(f"dimensions must be below the feature's {width}, not {principal}.")
        sample = features.take(evenly_spaced(len(features), SAMPLE_SIZE))
        origin = -np.linalg.lstsq(head.weight.astype(float), head.bias)[0]
        # Centred first, so that float32 holds the small variances beside a far-off origin.
        centre, scatter, total = sample.embeddings.mean(axis=0), np.zeros((width, width)), 0
        for chunk in features.chunks():
            centred = chunk.embeddings - centre
            scatter += centred.T @ centred
            total += centred.sum(axis=0).astype(float)
        offset = centre - origin
        scatter += np.outer(total, offset) + np.outer(offset, total + len(features) * offset)
        residual = np.linalg.eigh(scatter)[1][:, : width - principal]
        state = {"origin": origin.astype(np.float32), "residual": residual.astype(np.float32)}
        top_logits = sample.logits.max(axis=1).sum()
        residuals = _residual(sample, state).sum()
        return state | {"alpha": np.array([top_logits / max(residuals, 1e-12)])}

    def _score(self, features: Features) -> np.ndarray:
        return self.state["alpha"] * _residual(features, self.state) - log_sum_exp(features.logits)


def _residual(features: Features, state: State) -> np.ndarray:
    """(N,) norm of each feature's component outside the principal subspace."""
    return np.linalg.norm((features.embeddings - state["origin"]) @ state["residual"], axis=1)
