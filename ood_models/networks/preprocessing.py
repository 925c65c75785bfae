"""How decoded images become a network's input."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.decoding.depth import BY_SAMPLE_TYPE, PixelRange
from ood_models.data.imageset import Encoded

CIFAR_SIZED = 64
DCT_MIN_SIDE = 32  # Smaller images are mostly edges, beside which cosines ring.


@dataclass(frozen=True)
class Preprocessing:
    """A network's input size, resizing and normalisation.

    By default the whole image is scaled to `size` × `size`, so that no part of it is lost. With
    `crop`, the papers' way: the short side goes to 256/224 of `size`, or just to `size` for a
    CIFAR-sized network, then a centre crop.

    The interpolation `dct` enlarges CIFAR-sized images by their cosine series, which leaves no
    trace of the pixel grid. It is bicubic for all others.
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    crop: bool = False
    width: int | None = None  # for a classifier whose input is not square; `size` is its height
    channels: int = 3
    # Black and white in deep images; None in format 1.
    pixel_range: PixelRange | None = BY_SAMPLE_TYPE

    @property
    def shape(self) -> tuple[int, int]:
        """The input's height and width."""
        return self.size, self.width or self.size

    @property
    def sides(self) -> int | str:
        """The input's size as --image-size takes it."""
        return f"{self.size}x{self.width}" if self.width else self.size

    @property
    def has_own_range(self) -> bool:
        """Whether a range was learned from images that are deeper than 8 bits."""
        return self.pixel_range not in (None, BY_SAMPLE_TYPE)

    @property
    def identity(self) -> dict[str, Any]:
        """The fields for a cache key. Unused options stay out, so adding one changes no key."""
        unused = {"width": None, "channels": 3, "pixel_range": self.pixel_range}
        if self.has_own_range:
            del unused["pixel_range"]
        return {k: v for k, v in asdict(self).items() if (k, v) not in unused.items()}

    @property
    def notes(self) -> list[str]:
        """A message for the user about the learned pixel range, if there is one."""
        if not (self.pixel_range and self.has_own_range):
            return []
        black, white = self.pixel_range
        return [f"Pixel values from {black:g} to {white:g} are read as black to white."]

    def for_grey(self) -> Self:
        """A copy for a network that takes one channel."""
        return replace(self, channels=1, mean=self.mean[:1], std=self.std[:1])

    @property
    def scaled_side(self) -> int:
        """The height to which images are scaled before the centre crop."""
        return round(self.size * 256 / 224) if self.crop and self.size > CIFAR_SIZED else self.size

    def read(
        self, images: Iterable[Encoded], side: int | None = None
    ) -> tuple[torch.Tensor, dict[int, UnreadableImage]]:
        """Decode and resize images to a uint8 batch as `squares` does, by default at `scaled_side`.

        Also returns the error of each unreadable image by its position. Those images are black.
        """
        failures: dict[int, UnreadableImage] = {}

        def decoded() -> Iterator[np.ndarray]:
            for position, image in enumerate(images):
                try:
                    yield decode(image, max(self.shape_at(self.scaled_side)), self.pixel_range)
                except UnreadableImage as reason:
                    failures[position] = UnreadableImage(str(reason))
                    yield np.zeros((1, 1, 3), np.uint8)

        return self.squares(decoded(), side or self.scaled_side), failures

    def squares(self, images: Iterable[np.ndarray], side: int) -> torch.Tensor:
        """Resize (H, W, 3) uint8 arrays of any sizes to one (N, 3, side, side) uint8 batch.

        If `width` is set, `side` is the batch's height and its width is in proportion.
        """
        held = []
        for array in images:
            image = torch.from_numpy(array).permute(2, 0, 1)
            if self.crop:
                share = min(np.divide(array.shape[:2], self.shape))
                image = transforms.center_crop(
                    image, [max(1, round(share * n)) for n in self.shape]
                )
            # A large image shrinks at once, to bound memory. Small ones are scaled together.
            held.append(self.scale(image, side) if image[0].numel() > side**2 else image)
        runs = [torch.stack(list(run)) for _, run in groupby(held, torch.Tensor.size)]
        return torch.cat([self.scale(run, side) for run in runs])

    def scale(self, images: torch.Tensor, side: int) -> torch.Tensor:
        """Resize (…, 3, H, W) uint8 images to the height `side` and the input's aspect ratio."""
        shortest, longest = sorted(images.shape[-2:])
        small = shortest >= DCT_MIN_SIDE and longest <= min(CIFAR_SIZED, side - 1)
        if self.interpolation == "dct" and small and not self.width:
            return _dct_enlarge(images, side)
        mode = InterpolationMode(self.interpolation.replace("dct", "bicubic"))
        return transforms.resize(images, self.shape_at(side), mode)

    def shape_at(self, height: int) -> list[int]:
        """[height, width] at this height and the input's aspect ratio."""
        return [round(each * height / self.size) for each in self.shape]

    def centre(self, batch: torch.Tensor) -> torch.Tensor:
        """Centre-crop an (N, 3, H, W) batch to the input's shape."""
        return transforms.center_crop(batch, list(self.shape))

    def normalise(self, batch: torch.Tensor) -> torch.Tensor:
        """Standardise (N, 3, H, W) pixels from 0 to 255, giving (N, channels, H, W) float32."""
        if self.channels == 1:
            batch = transforms.rgb_to_grayscale(batch.float())
        mean, std = (
            torch.tensor(each).to(batch.device, non_blocking=True).view(-1, 1, 1)
            for each in (self.mean, self.std)
        )
        return (batch / 255).sub_(mean).div_(std)


def _dct_enlarge(images: torch.Tensor, side: int) -> torch.Tensor:
    """Enlarge (…, H, W) uint8 images to (…, side, side) by cosine interpolation."""
    # In float32, the batch's size could decide which way a pixel is rounded.
    pixels = images.float() if images.is_mps else images.double()
    down, across = (_dct_matrix(each, side).to(pixels) for each in images.shape[-2:])
    return (down @ pixels @ across.T).round_().clamp_(0, 255).byte()


@cache
def _dct_matrix(old: int, new: int) -> torch.Tensor:
    """The (new, old) matrix that resamples `old` pixels to `new` along their cosine series."""
    at_old, at_new = (
        np.cos(np.pi * np.outer((np.arange(count) + 0.5) / count, np.arange(old)))
        for count in (old, new)
    )
    return torch.from_numpy(at_new @ np.linalg.inv(at_old))
