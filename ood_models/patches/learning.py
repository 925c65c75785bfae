"""Fitting a patch detector to normal images, and mapping each of them as if it were unseen."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

import numpy as np
import torch

from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError
from ood_models.evaluation.lift import Lift
from ood_models.features.neighbours import beyond_fence, most_strays
from ood_models.patches.base import EVERY_FOLD, OWNERS, PatchDetector, likeness
from ood_models.patches.grids import Grid, GridEncoder
from ood_models.patches.heatmap import Heatmap, pool
from ood_models.patches.spool import Spool
from ood_models.progress import Advance

T = TypeVar("T")
MOST_PATCHES, FEWEST_IMAGES = 300_000, 30  # to fit on; the second wins where views are large
PROJECTION_PATCHES = 12_000
DEFECT_CELLS = 8


def owner_numbers(digests: Iterable[str]) -> torch.Tensor:
    """(N,) the integers by which a bank knows the images with these digests."""
    return torch.tensor([int(digest[:15], 16) for digest in digests], dtype=torch.int64)


def _defect(residuals: torch.Tensor, scores: np.ndarray) -> torch.Tensor:
    """(d,) the mean residual of a bad image's highest cells."""
    return residuals.flatten(0, 1)[np.argsort(-scores, axis=None)[:DEFECT_CELLS]].mean(0)


def readable(images: ImageSet, results: Iterator[T | Exception], advance: Advance) -> Iterator[T]:
    """The result for each of `images`, all of which were readable a moment ago."""
    with closing(results):  # type: ignore[type-var]
        for name, result in zip(images.ids, results, strict=True):
            if isinstance(result, Exception):
                raise UserError(f"{name} cannot be read at its full size: {result}.")
            advance(1)
            yield result


