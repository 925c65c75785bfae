"""Reading files with Pillow, and at full depth where it would cut pixels to 8 bits."""

import io
import logging
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from ood_models.data.decoding.depth import Raster
from ood_models.data.decoding.unreadable import check_size

# None of these starts another program, as EPS does. TGA has no signature, so it is tried last.
FORMATS = (
    *("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM"),
    *("AVIF", "JPEG2000", "QOI", "PSD", "DDS", "PCX", "TGA"),
)
PNG = b"\x89PNG\r\n\x1a\n"
ORIENTATION = 0x0112
SUBFILE_TYPE, BITS_PER_SAMPLE, SOFTWARE, SAMPLE_FORMAT = 254, 258, 305, 339

logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # It warns of every interlaced PNG.


def open_header(data: bytes) -> ImageFile.ImageFile:
    """Open an image without decoding its pixels. One past the size limit is refused."""
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    check_size(image.width * image.height)
    return image


def orientation(image: Image.Image) -> Any:
    """The EXIF orientation, or None if there is none or the EXIF cannot be parsed."""
    with suppress(Exception):  # The parser raises many types.
        return image.getexif().get(ORIENTATION)
    return None


def is_plain_tiff(image: Any) -> bool:
    """Whether the first page has unsigned samples of up to 8 bits, and is no thumbnail."""
    tags = image.tag_v2
    unsigned = set(tags.get(SAMPLE_FORMAT, (1,))) == {1}
    return unsigned and max(tags.get(BITS_PER_SAMPLE, (1,))) <= 8 and tags.get(SUBFILE_TYPE) != 1


def deep_raster(image: ImageFile.ImageFile, data: bytes) -> Raster | None:
    """The pixels of a file with over 8 bits a sample. Other files give None, undecoded."""
    if image.format == "PNG" and data[24] == 16:
        import imagecodecs

        return Raster.of(imagecodecs.png_decode(strip_png(data)))
    if image.format == "JPEG2000":
        depth = data[data.index(b"\xff\x4f\xff\x51") + 42]  # Bits less one; 128 more if signed.
        if depth > 7:
            import imagecodecs

            stated = (0, 2 ** (depth + 1) - 1) if depth < 128 else None
            return Raster.of(imagecodecs.jpeg2k_decode(data), stated)
    if image.format == "PPM" and image.mode in ("I", "RGB"):
        codec, _, start, arguments = image.tile[0]
        white = 65535 if image.mode == "I" else 255
        if codec != "raw" and isinstance(arguments, tuple):
            white = arguments[-1]
        if white > 255:
            count = image.width * image.height * len(image.mode)
            if codec == "ppm_plain":
                values = np.array(data[start:].split()[:count]).astype(np.uint16)
            else:
                values = np.frombuffer(data, ">u2", count, start)
            return Raster.of(values.reshape(image.height, image.width, -1), (0, white))
    return Raster.of(np.asarray(image)) if image.mode[0] in "IF" else None


def strip_png(data: bytes) -> bytes:
    """A PNG without its metadata: only the chunks that its pixels need."""
    kept, start = [PNG], len(PNG)
    while start < len(data) and kept[-1][4:8] != b"IEND":
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if data[start + 4 : start + 8] in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"):
            kept.append(data[start:end])
        elif not data[start + 4 : start + 8].isalpha():
            break
        start = end
    return b"".join(kept)
