"""How decoded images become a network's input."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as transforms


@dataclass(frozen=True)
class Preprocessing:
    """By default the whole image is scaled to `size` × `size`, so that no part of it is lost.

    With `crop`, the paper's way: the short side goes to 256/224 of `size`, then a centre crop.
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    crop: bool = False

    @property
    def scaled_side(self) -> int:
        return round(self.size * 256 / 224) if self.crop else self.size

    def resize(self, images: Iterable[np.ndarray]) -> torch.Tensor:
        """(height, width, 3) uint8 arrays of any sizes to one (N, 3, size, size) uint8 batch."""
        held = []
        for array in images:
            image = torch.from_numpy(array).permute(2, 0, 1)
            if self.crop:
                image = transforms.center_crop(image, [min(array.shape[:2])])
            # A large image shrinks at once, to bound memory. Small ones are scaled together.
            held.append(self._scale(image) if image[0].numel() > self.scaled_side**2 else image)
        runs = [self._scale(torch.stack(list(run))) for _, run in groupby(held, torch.Tensor.size)]
        return transforms.center_crop(torch.cat(runs), [self.size])

    def normalise(self, batch: torch.Tensor) -> torch.Tensor:
        """Pixels from 0 to 255 to float32 with the weights' own mean and deviation."""
        return transforms.normalize(batch.float() / 255, self.mean, self.std, inplace=True)

    def _scale(self, images: torch.Tensor) -> torch.Tensor:
        side = self.scaled_side
        return transforms.resize(images, [side, side], InterpolationMode(self.interpolation))
