"""The energy of the logits after the feature h has been clipped, pruned or scaled."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.detectors.base import Detector, State
from ood_models.detectors.logits import log_sum_exp
from ood_models.errors import UserError
from ood_models.features.embeddings import Features

MOST_ROWS = 50_000
LARGEST_EXPONENT = 50  # s₁ / s₂ has no bound once features can be negative.


@dataclass
class _Shaped(Detector):
    needs = ("head",)

    percentile: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.percentile < 1:
            raise UserError(f"percentile is a fraction such as 0.9, not {self.percentile}.")

    @abstractmethod
    def _shape(self, rows: np.ndarray) -> np.ndarray: ...

    def _score(self, features: Features) -> np.ndarray:
        shaped = self._shape(features.embeddings.astype(float))
        return -log_sum_exp(replace(features, embeddings=shaped).logits)

    def _top(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row with all but its largest entries zeroed, and exp(s₁ / s₂): all, over those."""
        width = rows.shape[1]
        dropped = min(round(width * self.percentile), width - 1)
        kept = rows.copy()
        np.put_along_axis(kept, np.argpartition(rows, dropped, axis=1)[:, :dropped], 0, axis=1)
        whole, top = rows.sum(axis=1), kept.sum(axis=1)
        ratio = np.divide(whole, top, out=np.zeros_like(top), where=top != 0)
        return kept, np.exp(np.minimum(ratio, LARGEST_EXPONENT))[:, None]


@dataclass
class ReAct(_Shaped):
    """Energy after clipping features at a percentile of the training activations.

    Sun et al. 2021. ID and OOD images are clipped alike; the DML paper's rows clipped only ID.
    """

    def _fit(self, features: Features) -> State:
        sample = features.embeddings[evenly_spaced(len(features), MOST_ROWS)]
        return {"limit": np.quantile(sample, [self.percentile])}

    def _shape(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(rows, self.state["limit"])


@dataclass
class ASH(_Shaped):
    """Energy after keeping only each feature's largest entries, scaled up.

    ASH-S (Djurisic et al. 2023), on the pooled feature, as in that paper.
    """

    def _shape(self, rows: np.ndarray) -> np.ndarray:
        kept, factor = self._top(rows)
        return kept * factor


@dataclass
class SCALE(_Shaped):
    """Energy after ASH's scaling without its pruning.

    Xu et al. 2024. A cosine head ignores the scale, and then this is Energy.
    """

    percentile: float = 0.85

    def _shape(self, rows: np.ndarray) -> np.ndarray:
        return rows * self._top(rows)[1]
