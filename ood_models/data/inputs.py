"""Images as Python callers hold them: paths, encoded bytes, PIL images, arrays or tensors."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ood_models.data.datasets import read_path
from ood_models.data.decoding.decode import ARRAY_TAG, UnreadableImage
from ood_models.data.decoding.depth import all_integers
from ood_models.data.decoding.pillow import ORIENTATION, orientation
from ood_models.data.imageset import Encoded, ImageSet
from ood_models.data.packs import pack_encoded
from ood_models.errors import UserError

One = str | PathLike[str] | bytes | Image.Image | np.ndarray | torch.Tensor
Images = One | ImageSet | Iterable[One]
SHAPES = "an array must be (height, width[, channels]) or (channels, height, width)"


def separate_images(images: Images) -> list[Any]:
    """Split a caller's input into a list of images, paths and `ImageSet`s.

    An array or tensor is one image if it is (height, width), (height, width, 1, 3 or 4) or
    (1 or 3, height, width). Otherwise it is a batch along its first axis.
    """
    if isinstance(images, str | PathLike | bytes | Image.Image | ImageSet):
        return [images]
    if not isinstance(images, np.ndarray | torch.Tensor):
        return list(images)
    array = _as_array(images)
    if array.dtype.kind in "OUS":
        return list(array)
    if not 2 <= array.ndim <= 4:
        raise UserError(f"Shape {array.shape} is no image or batch of images: {SHAPES}.")
    if array.ndim == 2 and _looks_like_embeddings(array):
        raise UserError(
            f"An array of shape {array.shape} looks like embeddings, and images are needed. "
            f"If it is one grey image, give it the shape {(*array.shape, 1)}."
        )
    one = array.ndim == 2 or (
        array.ndim == 3 and (array.shape[2] in (1, 3, 4) or len(array) in (1, 3))
    )
    return [array] if one else list(array)


def encoded_images(images: Images) -> tuple[list[str], Iterator[Encoded]]:
    """Each image's name, and an iterator over their bytes. Folders and lists are expanded."""
    names: list[str] = []
    parts: list[Iterable[Encoded]] = []
    for position, item in enumerate(separate_images(images)):
        if isinstance(item, str | PathLike):
            item = read_path(Path(item))
        if isinstance(item, ImageSet):
            names.extend(item.ids)
            parts.append(item.encoded())
        else:
            names.append(f"image {position}")
            parts.append(map(encode, [item]))
    return names, chain(*parts)


def image_set(images: Images, store: str) -> ImageSet:
    """The input as an `ImageSet`. One path is read in place; others are copied into `store`."""
    if isinstance(images, str | PathLike):
        return read_path(Path(images))
    if isinstance(images, ImageSet):
        return images
    names, encoded = encoded_images(images)
    return replace(pack_encoded(encoded, store), ids=np.array(names, dtype=object))


def encode(image: bytes | Image.Image | np.ndarray | torch.Tensor) -> Encoded:
    """Encode an in-memory image as uncompressed TIFF. Bytes pass through unchanged.

    TIFF holds every bit depth, so in-memory images go through the same decoder as files.
    """
    if isinstance(image, bytes):
        return image
    try:
        if not isinstance(image, Image.Image):
            pixels = _channels_last(_as_array(image))
            if pixels.dtype not in (np.uint8, bool):
                return _deep_tiff(pixels)
            image = Image.fromarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
        if image.mode == "P" or ("transparency" in image.info and image.mode[0] not in "IF"):
            image = image.convert("RGBA")
        upright = Image.Exif()
        upright[ORIENTATION] = orientation(image) or 1
        image.save(out := io.BytesIO(), "TIFF", compression="raw", exif=upright)
    except (OSError, ValueError, TypeError) as error:
        return UnreadableImage(str(error))
    return out.getvalue()


def _as_array(image: Any) -> np.ndarray:
    if isinstance(image, torch.Tensor):
        return (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
    return np.asarray(image)


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    """One image as (height, width) or (height, width, 3 or 4)."""
    shape = pixels.shape
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"{SHAPES}, not {shape}")
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"an array must hold real numbers, not {pixels.dtype}")
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _deep_tiff(pixels: np.ndarray) -> bytes:
    """Encode (height, width[, channels]) pixels as a TIFF that keeps their dtype."""
    import tifffile

    colours = "rgb" if pixels.ndim == 3 else "minisblack"
    tifffile.imwrite(out := io.BytesIO(), pixels, photometric=colours, software=ARRAY_TAG)
    return out.getvalue()


def _looks_like_embeddings(array: np.ndarray) -> bool:
    """Whether a 2-D array holds fractions around or just above zero, in unrelated columns.

    In a picture, neighbouring columns are more alike than distant ones. One of noise alone
    passes as a picture if it is square, or lies in 0..1 with a picture's proportions.
    """
    short, long = sorted(array.shape)
    if array.dtype.kind != "f" or short in (0, long) or all_integers(array):
        return False
    values = array.astype(float)
    low, high = values.min(), values.max()
    if low > 0.05 * high or (low >= 0 and high <= 1 and long < 2 * short):
        return False
    near, far = (np.abs(values - np.roll(values, by, 1)).mean() for by in (1, array.shape[1] // 3))
    return bool(near > 0.8 * far)
