"""Scaling deep pixels, which are those of any sample type but uint8, to 8 bits."""

from dataclasses import dataclass

import numpy as np

from ood_models.data.decoding.unreadable import UnreadableImage

PixelRange = tuple[float, float]  # The values that become black and white.
BY_SAMPLE_TYPE: PixelRange = (0.0, 0.0)  # In place of a range, for a detector of 8-bit images.
SAMPLED_VALUES = 1 << 16
SCALED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Raster:
    """An image's pixels at their own depth. Higher values are brighter, and NaN is no data."""

    values: np.ndarray  # (height, width, 1 or 3)
    alpha: np.ndarray | None = None  # (height, width, 1)
    stated_range: PixelRange | None = None  # From the file's bit depth or display window.

    @classmethod
    def of(cls, pixels: np.ndarray, stated_range: PixelRange | None = None) -> "Raster":
        """From (height, width[, channels]), where the last of 2 or 4 channels is alpha."""
        pixels = np.atleast_3d(pixels)
        if pixels.shape[2] in (2, 4):
            return cls(pixels[..., :-1], pixels[..., -1:], stated_range)
        return cls(pixels, None, stated_range)

    def sample(self) -> np.ndarray:
        """Up to `SAMPLED_VALUES` of the finite pixel values, as float64 in ascending order."""
        values = self.values
        if values.size > SAMPLED_VALUES:  # At random, as a stride could fall in with a pattern.
            chosen = np.random.default_rng(0).integers(values.size, size=SAMPLED_VALUES)
            values = values[np.unravel_index(chosen, values.shape)]
        return np.sort(values[np.isfinite(values)].astype(float))

    def to_uint8(self, pixel_range: PixelRange | None) -> np.ndarray:
        """Scale to (height, width, 1 to 4) uint8, alpha last. `decode` explains `pixel_range`."""
        values, alpha = self.values, self.alpha
        if pixel_range is None:
            return format_1_to_uint8(values if alpha is None else np.dstack([values, alpha]))
        if values.dtype != np.uint8:
            if tuple(pixel_range) == BY_SAMPLE_TYPE:
                pixel_range = self.stated_range or (0, _guess_white(self))
            else:
                _check_scale(self.sample(), *pixel_range)
            values = _scaled(values, *pixel_range)
        return values if alpha is None else np.dstack([values, _scaled(alpha, 0, max_alpha(alpha))])


def max_alpha(alpha: np.ndarray) -> float:
    """The alpha value that means fully opaque. In 16 bits, cameras may use 4,095 or the like."""
    most = float(np.nanmax(alpha))
    whites = (255,) if alpha.dtype == np.uint8 else (1, 255, 1023, 4095, 16383, 65535)
    return next((white for white in whites if most <= white), most)


def robust_bounds(ordered: np.ndarray) -> PixelRange:
    """(low, high) of sorted values, ignoring 0.1% at each end, and at least one RGB pixel."""
    skipped = min(max(3, len(ordered) // 1000), (len(ordered) - 1) // 2)
    return float(ordered[skipped]), float(ordered[-1 - skipped])


def all_integers(values: np.ndarray) -> bool:
    return np.array_equal(values, values.round())


def format_1_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scale to uint8 as detectors saved in format 1 do: white from the dtype and the maximum."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        white = 65535
    elif pixels.dtype.kind == "f" and low >= 0 and high <= 1:
        white = 1
    elif low >= 0 and high <= 65535 and all_integers(pixels):
        white = 255 if high <= 255 else 65535
    else:
        raise _no_white_level(low, high)
    return (pixels.astype(np.float32) * (255 / white)).round().astype(np.uint8)


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map `black`..`white` linearly to uint8, clipping values outside it.

    Works a few rows at a time in float64, which keeps a narrow band of large values apart.
    """
    scaled = np.empty(values.shape, np.uint8)
    rows = max(1, SCALED_AT_ONCE // values[0].size)
    for top in range(0, len(values), rows):
        part = np.fmin(np.fmax(values[top : top + rows], black, dtype=float), white)  # NaN: black
        scaled[top : top + rows] = ((part - black) * (255 / (white - black))).round()
    return scaled


def _guess_white(raster: Raster) -> float:
    """Guess the white level: 65,535 for uint16, else 1, 255 or 65,535, allowing overshoot."""
    kind = raster.values.dtype.kind
    if kind == "u" and raster.values.itemsize == 2:
        return 65535
    if not len(sample := raster.sample()):
        raise UnreadableImage("no pixel has a value")
    low, high = robust_bounds(sample)
    whole = all_integers(sample[(low <= sample) & (sample <= high)])
    if kind == "f" and low >= -0.1 and high <= 1.1:
        return 1
    if low >= -0.1 * high and high < 1000 and (whole or high > 4):  # Normalised ones stay below 4.
        return 255
    if low >= 0 and high <= 65535 and whole:
        return 65535
    raise _no_white_level(low, high)


def _no_white_level(low: float, high: float) -> UnreadableImage:
    """The error for pixel values that fit no usual range, with advice."""
    advice = (
        "they look normalised by a mean and deviation, so pass the image from before that step"
        if low >= -4 and high <= 4
        else "scale them to 0..1, or fit the detector on images like this one"
    )
    return UnreadableImage(
        f"pixel values from {low:g} to {high:g} have no known white level; {advice}"
    )


def _check_scale(sample: np.ndarray, black: float, white: float) -> None:
    """Refuse 0..1 or normalised pixels where the range is of integer counts, and the reverse.

    A frame that is merely dark passes.
    """
    if not len(sample):
        return
    low, high = robust_bounds(sample)
    scale = max(-black, white)
    fractions = low >= -0.1 and high <= 1.1 and scale >= 32
    normalised = -4 <= low < -0.1 and high <= 4 and scale >= 255
    counts = low < high and high > 16 and np.median(sample) > 4 and scale <= 4
    if counts or ((fractions or normalised) and not all_integers(sample)):
        raise UnreadableImage(
            f"pixel values from {low:g} to {high:g} are on another scale than the detector's, "
            f"{black:g} to {white:g}; give them as the training images were"
        )
