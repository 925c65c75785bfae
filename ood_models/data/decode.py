"""The one decoder: encoded bytes of any supported kind to upright 8-bit RGB."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
# Formats that we cannot decode are here too, so that they are reported instead of passed over.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".dcm", ".dng", ".cr2", ".nef"),
    *(".dicom", ".ima"),
}
MAX_PIXELS = 120_000_000


class UnreadableImage(ValueError):
    """The message is the reason, fit to show beside the image's name."""


def is_image(path: Path) -> bool:
    """Whether the file starts as an image does, whatever its name."""
    try:
        with path.open("rb") as file:
            if file.read(132)[128:] == b"DICM":
                return True
        Image.open(path, formats=(*FORMATS, "AVIF")).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def read_file(path: str | Path) -> bytes | UnreadableImage:
    """A file's bytes, or why it cannot be read."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        return UnreadableImage(f"cannot be opened: {error.strerror}")


def decode(
    data: bytes, needed_side: int | None = None, pixel_range: tuple[float, float] | None = None
) -> np.ndarray:
    """Decode to a (height, width, 3) uint8 array. Transparency is laid over white.

    With `needed_side`, a large JPEG is decoded at a reduced scale that still leaves twice that
    many pixels a side, which is several times faster and invisible after resizing.
    """
    if not data:
        raise UnreadableImage("empty file")
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if needed_side:
                image.draft("RGB", (2 * needed_side, 2 * needed_side))
            ImageOps.exif_transpose(image, in_place=True)
            return np.array(_rgb(image))
    except Image.DecompressionBombError:
        raise UnreadableImage(f"larger than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"not a readable {'/'.join(FORMATS)} image") from None
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # Pillow's plug-ins raise many types for a damaged file.
        raise UnreadableImage(f"damaged image: {error}") from error


def png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":
        image = Image.fromarray(
            eight_bit(
                np.asarray(image, "u2" if image.format == "PPM" and image.mode == "I" else None)
            )
        )
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def eight_bit(pixels: np.ndarray) -> np.ndarray:
    """Scale deep pixels down; Pillow's own conversion clips them to white."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        white = 65535
    elif pixels.dtype.kind in "fb" and low >= 0 and high <= 1:
        white = 1
    elif low >= 0 and high <= 65535 and np.array_equal(pixels, pixels.round()):
        white = 255 if high <= 255 else 65535
    else:
        raise UnreadableImage(
            f"pixel values from {low:g} to {high:g} have no known white level; scale them to 0..1"
        )
    return (pixels.astype(np.float32) * (255 / white)).round().astype(np.uint8)
