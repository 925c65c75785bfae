"""A mixture of Gaussians over patches, which keeps no patch of any training image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ood_models.patches.bank import FAR, coreset
from ood_models.patches.base import EVERY_FOLD, PatchDetector, State
from ood_models.patches.spool import Spool

ITERATIONS = 3


@dataclass
class PatchGaussians(PatchDetector):
    """Each patch against the nearest of `size` Gaussians, which share one covariance.

    The residual is h − μ, for the nearest mean μ from k-means. It is smaller and quicker than a
    bank, and misses more of the faintest defects.
    """

    size: int = 256

    def _learn(self, grids: Spool, folds: Sequence[int], seed: int) -> Callable[[int], State]:
        means = coreset(grids, self.size, seed)[0]
        state = {"means": means, "halves": means.square().sum(1) / 2}
        for _ in range(ITERATIONS):
            sums = means.new_zeros(max(folds) + 1, len(means), means.shape[1] + 1)  # and a count
            for grid, fold in zip(grids, folds, strict=True):
                patches = grid.flatten(0, 1)
                counted = torch.nn.functional.pad(patches, (0, 1), value=1)
                sums[fold].index_add_(0, _nearest(patches, state), counted)
            state = _means(sums, EVERY_FOLD)
        return lambda fold: _means(sums, fold)

    def _residuals(self, patches: torch.Tensor) -> torch.Tensor:
        return patches - self.state["means"][_nearest(patches, self.state)]


def _means(sums: torch.Tensor, without: int) -> State:
    """From (folds, K, d + 1) sums and counts. A mean of no patches is never the nearest."""
    total = sums[torch.arange(len(sums)) != without].sum(0)
    means = total[:, :-1] / total[:, -1:].clamp_min(1)
    return {
        "means": means,
        "halves": (means.square().sum(1) / 2).masked_fill(total[:, -1] == 0, FAR),
    }


def _nearest(patches: torch.Tensor, state: State) -> torch.Tensor:
    return state["halves"].addmm(patches, state["means"].T, alpha=-1).argmin(1)
