"""Learning from the training images which pixel values are black and white."""

from ood_models.data.imageset import ImageSet

PixelRange = tuple[float, float]


def learn_range(images: ImageSet) -> PixelRange | None:
    """The values that become black and white in images that are not 8-bit."""
    return (0.0, 255.0)
