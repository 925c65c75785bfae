"""Encoded images to grids of patch features."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.imageset import Encoded
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.patches.tiles import Tiling
from ood_models.patches.view import View

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Grid:
    """(rows, columns, d) `values` over a view, and where that lies in its image."""

    values: torch.Tensor
    frame: np.ndarray  # (2, 3): from shares of the view's width and height to the image's
    shape: tuple[int, int]  # the image's height and width


class GridEncoder:
    """Reads each image's view tile by tile. Each core works on an image of its own."""

    def __init__(self, network: Network, runtime: Runtime, view: View, readout: str) -> None:
        self.encoder, self.view = Encoder(network, runtime, readouts=[readout]), view
        self.tiling = Tiling(network.preprocessing.size, self.encoder.model.cells)

    @property
    def usual_grid(self) -> tuple[int, int]:
        """The rows and columns of an image of the usual shape."""
        return self.tiling.grid(self.view.shape())

    def map(
        self, work: Callable[[Grid], T], images: Iterable[Encoded]
    ) -> Generator[T | UnreadableImage, None, None]:
        """For each image in order, `work` on its grid, or why it has none."""

        def each(batch: list[Encoded]) -> list[T | UnreadableImage]:
            try:
                pixels = decode(batch[0], None, self.encoder.preprocessing.pixel_range)
            except UnreadableImage as reason:
                return [UnreadableImage(str(reason))]
            return [work(self._grid(pixels))]

        return self.encoder.in_parallel(each, images, 1)

    def _grid(self, pixels: np.ndarray) -> Grid:
        height, width = pixels.shape[:2]
        grid = self.tiling.grid(self.view.shape(width / height))
        view, frame = self.view.render(pixels, list(map(self.tiling.pixels, grid)))
        values = self.tiling.features(
            view, grid, lambda tiles: self.encoder.run(tiles)[0], self.encoder.batch_size
        )
        return Grid(values, frame, (height, width))
