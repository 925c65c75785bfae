"""TIFF files beyond plain 8-bit ones, read with tifffile as their tags describe them."""

import logging
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ood_models.data.decoding.depth import Raster, max_alpha
from ood_models.data.decoding.unreadable import UnreadableImage, check_size

CHANNELS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
PAGES_SEARCHED = 16

# It logs every odd tag. What stops an image from being read is raised, and reported once.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def pixel_count(file: IO[bytes]) -> int:
    """The pixels in the main page, from the header alone. An image past the limits is refused."""
    with tifffile.TiffFile(file) as tiff:
        page = _main_page(tiff)
        return page.imagewidth * page.imagelength


def read(file: IO[bytes]) -> tuple[Raster, Any]:
    """The first full-size page, and its EXIF orientation."""
    with tifffile.TiffFile(file) as tiff:
        page = _main_page(tiff)
        ends = np.add(page.dataoffsets, page.databytecounts)
        if not len(ends) or ends.max() > tiff.filehandle.size:
            raise UnreadableImage("damaged image: the file is truncated")
        # (separate samples, depth, height, width, interleaved samples)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], -1)
        return _to_raster(samples, page), page.tags.valueof("Orientation")


def _main_page(tiff: tifffile.TiffFile) -> Any:
    """The first page, unless that is marked as a thumbnail or a pyramid's reduced level.

    A page past the limits is refused.
    """
    page = tiff.pages.first
    if page.is_reduced:
        pages: list[Any] = [*tiff.pages[:PAGES_SEARCHED], *(page.pages or ())]
        page = max(pages, key=lambda each: each.imagewidth * each.imagelength)
    check_size(page.imagewidth * page.imagelength, page.nbytes)
    return page


def _to_raster(samples: np.ndarray, page: Any) -> Raster:
    """Convert stored (height, width, samples) to grey or RGB and any alpha, as the tags say."""
    space, bits, kind = page.photometric, page.bitspersample, samples.dtype.kind
    if "PhotometricInterpretation" not in page.tags:
        space = PHOTOMETRIC.RGB if samples.shape[2] >= 3 else PHOTOMETRIC.MINISBLACK
    if space == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG:
        space = PHOTOMETRIC.RGB  # The JPEG decoder has converted it.
    if space not in CHANNELS or kind == "c":
        what = "complex" if kind == "c" else getattr(space, "name", space)
        raise UnreadableImage(f"a TIFF of {what} pixels is not supported; export it as grey or RGB")
    values, extras = samples[..., : CHANNELS[space]], samples[..., CHANNELS[space] :]
    top = 1 if kind == "f" else -1 if kind == "i" else 2**bits - 1  # Inverting gives top - value.
    no_data = values == page.nodata if "GDAL_NODATA" in page.tags else None

    if space == PHOTOMETRIC.PALETTE:
        colours = page.colormap.T
        values = (colours >> 8 if colours.max() > 255 else colours).astype("u1")[values[..., 0]]
    elif space == PHOTOMETRIC.MINISWHITE:
        values = ~values if kind == "b" else top - values
    elif space == PHOTOMETRIC.SEPARATED:
        values = ((top - values[..., :3]) * (1 - values[..., 3:] / top)).astype(values.dtype)
    if bits < 8 and space != PHOTOMETRIC.PALETTE:
        values = (values * (255 / top)).round().astype(np.uint8)

    alpha = None
    for channel, meaning in enumerate(page.extrasamples[: extras.shape[2]]):
        if alpha is None and meaning != EXTRASAMPLE.UNSPECIFIED:
            alpha = extras[..., channel, None]
            if meaning == EXTRASAMPLE.ASSOCALPHA:  # The colours were multiplied by it.
                share = np.where(alpha > 0, alpha / max_alpha(alpha), 1)
                values = (values / share).clip(max=top if kind == "u" else None)
                values = values.astype(samples.dtype)
    if no_data is not None and values.dtype != np.uint8:
        values = np.where(no_data, np.float32("nan"), values)
    return Raster(values, alpha, (0, top) if kind == "u" and 8 < bits <= 16 else None)