@dataclass
class Learning:
    """One pass over the training `images`, each of which is in one of the (N,) `folds`."""

    encoder: GridEncoder
    images: ImageSet
    folds: np.ndarray
    seed: int
    heatmaps: dict[int, Heatmap] = field(default_factory=dict)  # by row, without that row's fold
    fitted: Mapping[int, PatchDetector] = field(default_factory=dict)  # by the fold left out
    _grids: Spool = field(init=False, repr=False)  # of the rows that `fit` took

    def sample(self, rows: np.ndarray) -> np.ndarray:
        """As many of the first `rows` as a detector is fitted on."""
        return rows[: max(FEWEST_IMAGES, MOST_PATCHES // math.prod(self.encoder.usual_grid))]

    def fit(
        self, detector: PatchDetector, rows: np.ndarray, tpr: float | None, advance: Advance
    ) -> np.ndarray:
        """Fit on `rows` and map them. With `tpr`, strays are left out, and their rows returned."""
        grids = self._grids = self._projected(detector, rows, advance)
        self._cross_fit(detector, grids, rows)
        scores = np.array([self.heatmaps[row].score for row in rows])
        stray = beyond_fence(scores, most_strays(len(rows), tpr) if tpr else 0)
        if stray.any():
            self._cross_fit(detector, grids.take(np.flatnonzero(~stray)), rows[~stray])
            for row, grid in zip(rows[stray], grids.take(np.flatnonzero(stray)), strict=True):
                self._set(row, self._without(row).score(grid))
        return rows[stray]

    def extend(self, detector: PatchDetector, rows: np.ndarray, advance: Advance) -> None:
        """Add the patches of `rows` to a detector that was fitted on other images, and map them."""
        grids = Spool(self._read(detector, rows := np.sort(rows), advance))
        self.fitted = detector.extended(grids, self.folds[rows].tolist(), self.seed)
        self._name_owners(rows, len(detector.state.get(OWNERS, ())))
        for row, grid in zip(rows, grids, strict=True):
            self._set(row, self._without(row).score(grid))

    def match(self, bad: ImageSet, rows: np.ndarray, tpr: float, advance: Advance) -> Lift:
        """After `fit` on `rows`: if it helps, raise the scores of patches like those of `bad`."""
        whole, faded = self.fitted[EVERY_FOLD], self.encoder.view.faded
        found = self.encoder.map(lambda grid: whole.project(grid.values), bad.verified())
        grids = Spool(readable(bad, found, advance))
        scores, residuals = (
            [faded(whole.score(g)) for g in grids],
            Spool(map(whole.residuals, grids)),
        )
        defects = torch.stack(list(map(_defect, residuals, scores)))
        filters = {fold: each.filters(defects) for fold, each in self.fitted.items()}
        by_others = [
            faded(likeness(each, filters[EVERY_FOLD][:, torch.arange(len(bad)) != number]))
            for number, each in enumerate(residuals)
        ]
        likes = [
            likeness(self._without(row).residuals(grid), filters[self._fold(row)])
            for row, grid in zip(rows, self._grids, strict=True)
        ]
        normal = [[self.heatmaps[row].score for row in rows], [pool(faded(x)) for x in likes]]
        own = [list(map(pool, scores)), list(map(pool, by_others))]
        lift = Lift.of(np.array(normal), np.array(own), tpr)
        if lift.helps:
            for fold, each in self.fitted.items():
                numbers = filters[fold].new_tensor([lift.scale, lift.offset])
                each.state |= {"filters": filters[fold], "lift": numbers}
            for row, like in zip(rows, likes, strict=True):
                cells = np.maximum(self.heatmaps[row].cells, faded(lift.scale * like + lift.offset))
                self.heatmaps[row] = replace(self.heatmaps[row], cells=cells)
        return lift

    def map(self, rows: np.ndarray, advance: Advance) -> None:
        """Map further rows, each with the detector that has seen nothing of its fold."""
        rows = np.sort(rows)
        for row, grid in zip(rows, self._read(self.fitted[EVERY_FOLD], rows, advance), strict=True):
            self._set(row, self._without(row).score(grid))

    def _fold(self, row: int) -> int:
        return self.folds[row] if self.folds[row] in self.fitted else EVERY_FOLD

    def _without(self, row: int) -> PatchDetector:
        return self.fitted[self._fold(row)]

    def _name_owners(self, rows: np.ndarray, start: int = 0) -> None:
        """From `start` on, replace the whole detector's positions in `rows` by `owner_numbers`."""
        if (owners := self.fitted[EVERY_FOLD].state.get(OWNERS)) is not None:
            owners[start:] = owner_numbers(self.images.digests[rows]).to(owners)[owners[start:]]

    def _set(self, row: int, scores: np.ndarray) -> None:
        self.heatmaps[row] = replace(self.heatmaps[row], cells=self.encoder.view.faded(scores))

    def _cross_fit(self, detector: PatchDetector, grids: Spool, rows: np.ndarray) -> None:
        folds, usual = self.folds[rows].tolist(), self.encoder.usual_grid
        self.fitted, scores = detector.cross_fit(grids, folds, usual, self.seed)
        self._name_owners(rows)
        for row, each in zip(rows, scores, strict=True):
            self._set(row, each)

    def _projected(self, detector: PatchDetector, rows: np.ndarray, advance: Advance) -> Spool:
        """The projected grids of `rows`, in that order. The first few set the projection."""
        count = math.ceil(PROJECTION_PATCHES / math.prod(self.encoder.usual_grid))
        first, rest = np.sort(rows[:count]), np.sort(rows[count:])  # Files are read in order.
        whole = Spool(self._read(None, first, advance))
        detector.fit_projection(whole.take(np.searchsorted(first, rows[:count])))
        grids = Spool(chain(map(detector.project, whole), self._read(detector, rest, advance)))
        place = {row: at for at, row in enumerate([*first, *rest])}
        return grids.take(place[row] for row in rows)

    def _read(
        self, detector: PatchDetector | None, rows: np.ndarray, advance: Advance
    ) -> Iterator[torch.Tensor]:
        """The features of ascending `rows`, projected by any `detector`. Their places are noted."""
        images = self.images.take(rows)

        def work(grid: Grid) -> Grid:
            return replace(grid, values=detector.project(grid.values)) if detector else grid

        grids = readable(images, self.encoder.map(work, images.verified()), advance)
        for row, grid in zip(rows, grids, strict=True):
            self.heatmaps[row] = Heatmap(np.empty((0, 0)), grid.frame, grid.shape)
            yield grid.values
