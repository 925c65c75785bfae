"""An image's heatmap, as `View`, `Tiling`, `PatchDetector` and `Heatmap` make it."""

import math
from copy import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ood_models.features.readouts import make_readout
from ood_models.inference.patch_features import PatchFeatures
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.onnx import operations
from ood_models.onnx.operations import Size, steps
from ood_models.patches import pose
from ood_models.patches.base import BLUR
from ood_models.patches.inspector import Inspector
from ood_models.patches.tiles import SQUEEZE, Tiling
from ood_models.patches.view import MOST_PIXELS, SAME_ASPECT


class Patches(nn.Module):
    """From (3, H, W) pixels to the heatmap's cells, and to its (H, W) map."""

    def __init__(self, inspector: Inspector, network: Network) -> None:
        super().__init__()
        self.view, self.unit, self.steps = inspector.view, inspector.unit, network.preprocessing
        self.detector = copy(inspector.detector)
        self.detector.to("cpu")
        self.detector.solve = operations.solve  # type: ignore[attr-defined]
        self.lift = self.detector.state.get("lift", torch.empty(0)).tolist()
        depths, runtime = make_readout(self.detector.readout).depths, Runtime("cpu", "float32")
        self.model = PatchFeatures(network.build(), runtime, depths, self.steps.size)
        self.tiling = Tiling(self.steps.size, self.model.cells)
        self.usual = self.tiling.grid(self.view.shape())
        self.fade = torch.from_numpy(self.view.faded(np.ones(self.usual, np.float32))).float()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        if self.view.window:
            grid: list[Size] = [torch.tensor(float(n), dtype=torch.float64) for n in self.usual]
            view, frame = self._aligned(pixels, self.view.window)
        else:
            grid = self._grid(*operations.sides(pixels))
            height, width = map(self._pixels, grid)
            view, frame = operations.resize(pixels, height, width), torch.eye(2, 3)
        cells = self._scores(self._features(view, grid), grid) / self.unit
        cells = cells * self.fade if self.view.window else cells
        return cells, _in_image(cells, frame, *pixels.shape[1:])

    def _pixels(self, cells: Size) -> Tensor:
        return torch.floor(torch.as_tensor(cells) * self.tiling.size / self.tiling.cells)

    def _grid(self, height: Tensor, width: Tensor) -> list[Size]:
        """The rows and columns of cells for an image of this shape."""
        view, tiling, aspect = self.view, self.tiling, width / height
        usual = (aspect / view.aspect > 1 / SAME_ASPECT) & (aspect / view.aspect < SAME_ASPECT)
        aspect = torch.where(usual, view.aspect, aspect)
        long = (view.side * torch.maximum(aspect, 1 / aspect)).clamp(max=MOST_PIXELS / view.side)
        long = long.clamp(min=view.side).round()
        grid: list[Size] = []
        for side in (
            torch.where(is_long, long, view.side) for is_long in (aspect < 1, aspect >= 1)
        ):
            share = tiling.step / tiling.cells
            tiles = ((side / tiling.size - 1) / share + 1 - SQUEEZE).ceil().clamp(min=1)
            cells = (side * tiling.cells / tiling.size).round().clamp(min=tiling.cells)
            grid.append(torch.minimum(cells, tiling.cells + tiling.step * (tiles - 1)))
        return grid

    def _aligned(self, pixels: Tensor, window: pose.Window) -> tuple[Tensor, Tensor]:
        """The view of the part, and the (2, 3) frame that it fills."""
        sides, shape = torch.stack(operations.sides(pixels)), [*map(self.tiling.pixels, self.usual)]
        small = (sides * (pose.THUMBNAIL_SIDE / sides.max())).round().clamp(min=2)
        frame = _frame(operations.resize(pixels, small[0], small[1], "bilinear"), window)
        scale = (shape[1] / (window[2] - window[0]) / sides.min()).clamp(max=1)
        reduced = operations.resize(pixels, (scale * sides[0]).round(), (scale * sides[1]).round())
        places = 2 * _mapped(frame, *shape) - 1
        view = functional.grid_sample(reduced[None], places[None], "bicubic", "border", False)
        return view[0].clamp(0, 255), frame

    def _axis(self, length: Size) -> tuple[Tensor, Tensor]:
        """Along a side of `length` cells: the (tiles, size) pixels of tiles, and their blending."""
        cells, spare = self.tiling.cells, torch.as_tensor(length) - self.tiling.cells
        gaps = (spare / self.tiling.step).ceil()
        starts = (steps(gaps + 2)[:-1] * (spare / gaps.clamp(min=1))).round()
        places = (starts[:, None] + torch.arange(cells)).flatten()
        ramp = torch.tensor([min(n, cells - 1 - n) + 0.5 for n in range(cells)])
        blend = (steps(length)[:, None] == places) * (0 * starts[:, None].float() + ramp).flatten()
        pixels = self._pixels(starts)[:, None] + torch.arange(self.tiling.size)
        return pixels.long(), blend / blend.sum(1, keepdim=True)

    def _features(self, view: Tensor, grid: list[Size]) -> Tensor:
        """(rows, columns, d) projected features."""
        (ys, down), (xs, across) = map(self._axis, grid)
        size, cells, counts = self.tiling.size, self.tiling.cells, (ys.shape[0], xs.shape[0])
        tiles = view.index_select(1, ys.flatten()).index_select(2, xs.flatten())
        tiles = tiles.reshape(3, counts[0], size, counts[1], size).permute(1, 3, 0, 2, 4)
        found = self.detector.project(self.model(self.steps.normalise(tiles.flatten(0, 1))))
        width = found.shape[-1]
        found = found.reshape(*counts, cells, cells, width).permute(4, 0, 2, 1, 3)
        joined = found.reshape(width, counts[0] * cells, counts[1] * cells)
        return (down @ joined @ across.T).permute(1, 2, 0)

    def _scores(self, features: Tensor, grid: list[Size]) -> Tensor:
        """(rows, columns) scores of those features."""
        state = self.detector.state
        residuals = self.detector._residuals(features.flatten(0, 1)).reshape(features.shape)
        down, across = (
            operations.resampling(old, new, "bilinear", smooth=False)
            for old, new in zip(state["baseline"].shape, grid, strict=True)
        )
        scores = _blurred(self.detector._lengths(residuals) - down @ state["baseline"] @ across.T)
        if not self.lift:
            return scores
        likeness = _blurred((residuals @ state["filters"]).amax(-1))
        return torch.maximum(scores, self.lift[0] * likeness + self.lift[1])


