"""The size and the part of each image in which patches are scored, chosen from normal images."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from ood_models.batching import evenly_spaced
from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.imageset import ImageSet
from ood_models.networks.preprocessing import Preprocessing
from ood_models.patches import pose
from ood_models.patches.tiles import STEP, tile_count

SAMPLE_SIZE = 24
FEWEST_TILES, MOST_ENLARGED = 3, 2
USUAL_PIXELS, MOST_PIXELS = 1_500_000, 8_000_000  # of a view that we choose, and of any view
SAME_ASPECT = 1.05  # An image this near to the usual aspect ratio is given just that one.


@dataclass(frozen=True)
class Sample:
    """A few normal images: (N, 2) heights and widths, and their thumbnails."""

    shapes: np.ndarray
    thumbnails: list[torch.Tensor]

    @classmethod
    def of(cls, images: ImageSet, steps: Preprocessing) -> Self:
        """Chosen by content, so that the files' order does not matter. It may be empty."""
        rows = np.argsort(images.digests)[evenly_spaced(len(images), SAMPLE_SIZE)]
        shapes, thumbnails = [], []
        for data in images.take(np.sort(rows)).encoded():
            with suppress(UnreadableImage):
                pixels = decode(data, None, steps.pixel_range)
                shapes.append(pixels.shape[:2])
                thumbnails.append(pose.thumbnail(torch.from_numpy(pixels).permute(2, 0, 1)))
        return cls(np.array(shapes).reshape(-1, 2), thumbnails)


@dataclass(frozen=True)
class View:
    """Each image is scaled to the short side `side`, and keeps its shape.

    `aspect` is the usual width over height. With a `window`, the view is of the part in each
    image, turned to lie along it.
    """

    side: int
    aspect: float
    window: pose.Window | None = None

    @classmethod
    def choose(
        cls, sample: Sample, tile: int, most_reduced: float, side: int | None, align: bool | None
    ) -> Self:
        """The view for these images. `side` and `align` are the user's, or None to be chosen.

        The side is that of the fewest `tile`-pixel tiles which reduce the image by no more than
        `most_reduced`.
        """
        heights, widths = sample.shapes.T
        short, aspect = np.median(sample.shapes.min(axis=1)), np.median(widths / heights)
        window = pose.usual_window(sample.thumbnails)
        if align is None:
            align = pose.aligning_helps(sample.thumbnails, window)
        if align:
            width, height = window[2] - window[0], window[3] - window[1]
            short, aspect = short * min(width, height), width / height
        length, chosen = max(aspect, 1 / aspect), tile
        while (larger := chosen + round(STEP * tile)) <= MOST_ENLARGED * short:
            tiles = tile_count(chosen / tile) * tile_count(length * chosen / tile)
            enough = tiles >= FEWEST_TILES and chosen * most_reduced >= short
            if enough or length * larger**2 > USUAL_PIXELS:
                break
            chosen = larger
        return cls(max(side or chosen, tile), round(float(aspect), 3), window if align else None)

    def shape(self, aspect: float | None = None) -> tuple[int, int]:
        """The view's height and width, for an image of this aspect ratio or of the usual one."""
        if aspect is None or self.window or 1 / SAME_ASPECT < aspect / self.aspect < SAME_ASPECT:
            aspect = self.aspect
        long = max(self.side, min(self.side * max(aspect, 1 / aspect), MOST_PIXELS / self.side))
        return (self.side, round(long)) if aspect >= 1 else (round(long), self.side)

    def render(self, pixels: np.ndarray, shape: list[int]) -> tuple[torch.Tensor, np.ndarray]:
        """(H, W, 3) pixels as a (3, *shape) view, and the `pose.frame` that the view fills."""
        image, bicubic = torch.from_numpy(pixels).permute(2, 0, 1), InterpolationMode.BICUBIC
        if not self.window:
            return transforms.resize(image, shape, bicubic), np.eye(2, 3)
        frame = pose.frame(pose.thumbnail(image), self.window)
        scale = shape[1] / (self.window[2] - self.window[0]) / min(pixels.shape[:2])
        if scale < 1:  # Sampling alone would alias.
            image = transforms.resize(image, [round(scale * n) for n in pixels.shape[:2]], bicubic)
        return pose.cut(image.float(), frame, shape), frame

    def faded(self, cells: np.ndarray) -> np.ndarray:
        """(rows, columns) scores, falling to 0 across a window's margin, which is only context."""
        if not self.window:
            return cells
        margin = max(cells.shape) * pose.MARGIN / (1 + 2 * pose.MARGIN)
        ramps = (np.arange(count, dtype=np.float32) + 0.5 for count in cells.shape)
        down, across = ((np.minimum(each, each[::-1]) / margin).clip(0, 1) for each in ramps)
        return cells * np.outer(down, across)

    def __str__(self) -> str:
        height, width = self.shape()
        aligned = ", with each part turned to lie the same way" if self.window else ""
        return f"{width} × {height} px{aligned}"
