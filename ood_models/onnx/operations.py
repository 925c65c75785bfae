"""What ONNX lacks, from what it has. A size may be a number or a 0-d tensor."""

import torch
from torch import Tensor

Size = int | float | Tensor


def steps(count: Size) -> Tensor:
    """0, 1, … below `count`, in float64."""
    if isinstance(count, Tensor):
        count = count.long().item()
        torch._check(count >= 2)
    return torch.arange(count).double()


def sides(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The height and width of (…, H, W) pixels, as float64 tensors."""
    height, width = (torch.scalar_tensor(n, dtype=torch.float64) for n in pixels.shape[-2:])
    return height, width


def resampling(
    length: int,
    new: Size,
    kind: str,
    start: Size = 0,
    span: Size | None = None,
    smooth: bool = True,
) -> Tensor:
    """The (new, length) weights with which torchvision resizes `span` pixels from `start` on.

    `smooth` is its antialiasing.
    """
    old = torch.arange(length).double() + 0.5 - start
    span = torch.scalar_tensor(length, dtype=torch.float64) if span is None else span
    scale = torch.as_tensor(span / new)
    x = (old - ((steps(new) + 0.5) * scale)[:, None]).abs() / (scale.clamp(min=1) if smooth else 1)
    x = x.float()
    if kind == "bilinear":
        weights = (1 - x).clamp(min=0)
    else:  # Keys's cubic, with a = −1/2
        near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
        weights = torch.where(x < 1, near, far * (x < 2))
    weights = weights * ((old > 0) & (old < span))
    return weights / weights.sum(1, keepdim=True)


def as_bytes(pixels: Tensor) -> Tensor:
    """Rounded and clipped as uint8 pixels are."""
    return (pixels + 0.5).floor().clamp(0, 255)


def apply(pixels: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Resize (3, H, W) pixels with these weights, rounding after each pass as torchvision does."""
    return as_bytes(_in_16_bits(down) @ as_bytes(pixels @ _in_16_bits(across).T))


def _in_16_bits(weights: Tensor) -> Tensor:
    """Weights rounded to the fixed point that torchvision uses for uint8."""
    scale = 2 ** ((32767.5 / weights.max()).log2().ceil() - 1).clamp(max=22)
    return (weights * scale).round() / scale


def resize(pixels: Tensor, height: Size, width: Size, kind: str = "bicubic") -> Tensor:
    """(3, H, W) pixels from 0 to 255 at another size."""
    down, across = pixels.shape[1:]
    return apply(pixels, resampling(down, height, kind), resampling(across, width, kind))


def quantile(values: Tensor, share: float) -> Tensor:
    """Along the last axis, as NumPy interpolates it."""
    count = values.shape[-1]
    position = share * (torch.scalar_tensor(count, dtype=torch.float32) - 1)
    weights = (1 - (torch.arange(count) - position).abs()).clamp(min=0)
    return (values.sort(-1).values * weights).sum(-1)


def solve(matrices: Tensor, vectors: Tensor) -> Tensor:
    """(…, k) solutions of positive definite systems, by Gauss–Jordan elimination."""
    joined, size = torch.cat([matrices, vectors[..., None]], -1), vectors.shape[-1]
    for at, unit in enumerate(torch.eye(size, dtype=joined.dtype)):
        pivot = joined[..., at : at + 1, :] / joined[..., at : at + 1, at : at + 1]
        joined = joined - (joined[..., at : at + 1] - unit[:, None]) * pivot
    return joined[..., -1]
