"""The 72 geometric views of Golan and El-Yaniv (2018): a flip, two shifts, then quarter turns.

View number ((flip·3 + x)·3 + y)·4 + turns has the shifts x and y, each of none, back or forward by
a quarter of the side. So the first 4 views are the turns alone, and the first 36 have no flip.
"""

from functools import cache
from itertools import product

import torch
from torch.nn import functional

TURNS, SHIFTS, VIEWS = 4, 3, 72


def in_views(images: torch.Tensor, views: torch.Tensor) -> torch.Tensor:
    """Each of the (N, C, side, side) images in its own view, of the (N,) numbers."""
    sources = _sources(images.shape[-1], images.device)[views]
    moved = images.flatten(2).gather(2, sources[:, None].expand(-1, images.shape[1], -1))
    return moved.view(images.shape).contiguous(memory_format=torch.channels_last)


def in_first_views(images: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """All N images in view 0, then in view 1 and so on; and the (count·N,) views' numbers."""
    views = torch.arange(count, device=images.device).repeat_interleave(len(images))
    return in_views(images.repeat(count, 1, 1, 1), views), views


@cache
def _sources(side: int, device: torch.device) -> torch.Tensor:
    """(VIEWS, side²): where each pixel of a view comes from. A shift's gap is a reflection."""
    step, places = side // 4, torch.arange(side**2).view(1, side, side)
    starts, found = (step, 2 * step, 0), []
    for flip, x, y, turns in product(range(2), starts, starts, range(TURNS)):
        padded = functional.pad(places.flip(2) if flip else places, [step] * 4, "reflect")
        found.append(padded[0, y : y + side, x : x + side].rot90(turns).flatten())
    return torch.stack(found).to(device)
