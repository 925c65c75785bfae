"""The energy of the logits after the feature h has been clipped, pruned or scaled."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.detectors.base import State
from ood_models.detectors.logits import LogitDetector, log_sum_exp
from ood_models.errors import UserError
from ood_models.features.embeddings import Features

MAX_ROWS = 50_000
MAX_EXPONENT = 50  # s₁ / s₂ has no bound once features can be negative.


@dataclass
class _ActivationShaping(LogitDetector):
    """The energy score, −log Σ_k exp(z_k), of the logits z of the features that `_shape` gives."""

    percentile: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.percentile < 1:
            raise UserError(f"percentile is a fraction such as 0.9, not {self.percentile}.")

    @abstractmethod
    def _shape(self, rows: np.ndarray) -> np.ndarray: ...

    def _score(self, features: Features) -> np.ndarray:
        shaped = self._shape(features.embeddings.astype(float))
        return -log_sum_exp(self._logits(replace(features, embeddings=shaped)))

    def _prune(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(N, d) rows with entries below the percentile zeroed, and (N, 1) factors exp(s₁ / s₂).

        s₁ is a row's sum before pruning, and s₂ its sum after.
        """
        width = rows.shape[1]
        dropped = min(round(width * self.percentile), width - 1)
        kept = rows.copy()
        np.put_along_axis(kept, np.argpartition(rows, dropped, axis=1)[:, :dropped], 0, axis=1)
        whole, top = rows.sum(axis=1), kept.sum(axis=1)
        ratio = np.divide(whole, top, out=np.zeros_like(top), where=top != 0)
        return kept, np.exp(np.minimum(ratio, MAX_EXPONENT))[:, None]


@dataclass
class ReAct(_ActivationShaping):
    """Energy after clipping features at a percentile of the training activations.

    The energy of min(h, c) for that percentile c (Sun et al. 2021). ID and OOD images are clipped
    alike; the DML paper's rows clipped only ID.
    """

    def _fit(self, features: Features) -> State:
        sample = features.embeddings[evenly_spaced(len(features), MAX_ROWS)]
        return {"limit": np.quantile(sample, [self.percentile])}

    def _shape(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(rows, self.state["limit"])


@dataclass
class ASH(_ActivationShaping):
    """Energy after keeping only each feature's largest entries, scaled up.

    ASH-S (Djurisic et al. 2023), on the pooled feature, as in that paper: entries below the
    percentile become 0 and the rest are multiplied by exp(s₁ / s₂), where s₁ and s₂ are the
    feature's sums before and after pruning.
    """

    def _shape(self, rows: np.ndarray) -> np.ndarray:
        kept, factor = self._prune(rows)
        return kept * factor


@dataclass
class SCALE(_ActivationShaping):
    """Energy after ASH's scaling without its pruning.

    The energy of h·exp(s₁ / s₂), with s₁ and s₂ as in `ASH` (Xu et al. 2024).
    """

    percentile: float = 0.85

    def _shape(self, rows: np.ndarray) -> np.ndarray:
        return rows * self._prune(rows)[1]
