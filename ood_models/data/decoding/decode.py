"""The one decoder: encoded bytes of any supported kind to upright 8-bit RGB.

tifffile, pydicom and imagecodecs are imported only when a file needs them.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from ood_models.data.decoding import pillow
from ood_models.data.decoding.depth import PixelRange, Raster, format_1_to_uint8
from ood_models.data.decoding.pillow import FORMATS
from ood_models.data.decoding.unreadable import (
    MAX_BYTES,
    TOO_MANY_BYTES,
    TOO_MANY_PIXELS,
    UnreadableImage,
)

# Formats that we cannot decode are here too, so that they are reported instead of passed over.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".jp2", ".j2k", ".jpx", ".qoi", ".psd", ".dds"),
    *(".pcx", ".tga", ".dcm", ".dicom", ".ima"),
    *(".heic", ".heif", ".jxl", ".svg", ".dng", ".cr2", ".nef", ".exr"),
}
TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
# Without its preamble, DICOM starts with a low element of group 2 or 8, and its type or length.
DICOM = re.compile(rb".{128}DICM|[\2\x08]\0[\0-\x18]\0(UL|OB|UI|CS|DA|.\0\0\0)", re.DOTALL)
WEBP_OR_HEIF = re.compile(rb"RIFF....WEBP|....ftyp(avif|avis|mif1|heic|heix)", re.DOTALL)
SIGNATURE_BYTES = 132
HEADER_BYTES = 16 << 20
SMALL_FILE = 64 << 20
Encoded = bytes | UnreadableImage  # An image file's content, or why there is none.
ARRAY_TAG = "MOOD array"  # The Software tag of a TIFF that holds a caller's array.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(
    data: Encoded, needed_side: int | None = None, pixel_range: PixelRange | None = None
) -> np.ndarray:
    """Decode to a (height, width, 3) uint8 array. Transparency is laid over white.

    With `needed_side`, a large JPEG is decoded at a reduced scale that still leaves twice that
    many pixels a side, which is several times faster and invisible after resizing.

    8-bit pixels are taken as they are. For all others `pixel_range` gives the values that become
    black and white, or is `BY_SAMPLE_TYPE`. None is the rule of detectors saved in format 1.

    Raises `UnreadableImage` if `data` cannot be decoded, or is such an error itself.
    """
    with _as_unreadable():
        image, orientation = _load(data, needed_side, format_1=pixel_range is None)
        if isinstance(image, Raster):
            pixels = image.to_uint8(pixel_range)
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if orientation in UPRIGHT:
            image = image.transpose(UPRIGHT[orientation])
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def deep_pixels(data: Encoded) -> Raster | None:
    """The pixels of an image that is not 8-bit, else None, usually from the header alone."""
    with _as_unreadable():
        image = _load(data, header_only=True)[0]
    return image if isinstance(image, Raster) and image.values.dtype != np.uint8 else None


def png(pixels: np.ndarray) -> bytes:
    """Encode (height, width[, channels]) uint8 pixels as PNG."""
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def is_image(path: Path) -> bool:
    """Whether a file starts with an image's signature, whatever its name. DICOMDIR is excluded."""
    try:
        with _as_unreadable(), path.open("rb") as file:
            start = file.read(SIGNATURE_BYTES)
            if TIFF.match(start) or WEBP_OR_HEIF.match(start):
                return True
            if DICOM.match(start):
                return path.name.upper() != "DICOMDIR"
            # Other data can pass for the last two formats, and AVIF would be read whole.
            Image.open(file, formats=[name for name in FORMATS[:-2] if name != "AVIF"]).close()
    except UnreadableImage as reason:
        return str(reason) == TOO_MANY_PIXELS
    return True


def read_file(path: str | Path) -> Encoded:
    """A file's bytes, or why they cannot be used.

    A large file's header is checked first. Of a long stack of frames, only enough is read to
    hold the first.
    """
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return file.read() if size <= SMALL_FILE else _read_large(file, size)
    except OSError as error:
        return UnreadableImage(f"cannot be opened: {error.strerror}")
    except UnreadableImage as reason:
        return UnreadableImage(str(reason))  # Without the traceback, which holds what was read.


