"""Images as Python callers hold them: paths, encoded bytes, PIL images or arrays."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ood_models.data.datasets import read_path
from ood_models.data.decode import UnreadableImage, eight_bit
from ood_models.data.imageset import Encoded, ImageSet

One = str | PathLike[str] | bytes | Image.Image | np.ndarray
Images = One | ImageSet | Iterable[One]
ORIENTATION = 0x0112


def listed(images: Images) -> list[Any]:
    """An array is one image if it is (height, width) or (height, width, 1, 3 or 4 channels)."""
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OUS":
        one = images.ndim == 2 or (images.ndim == 3 and images.shape[2] in (1, 3, 4))
        return [images] if one else list(images)
    if isinstance(images, str | PathLike | bytes | Image.Image | ImageSet):
        return [images]
    return list(images)


def encoded_images(images: Images) -> tuple[list[str], Iterator[Encoded]]:
    """A name for each image, and their bytes. A folder or a list stands for all that it holds."""
    names: list[str] = []
    parts: list[Iterable[Encoded]] = []
    for position, item in enumerate(listed(images)):
        if isinstance(item, str | PathLike):
            item = read_path(Path(item))
        if isinstance(item, ImageSet):
            names.extend(item.ids)
            parts.append(item.encoded())
        else:
            names.append(f"image {position}")
            parts.append(map(encode, [item]))
    return names, chain(*parts)


def encode(image: bytes | Image.Image | np.ndarray) -> Encoded:
    """As uncompressed TIFF, which holds every mode, so that the one decoder serves these too."""
    if isinstance(image, bytes):
        return image
    try:
        picture = image if isinstance(image, Image.Image) else _from_array(np.asarray(image))
        if picture.mode == "P" or "transparency" in picture.info:
            picture = picture.convert("RGBA")
        upright = Image.Exif()
        upright[ORIENTATION] = picture.getexif().get(ORIENTATION, 1)
        picture.save(out := io.BytesIO(), "TIFF", compression="raw", exif=upright)
    except (OSError, ValueError, TypeError) as error:
        return UnreadableImage(str(error))
    return out.getvalue()


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[2] not in (3, 4)):
        raise ValueError(f"an array must be (height, width[, channels]), not {pixels.shape}")
    return Image.fromarray(eight_bit(pixels))
