"""Learning from the training images which pixel values are black and white."""

import math
from collections.abc import Iterator
from contextlib import suppress
from statistics import mode

import numpy as np

from ood_models.data.decoding.decode import UnreadableImage, deep_pixels
from ood_models.data.decoding.depth import BY_SAMPLE_TYPE, PixelRange, all_integers, robust_bounds
from ood_models.data.imageset import ImageSet

SAMPLE_SIZE = 64
FEWEST_DEEP = 3  # Among 8-bit images, fewer are strays.
FEWEST_LEVELS = 8
HEADROOM = 0.25  # On each side, as a share of the span of the training values.
# What 255 becomes when 8-bit pixels are scaled or shifted to a deeper type.
RESCALED_WHITES = (65535, 65280, 16383, 16320, 4095, 4080, 1023, 1020, 255, 1)


def estimate_pixel_range(images: ImageSet) -> PixelRange:
    """Estimate the (black, white) values with which to scale images that are not 8-bit.

    The range covers a sample of `images`, ignoring outlying pixels and images, with headroom on
    both sides. For 8-bit images it is `BY_SAMPLE_TYPE`, found from a few headers.
    """
    # Reaching a Parquet file's last row means reading it all, so only its first rows are probed.
    reach = len(images) if images.random_access else min(len(images), SAMPLE_SIZE)
    probed = np.linspace(0, reach - 1, min(reach, SAMPLE_SIZE)).astype(int)
    if all(values is None for values in _samples(images.take(probed))):
        return BY_SAMPLE_TYPE
    by_content = np.unique(images.digests, return_index=True)[1][:SAMPLE_SIZE]
    samples = list(_samples(images.take(np.sort(by_content))))
    deep = [_without_fill(values) for values in samples if values is not None]
    if not deep or len(deep) < min(FEWEST_DEEP, len(samples) / 2):
        return BY_SAMPLE_TYPE

    lows, highs = np.sort([robust_bounds(values) for values in deep], axis=0).T
    strays = min(math.ceil(len(deep) / 20), (len(deep) - 1) // 2)
    low, high = float(lows[strays]), float(highs[-1 - strays])
    white = mode(sorted(map(_rescaled_white, deep)))
    if white and low >= 0 and high <= white:
        return 0.0, float(white)
    return _with_headroom(low, high, whole=2 * sum(map(all_integers, deep)) > len(deep))


def _samples(images: ImageSet) -> Iterator[np.ndarray | None]:
    """For each readable image, a sample of its values in ascending order, or None if 8-bit."""
    for data in images.encoded():
        with suppress(UnreadableImage):
            if (raster := deep_pixels(data)) is None:
                yield None
            elif len(values := raster.sample()):
                yield values


def _without_fill(ordered: np.ndarray) -> np.ndarray:
    """Drop the lowest and the highest value, which may mark no data, as -9999 often does."""
    inner = ordered[(ordered > ordered[0]) & (ordered < ordered[-1])]
    return inner if len(np.unique(inner)) >= FEWEST_LEVELS else ordered


def _rescaled_white(ordered: np.ndarray) -> int:
    """If these are 8-bit pixels in a deeper type, the value that stands for 255. Otherwise 0."""
    low, high = robust_bounds(ordered)
    distinct = np.unique(ordered[(low <= ordered) & (ordered <= high)])
    for white in RESCALED_WHITES:
        levels = distinct * (255 / white)
        on_levels = high <= white and np.abs(levels - levels.round()).max() < 0.13
        if on_levels and len(np.unique(levels.round())) >= FEWEST_LEVELS:
            return white
    return 0


def _with_headroom(low: float, high: float, whole: bool) -> PixelRange:
    """Widen a range, and round it outwards so that a few more images seldom change it."""
    span = high - low or abs(high) or 1
    margin = max(HEADROOM * span, (255 - span) / 2 if whole else 0)  # At most a grey level a count.
    step = 2.0 ** math.floor(math.log2((span + 2 * margin) / 4))
    black = math.floor((low - margin) / step) * step
    white = math.ceil((high + margin) / step) * step
    limit = 65535.0 if whole else 1.0
    return max(black, 0.0) if low >= 0 else black, min(white, limit) if high <= limit else white
