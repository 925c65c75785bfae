"""A mixture of Gaussians over patches, in place of a bank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ood_models.batching import evenly_spaced
from ood_models.patches.bank import coreset
from ood_models.patches.base import PatchDetector, State
from ood_models.patches.spool import Spool

ITERATIONS, PATCHES_PER_MEAN = 4, 32


@dataclass
class PatchGaussians(PatchDetector):
    """Each patch against the nearest of `size` Gaussians, which share one covariance.

    The residual is h − μ, for the nearest mean μ from k-means on a coreset. It is smaller and
    quicker than a bank, and misses more of the faintest defects.
    """

    size: int = 256

    def _learn(self, grids: Spool, folds: Sequence[int], seed: int) -> Callable[[int], State]:
        patches, owners = coreset(grids, PATCHES_PER_MEAN * self.size, seed)
        fold_of = torch.tensor(folds)[owners]
        return lambda fold: {"means": _k_means(patches[fold_of != fold], self.size)}

    def _residuals(self, patches: torch.Tensor) -> torch.Tensor:
        return patches - self.state["means"][_nearest(patches, self.state["means"])]


def _k_means(patches: torch.Tensor, most: int) -> torch.Tensor:
    """At most `most` means of (N, d) patches, after a few of Lloyd's iterations."""
    means = patches[evenly_spaced(len(patches), most)]
    for _ in range(ITERATIONS if len(patches) else 0):
        nearest = _nearest(patches, means)
        counts = nearest.bincount(minlength=len(means))
        sums = torch.zeros_like(means).index_add_(0, nearest, patches)
        means = (sums / counts[:, None])[counts > 0]
    return means


def _nearest(patches: torch.Tensor, means: torch.Tensor) -> torch.Tensor:
    return means.square().sum(1).addmm(patches, means.T, alpha=-2).argmin(1)
