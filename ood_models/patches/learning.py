"""Fitting a patch detector to normal images, and mapping each of them as if it were unseen."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

import numpy as np
import torch

from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError
from ood_models.features.neighbours import beyond_fence, most_strays
from ood_models.patches.base import EVERY_FOLD, PatchDetector
from ood_models.patches.grids import Grid, GridEncoder
from ood_models.patches.heatmap import Heatmap
from ood_models.patches.spool import Spool
from ood_models.progress import Advance

T = TypeVar("T")
MOST_PATCHES, FEWEST_IMAGES = 300_000, 30  # to fit on; the second wins where views are large
PROJECTION_PATCHES = 12_000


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

    def sample(self, rows: np.ndarray) -> np.ndarray:
        """As many of the first `rows` as a detector is fitted on."""
        return rows[: max(FEWEST_IMAGES, MOST_PATCHES // math.prod(self.encoder.usual_grid))]

    def fit(
        self, detector: PatchDetector, rows: np.ndarray, tpr: float | None, advance: Advance
    ) -> np.ndarray:
        """Fit on `rows` and map them. With `tpr`, strays are left out, and their rows returned."""
        grids = self._projected(detector, rows, advance)
        self._cross_fit(detector, grids, rows)
        scores = np.array([self.heatmaps[row].score for row in rows])
        stray = beyond_fence(scores, most_strays(len(rows), tpr) if tpr else 0)
        if stray.any():
            self._cross_fit(detector, grids.take(np.flatnonzero(~stray)), rows[~stray])
            for row, grid in zip(rows[stray], grids.take(np.flatnonzero(stray)), strict=True):
                self._set(row, self._without(row).score(grid))
        return rows[stray]

    def map(self, rows: np.ndarray, advance: Advance) -> None:
        """Map further rows, each with the detector that has seen nothing of its fold."""
        rows = np.sort(rows)
        for row, grid in zip(rows, self._read(self.fitted[EVERY_FOLD], rows, advance), strict=True):
            self._set(row, self._without(row).score(grid))

    def _without(self, row: int) -> PatchDetector:
        return self.fitted.get(self.folds[row], self.fitted[EVERY_FOLD])

    def _set(self, row: int, scores: np.ndarray) -> None:
        self.heatmaps[row] = replace(self.heatmaps[row], cells=self.encoder.view.faded(scores))

    def _cross_fit(self, detector: PatchDetector, grids: Spool, rows: np.ndarray) -> None:
        folds, usual = self.folds[rows].tolist(), self.encoder.usual_grid
        self.fitted, scores = detector.cross_fit(grids, folds, usual, self.seed)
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
