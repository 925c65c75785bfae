"""Overlapping tiles, through which a network of one input size sees an image of any size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

STEP = 7 / 8  # from one tile to the next, as a share of a tile
SQUEEZE = 0.2  # An image that overruns its tiles by less than this share of a step is squeezed.


def tile_count(length: float, step: float = STEP) -> int:
    """How many tiles cover a `length`, which is measured in tiles."""
    return max(1, math.ceil((length - 1) / step + 1 - SQUEEZE))


@dataclass(frozen=True)
class Tiling:
    """For a network that turns `size` × `size` pixels into `cells` × `cells` patch features."""

    size: int
    cells: int

    @property
    def step(self) -> int:
        """The cells from one tile to the next."""
        return max(1, min(int(STEP * self.cells), self.cells - 1))

    def grid(self, shape: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns of cells for a view of about this height and width."""
        rows, columns = (
            min(max(self.cells, round(n * self.cells / self.size)), self._covered(n / self.size))
            for n in shape
        )
        return rows, columns

    def _covered(self, length: float) -> int:
        """How many cells the tiles for this length can span."""
        return self.cells + self.step * (tile_count(length, self.step / self.cells) - 1)

    def pixels(self, cells: int) -> int:
        """How many pixels this many cells span."""
        return cells * self.size // self.cells

    def _starts(self, length: int) -> list[int]:
        """The first cells of evenly spread tiles along a side of `length` cells."""
        count = math.ceil((length - self.cells) / self.step) + 1
        return np.linspace(0, length - self.cells, count).round().astype(int).tolist()

    def features(
        self,
        view: torch.Tensor,
        grid: tuple[int, int],
        run: Callable[[torch.Tensor], torch.Tensor],
        batch_size: int,
    ) -> torch.Tensor:
        """(rows, columns, d) features of a (3, H, W) view. `run` gives (N, cells, cells, d).

        Where tiles overlap, each counts by its distance from its own edge, which leaves no seam.
        """
        corners = list(product(*map(self._starts, grid)))
        ramp = torch.arange(self.cells) + 0.5
        ramp = torch.minimum(ramp, ramp.flip(0))
        total, tent = None, (ramp[:, None] * ramp)[..., None]
        weights = torch.zeros(*grid, 1)
        for first in range(0, len(corners), batch_size):
            batch = corners[first : first + batch_size]
            tiles = [
                view.narrow(1, self.pixels(y), self.size).narrow(2, self.pixels(x), self.size)
                for y, x in batch
            ]
            found = run(torch.stack(tiles))
            total = found.new_zeros(*grid, found.shape[-1]) if total is None else total
            for (y, x), each in zip(batch, found * tent.to(found), strict=True):
                total[y : y + self.cells, x : x + self.cells] += each
                weights[y : y + self.cells, x : x + self.cells] += tent
        assert total is not None
        return total.div_(weights.to(total))