def _blurred(cells: Tensor) -> Tensor:
    """As SciPy's Gaussian filter, with zeros outside."""
    radius = int(4 * BLUR + 0.5)
    kernel = torch.tensor([math.exp(-((n / BLUR) ** 2) / 2) for n in range(-radius, radius + 1)])
    kernel = torch.outer(kernel, kernel) / kernel.sum() ** 2
    return functional.conv2d(cells[None, None], kernel[None, None], padding=radius)[0, 0]


def _frame(small: Tensor, window: pose.Window) -> Tensor:
    """`pose.frame` of a thumbnail."""
    border = torch.cat([small[:, 0], small[:, -1], small[:, :, 0], small[:, :, -1]], 1)
    contrast = (small - operations.quantile(border, 0.5)[:, None, None]).square().sum(0).sqrt()
    part = (contrast >= pose.CONTRAST * operations.quantile(contrast.flatten(), 0.99)).float()
    sides = torch.stack(operations.sides(small)[::-1]).float()
    points = _mapped(torch.eye(2, 3), *part.shape) * (sides / sides.min())
    points, part = points.flatten(0, 1), part.flatten()
    centre = part @ points / part.sum()
    offsets = (points - centre) * part[:, None]
    moments = offsets.T @ offsets
    angle = torch.atan2(2 * moments[0, 1], moments[0, 0] - moments[1, 1]) / 2
    along = torch.stack([angle.cos(), angle.sin()])
    along = torch.where(((offsets @ along) ** 3).sum() < 0, -along, along)
    axes = torch.stack([along, torch.stack([-along[1], along[0]]), centre], 1)
    left, top, right, bottom = window
    to_axes = torch.tensor([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])
    return axes @ to_axes * (sides.min() / sides)[:, None]


def _mapped(frame: Tensor, height: int, width: int) -> Tensor:
    """(height, width, 2) where a (2, 3) frame takes each pixel's centre, given as shares."""
    ys, xs = (
        (torch.arange(n) + 0.5) / torch.scalar_tensor(n, dtype=torch.float32)
        for n in (height, width)
    )
    return xs[None, :, None] * frame[:, 0] + ys[:, None, None] * frame[:, 1] + frame[:, 2]


def _in_image(cells: Tensor, frame: Tensor, height: int, width: int) -> Tensor:
    """The cells at the image's size, and 0 outside the view."""
    (a, b), (c, d) = frame[0, :2], frame[1, :2]
    inverse = torch.stack([d, -b, -c, a]).reshape(2, 2) / (a * d - b * c)
    places = 2 * _mapped(torch.cat([inverse, -inverse @ frame[:, 2:]], 1), height, width) - 1
    sampled = functional.grid_sample(cells[None, None], places[None], "bilinear", "border", False)
    return sampled[0, 0] * (places.abs().amax(-1) <= 1)
