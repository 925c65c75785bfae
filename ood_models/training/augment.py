"""Augmentation of whole batches, on the device that holds them."""

import torch
from torch.nn import functional
from torchvision.transforms.v2.functional import rgb_to_grayscale

from ood_models.networks.preprocessing import Preprocessing
from ood_models.settings.recipes import Augmentation

SHIFT = 4 / 32
SMALLEST_AREAS = {"resized-crop": 0.08, "simclr": 0.08, "supcon": 0.2}
WIDEST = 4 / 3
JITTER, HUE_JITTER = 0.4, 0.1
JITTER_CHANCE, GREY_CHANCE = 0.8, 0.2
SIMCLR_DRAWS = 11


def augment(squares: torch.Tensor, kind: Augmentation, wanted: Preprocessing) -> torch.Tensor:
    """(N, 3, side, side) uint8 to (N, 3, size, size) floats from 0 to 255.

    `shift` is a flip and the pad-4 crop of CIFAR recipes, scaled to the size. `resized-crop` is
    BEiT's random resized crop, flip and colour jitter. `simclr` is that function's, and `supcon`
    the same with milder crops. `none` gives what extraction would.
    """
    images, size = wanted.scale(squares, wanted.scaled_side), wanted.size
    if kind == "none":
        return wanted.centre(images).float()
    count, device = len(images), images.device
    if kind == "shift":
        most, extent = round(SHIFT * size), torch.ones(count, 2, device=device)
        centre = torch.randint(-most, most + 1, (count, 2), device=device) * (2 / size)
        extent[:, 0] *= torch.randint(2, (count,), device=device) * 2 - 1
        return _sample(wanted.centre(images), extent, centre, size, "nearest", "zeros")
    draws, areas = torch.rand(count, SIMCLR_DRAWS, device=device), (SMALLEST_AREAS[kind], 1)
    if kind == "resized-crop":
        return _jitter(_resized_crop(images, draws[:, :5], size, areas), draws[:, 5:8])
    return simclr(images, draws, size, areas)


def simclr(
    images: torch.Tensor, draws: torch.Tensor, size: int, areas: tuple[float, float]
) -> torch.Tensor:
    """SimCLR's resized crop, flip, colour jitter and greying (Chen et al. 2020), without blur.

    `draws` are (N, SIMCLR_DRAWS) uniform numbers from 0 to 1, and decide each image's result.
    `areas` are the least and the greatest share of the image that a crop covers.
    """
    images = _resized_crop(images, draws[:, :5], size, areas)
    hue, jitters, greys = draws[:, 8:].T[..., None, None, None]
    jittered = turn_hue(_jitter(images, draws[:, 5:8]), HUE_JITTER * (2 * hue - 1))
    images = torch.where(jitters < JITTER_CHANCE, jittered, images)
    return torch.where(greys < GREY_CHANCE, rgb_to_grayscale(images), images)


def turn_hue(images: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Move each image's HSV hue by its (N, 1, 1, 1) share of the colour circle."""
    red, green, blue = images.split(1, 1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    not_red = torch.where(value == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = torch.where(value == red, green - blue, not_red) / chroma.clamp(min=1e-6) + 6 * turns
    sectors = torch.cat([(sixths + start) % 6 for start in (5, 3, 1)], 1)
    return value - chroma * sectors.minimum(4 - sectors).clamp(0, 1)


def _resized_crop(
    images: torch.Tensor, draws: torch.Tensor, size: int, areas: tuple[float, float]
) -> torch.Tensor:
    """The (N, 5) draws give each crop's area, shape, two offsets and flip."""
    area = areas[0] + (areas[1] - areas[0]) * draws[:, :1]
    stretch = WIDEST ** (2 * draws[:, 1:2] - 1)
    extent = torch.cat([area * stretch, area / stretch], 1).sqrt().clamp(max=1)
    centre = (1 - extent) * (2 * draws[:, 2:4] - 1)
    extent[:, 0] *= torch.where(draws[:, 4] < 0.5, -1, 1)
    return _sample(images, extent, centre, size, "bilinear", "border")


def _sample(
    images: torch.Tensor,
    extent: torch.Tensor,
    centre: torch.Tensor,
    size: int,
    mode: str,
    outside: str,
) -> torch.Tensor:
    """Cut a box from each image, whose sides run from −1 to 1. A negative extent mirrors it."""
    boxes = torch.cat([torch.diag_embed(extent), centre[..., None]], 2)
    grid = functional.affine_grid(boxes, [len(images), 3, size, size], align_corners=False)
    return functional.grid_sample(images.float(), grid, mode, outside, align_corners=False)


def _jitter(images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Vary each image's brightness, contrast and saturation by its three draws."""
    brightness, contrast, saturation = 1 + JITTER * (2 * draws.T[..., None, None, None] - 1)
    images = (images * brightness).clamp_(0, 255)
    images = torch.lerp(rgb_to_grayscale(images).mean((2, 3), keepdim=True), images, contrast)
    return torch.lerp(rgb_to_grayscale(images), images, saturation).clamp_(0, 255)
