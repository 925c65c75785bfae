"""Finding a part on a plain background, so that parts which lie at any angle can be compared."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional
from torchvision.transforms.v2 import functional as transforms

THUMBNAIL_SIDE, COMPARED_SIDE = 128, 32
CONTRAST = 0.4  # The part is what differs from the background by this share of the most.
MARGIN = 0.08  # around the part, as a share of its length
GAIN = 0.5  # Aligning must cut the differences between images to this share.

Window = tuple[float, float, float, float]
"""Left, top, right and bottom in a part's own axes, as shares of the image's short side."""


def thumbnail(image: torch.Tensor) -> torch.Tensor:
    """A small float copy of a (3, H, W) image, with its aspect ratio."""
    scale = THUMBNAIL_SIDE / max(image.shape[1:])
    return transforms.resize(image, [max(2, round(scale * n)) for n in image.shape[1:]]).float()


def _part(small: torch.Tensor) -> np.ndarray:
    """(N, 2) x and y of the pixels that stand out from the border, in units of the short side."""
    pixels = small.numpy()
    border = np.hstack([pixels[:, 0], pixels[:, -1], pixels[:, :, 0], pixels[:, :, -1]])
    contrast = np.linalg.norm(pixels - np.median(border, axis=1)[:, None, None], axis=0)
    found = np.argwhere(contrast >= CONTRAST * np.quantile(contrast, 0.99))
    return (found[:, ::-1] + 0.5) / min(contrast.shape)


def _axes(points: np.ndarray) -> np.ndarray:
    """The (3, 3) rigid map from the points' own axes: x along their length, to the thin end."""
    centre = points.mean(axis=0)
    offsets = points - centre
    x, y = along = np.linalg.eigh(offsets.T @ offsets)[1][:, -1]
    if ((offsets @ along) ** 3).sum() < 0:
        x, y = -x, -y
    return np.array([[x, -y, centre[0]], [y, x, centre[1]], [0, 0, 1]])


def frame(small: torch.Tensor, window: Window) -> np.ndarray:
    """The (2, 3) affine map from shares of the part's `window` to shares of the image."""
    left, top, right, bottom = window
    to_axes = np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])
    sides = np.array(small.shape[:0:-1])
    return (_axes(_part(small)) @ to_axes)[:2] * (sides.min() / sides)[:, None]


def cut(image: torch.Tensor, frame: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
    """Sample a (3, H, W) float image within a `frame`, to (3, *shape). Its edges are repeated."""
    linear, shift = frame[:, :2], frame[:, 2]
    theta = np.column_stack([linear, linear.sum(axis=1) + 2 * shift - 1])  # for -1 to 1
    grid = functional.affine_grid(torch.tensor(theta[None]).float(), [1, 3, *shape], False)
    return functional.grid_sample(image[None], grid, "bicubic", "border", False)[0].clamp_(0, 255)


def usual_window(thumbnails: Sequence[torch.Tensor]) -> Window:
    """The rectangle that the part usually fills, with a margin."""
    ends = []
    for points in map(_part, thumbnails):
        axes = _axes(points)
        own = (points - axes[:2, 2]) @ axes[:2, :2]
        ends.append([own.min(axis=0), own.max(axis=0)])
    low, high = np.median(ends, axis=0)
    margin = MARGIN * max(*(high - low), 0.1)
    return tuple(np.round([*(low - margin), *(high + margin)], 3).tolist())


def aligning_helps(thumbnails: Sequence[torch.Tensor], window: Window) -> bool:
    """Whether the images are much more alike once each is turned and cut to its part."""
    shape = [COMPARED_SIDE] * 2
    whole = [transforms.resize(each, shape) for each in thumbnails]
    parts = [cut(each, frame(each, window), [THUMBNAIL_SIDE] * 2) for each in thumbnails]
    before, after = _unlikeness(whole), _unlikeness([transforms.resize(p, shape) for p in parts])
    return after < GAIN * before and after < 1 - GAIN < 4 * before


def _unlikeness(images: Sequence[torch.Tensor]) -> float:
    """One minus the mean correlation of two images: 0 if all are alike, 1 if unrelated."""
    rows = torch.stack([(each - each.mean((1, 2), keepdim=True)).flatten() for each in images])
    return 1 - functional.normalize(rows).mean(0).square().sum().item()