def _read_large(file: IO[bytes], size: int) -> bytes:
    """Check a large file's header, then read only a prefix if that holds the first frame."""

    def first(count: int) -> bytes:
        file.seek(0)
        return file.read(count)

    start = first(HEADER_BYTES)
    if not WEBP_OR_HEIF.match(start):  # Pillow opens these only when they are whole.
        with _as_unreadable():
            file.seek(0)
            reader = _format_reader(start)
            pixels = reader.pixel_count(file) if reader else _area(pillow.open_header(start))
        enough = HEADER_BYTES + 32 * pixels  # Four channels of float64.
        if enough < min(size, MAX_BYTES):
            with suppress(UnreadableImage), _as_unreadable():
                if _area(_load(start := first(enough))[0]) == pixels:
                    return start
    if size > MAX_BYTES:
        raise UnreadableImage(TOO_MANY_BYTES)
    return first(size)


def _area(image: Image.Image | Raster) -> int:
    return image.values[..., 0].size if isinstance(image, Raster) else image.width * image.height


def _format_reader(data: bytes) -> ModuleType | None:
    """The `dicom` or `tiff` module if the bytes are of that format, else None."""
    name = "dicom" if DICOM.match(data) else "tiff" if TIFF.match(data) else None
    return import_module(f"ood_models.data.decoding.{name}") if name else None


def _load(
    data: Encoded, needed_side: int | None = None, format_1: bool = False, header_only: bool = False
) -> tuple[Image.Image | Raster, Any]:
    """Decode to (pixels, EXIF orientation), with Pillow wherever it reads the format correctly.

    `format_1` decodes as detectors saved in format 1 expect. With `header_only`, an ordinary 8-bit
    image is opened but not decoded.
    """
    if isinstance(data, UnreadableImage):
        raise data
    if not data:
        raise UnreadableImage("empty file")
    try:
        # A DICOM file's preamble may be a TIFF header.
        if format_1 or not DICOM.match(data):
            image: Any = pillow.open_header(data)
            is_tiff = image.format == "TIFF"
            if format_1 and not (is_tiff and image.tag_v2.get(pillow.SOFTWARE) == ARRAY_TAG):
                if image.mode[0] in "IF":
                    dtype = "u2" if image.format == "PPM" and image.mode == "I" else None
                    deep = format_1_to_uint8(np.asarray(image, dtype))
                    return Image.fromarray(deep), pillow.orientation(image)
                return _load_pixels(image, needed_side)
            if not is_tiff or pillow.is_plain_tiff(image):
                if raster := pillow.deep_raster(image, data):
                    return raster, pillow.orientation(image)
                return (image, None) if header_only else _load_pixels(image, needed_side)
    except (MemoryError, Image.DecompressionBombError):
        raise
    except Exception:
        if data.startswith(pillow.PNG) and (bare := pillow.strip_png(data)) != data:
            return _load(bare, needed_side, format_1, header_only)
        if not _format_reader(data):
            raise
    reader: Any = _format_reader(data)
    return reader.read(io.BytesIO(data))


def _load_pixels(image: Image.Image, needed_side: int | None) -> tuple[Image.Image, Any]:
    """Decode an opened image, a large JPEG at reduced scale. Also returns its orientation."""
    if needed_side:
        image.draft("RGB", (2 * needed_side, 2 * needed_side))
    image.load()  # This turns a TIFF upright, and drops its tag.
    return image, pillow.orientation(image)


@contextmanager
def _as_unreadable() -> Iterator[None]:
    """Turn whatever a decoding library raises into an `UnreadableImage`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise UnreadableImage(
            "not a readable image (JPEG, PNG, WebP, AVIF, TIFF, DICOM, BMP, GIF and others are)"
        ) from None
    except (UnreadableImage, MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:  # They raise many types for a damaged file.
        raise UnreadableImage(f"damaged image: {' '.join(str(error).split())}") from error
