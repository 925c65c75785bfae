"""The base class of patch detectors, which score each cell of a grid of features."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from ood_models.errors import UserError
from ood_models.patches.spool import Spool

State = dict[str, torch.Tensor]
OWNERS = "owners"  # in the state of a detector that knows the image of each of its patches
EVERY_FOLD = -1  # in place of the fold to leave out
CELLS_AT_ONCE = 1024
SHRINKAGE = 0.3
ADDED_SHARE = 1 / 4  # of further images' patches, so that their unusual ones are drawn
BLUR, BASELINE_BLUR = 0.7, 1.0  # in cells


@dataclass
class PatchDetector(ABC):
    """Scores a patch by the part of its feature that normal patches do not explain.

    A subclass gives that residual. It is then whitened by the covariance of normal images'
    residuals, and its length less the usual one at that position is the score. Features are first
    reduced to their `dimensions` principal components.
    """

    dimensions: int = 512
    size: int = 1  # how many patches or means stand for the normal ones

    def __post_init__(self) -> None:
        self.state: State = {}
        if small := [
            name for name, value in vars(self).items() if type(value) is int and value < 1
        ]:
            raise UserError(f"{small[0]} must be at least 1.")

    @property
    def readout(self) -> str:
        """What to read from the network for each tile: a spec for `make_readout`."""
        return "patches"

    @abstractmethod
    def _learn(self, grids: Spool, folds: Sequence[int], seed: int) -> Callable[[int], State]:
        """From a fold's number to the state that knows nothing of that fold's images."""

    @abstractmethod
    def _residuals(self, patches: torch.Tensor) -> torch.Tensor:
        """(N, d) differences between patch features and what normal ones make of them."""

    def to(self, device: str) -> None:
        """Move the fitted arrays."""
        self.state = {name: each.to(device) for name, each in self.state.items()}

    def fit_projection(self, grids: Sequence[torch.Tensor]) -> None:
        """Find the principal components of a few (rows, columns, any width) grids."""
        patches = torch.cat([each.flatten(0, 1) for each in grids])
        patches -= (mean := patches.mean(0))
        components = torch.linalg.eigh((patches.T @ patches).cpu().double())[1].flip(1)
        self.state = {"mean": mean, "components": components[:, : self.dimensions].to(mean)}

    def project(self, grid: torch.Tensor) -> torch.Tensor:
        """A grid's principal components, which the other methods take."""
        return (grid - self.state["mean"]) @ self.state["components"]

    def cross_fit(
        self, grids: Spool, folds: Sequence[int], usual: tuple[int, int], seed: int
    ) -> tuple[dict[int, Self], list[np.ndarray]]:
        """Fit to the grids of normal images, whose `usual` rows and columns are given.

        Returns a detector without each fold, and one of them all under EVERY_FOLD; and each grid's
        `score` from the detector without its fold.
        """
        learned = self._learn(grids, folds, seed)
        fitted = {fold: replace(self) for fold in {EVERY_FOLD, *folds}}
        for fold, each in fitted.items():
            each.state = self.state | learned(fold)
        residuals = Spool(fitted[f].residuals(g) for g, f in zip(grids, folds, strict=True))
        scatters = (rows.T @ rows / len(rows) for rows in (r.flatten(0, 1) for r in residuals))
        for fold, covariance in _means_without(scatters, folds).items():
            fitted[fold].state["whitening"] = _whitening(covariance)
        lengths = Spool(fitted[f]._lengths(r) for r, f in zip(residuals, folds, strict=True))
        for fold, mean in _means_without((_resized(x, usual) for x in lengths), folds).items():
            smooth = ndimage.gaussian_filter(mean.numpy(force=True), BASELINE_BLUR)
            fitted[fold].state["baseline"] = torch.from_numpy(smooth).to(mean)
        return fitted, [fitted[f]._excess(x) for x, f in zip(lengths, folds, strict=True)]

    def score(self, grid: torch.Tensor) -> np.ndarray:
        """(rows, columns) scores of a projected grid. Normal patches score about 0."""
        residuals = self.residuals(grid)
        scores = self._excess(self._lengths(residuals))
        if "filters" not in self.state:
            return scores
        scale, offset = self.state["lift"].tolist()
        return np.maximum(scores, scale * likeness(residuals, self.state["filters"]) + offset)

    def filters(self, residuals: torch.Tensor) -> torch.Tensor:
        """(d, N) filters, each of which measures whitened residuals along one of these (N, d)."""
        whitening = self.state["whitening"]
        return whitening @ functional.normalize(residuals @ whitening).T

    def extended(self, grids: Spool, folds: Sequence[int], seed: int) -> dict[int, Self]:
        """This fitted detector with more normal images' patches: of all, and without each fold.

        The whitening and the usual lengths stay, so earlier images' scores keep their meaning.
        """
        patches = sum(shape[:2].numel() for shape in grids.shapes)
        size = max(1, min(self.size, int(ADDED_SHARE * patches)))
        learned = replace(self, size=size)._learn(grids, folds, seed)
        fitted = {fold: replace(self) for fold in {EVERY_FOLD, *folds}}
        for fold, each in fitted.items():
            joined = {k: torch.cat([self.state[k], v]) for k, v in learned(fold).items()}
            each.state = self.state | joined
        return fitted

    def residuals(self, grid: torch.Tensor) -> torch.Tensor:
        """What normal patches leave unexplained of a projected grid, in its shape."""
        parts = grid.flatten(0, 1).split(CELLS_AT_ONCE)
        return torch.cat([self._residuals(each) for each in parts]).view(grid.shape)

    def _lengths(self, residuals: torch.Tensor) -> torch.Tensor:
        return (residuals @ self.state["whitening"]).square().mean(-1).sqrt()

    def _excess(self, lengths: torch.Tensor) -> np.ndarray:
        excess = lengths - _resized(self.state["baseline"], lengths.shape)
        return _blurred(excess)


def likeness(residuals: torch.Tensor, filters: torch.Tensor) -> np.ndarray:
    """(rows, columns) how far a grid's residuals point along any of a known defect's."""
    return _blurred((residuals @ filters).amax(-1))


def _blurred(cells: torch.Tensor) -> np.ndarray:
    return ndimage.gaussian_filter(cells.numpy(force=True), BLUR, mode="constant")


def _means_without(values: Iterable[torch.Tensor], folds: Sequence[int]) -> dict[int, torch.Tensor]:
    """For each fold, and for EVERY_FOLD, the mean of the values that are not in it."""
    sums: dict[int, Any] = dict.fromkeys([EVERY_FOLD, *sorted(folds)], 0)
    for value, fold in zip(values, folds, strict=True):
        sums[fold] = sums[fold] + value
    total = sum(sums.values())
    return {fold: (total - own) / (len(folds) - folds.count(fold)) for fold, own in sums.items()}


def _whitening(covariance: torch.Tensor) -> torch.Tensor:
    """The (d, d) matrix that whitens by this covariance, shrunk towards its mean variance."""
    variances, directions = torch.linalg.eigh(covariance.cpu().double())
    variances = (1 - SHRINKAGE) * variances + SHRINKAGE * variances.mean()
    return (directions / variances.clamp_min(1e-8).sqrt()).to(covariance)


def _resized(cells: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return functional.interpolate(cells[None, None], tuple(shape), mode="bilinear")[0, 0]
