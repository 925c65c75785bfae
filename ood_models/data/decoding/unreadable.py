"""The error for an image that cannot be used, and the limits on an image's size."""

MAX_PIXELS = 120_000_000
MAX_BYTES = 1 << 30
TOO_MANY_PIXELS = f"larger than the limit of {MAX_PIXELS:,} pixels"
TOO_MANY_BYTES = f"larger than the limit of {MAX_BYTES >> 30} GiB"


class UnreadableImage(ValueError):
    """An image that cannot be used. The message is the reason, to show beside its name."""


def check_size(pixels: int, decoded_bytes: int = 0) -> None:
    """Refuse an image whose header states a size past a limit."""
    if pixels > MAX_PIXELS:
        raise UnreadableImage(TOO_MANY_PIXELS)
    if decoded_bytes > MAX_BYTES:
        raise UnreadableImage(TOO_MANY_BYTES)
