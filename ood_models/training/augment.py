"""Augmentation of whole batches, on the device that holds them."""

import math

import torch
from torch.nn import functional
from torchvision.transforms.v2.functional import rgb_to_grayscale

from ood_models.networks.preprocessing import Preprocessing
from ood_models.settings.recipes import Augmentation

SHIFT = 4 / 32
SMALLEST_AREA, WIDEST = 0.08, 4 / 3
JITTER = 0.4


def augment(squares: torch.Tensor, kind: Augmentation, wanted: Preprocessing) -> torch.Tensor:
    """(N, 3, side, side) uint8 to (N, 3, size, size) floats from 0 to 255.

    `shift` is a flip and the pad-4 crop of CIFAR recipes, scaled to the size. `resized-crop` is
    BEiT's random resized crop, flip and colour jitter. `none` gives what extraction would.
    """
    images = wanted.scale(squares, wanted.scaled_side)
    if kind == "none":
        return wanted.centre(images).float()
    count, device = len(images), images.device
    if kind == "shift":
        images, most = wanted.centre(images), round(SHIFT * wanted.size)
        extent = torch.ones(count, 2, device=device)
        centre = torch.randint(-most, most + 1, (count, 2), device=device) * (2 / wanted.size)
    else:
        area = torch.empty(count, 1, device=device).uniform_(SMALLEST_AREA, 1)
        stretch = torch.empty_like(area).uniform_(-math.log(WIDEST), math.log(WIDEST)).exp()
        extent = torch.cat([area * stretch, area / stretch], 1).sqrt().clamp(max=1)
        centre = (1 - extent) * torch.empty_like(extent).uniform_(-1, 1)
    extent[:, 0] *= torch.randint(2, (count,), device=device) * 2 - 1
    views = torch.cat([torch.diag_embed(extent), centre[..., None]], 2)
    grid = functional.affine_grid(views, [count, 3, wanted.size, wanted.size], align_corners=False)
    mode, outside = ("nearest", "zeros") if kind == "shift" else ("bilinear", "border")
    images = functional.grid_sample(images.float(), grid, mode, outside, align_corners=False)
    return images if kind == "shift" else _jitter(images)


def _jitter(images: torch.Tensor) -> torch.Tensor:
    """Vary each image's brightness, contrast and saturation."""
    factors = images.new_empty(3, len(images), 1, 1, 1).uniform_(1 - JITTER, 1 + JITTER)
    brightness, contrast, saturation = factors
    images = (images * brightness).clamp_(0, 255)
    images = torch.lerp(rgb_to_grayscale(images).mean((2, 3), keepdim=True), images, contrast)
    return torch.lerp(rgb_to_grayscale(images), images, saturation).clamp_(0, 255)
