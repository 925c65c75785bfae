"""Finding near-duplicate images from thumbnails, for splits made before there are features."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import numpy as np
from PIL import Image

from ood_models.batching import prefetch_map
from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.decoding.depth import PixelRange
from ood_models.data.decoding.pixel_range import estimate_pixel_range
from ood_models.data.imageset import Encoded, ImageSet, digest
from ood_models.features.embeddings import Features
from ood_models.features.neighbours import near_copies
from ood_models.storage.artifact import make_key
from ood_models.storage.spill import empty_matrix

SIDE, THREADS = 12, 4
STRICTNESS = 1.5  # Unrelated thumbnails lie closer together than unrelated features.
FEWEST_LINKED, LEAST_SHARE = 6, 0.05  # Fewer are chance, or too few to move a threshold.
_cache: dict[str, np.ndarray] = {}


def lookalikes(*sets: ImageSet) -> np.ndarray:
    """(N,) group numbers for the images of all `sets` in order, shared by near-copies."""
    key = make_key([images.digests.tolist() for images in sets])
    if key not in _cache:  # Each seed splits the same images again.
        _cache[key] = _search(sets)
    return _cache[key]


def thumbnails(*sets: ImageSet) -> Features:
    """Each image's thumbnail as an unlabelled feature, which is the same for a mirror image."""
    count, pixel_range = sum(map(len, sets)), estimate_pixel_range(sets[0])
    rows = empty_matrix(count, 3 * SIDE**2)
    with ThreadPoolExecutor(THREADS) as pool:
        encoded = chain.from_iterable(images.encoded() for images in sets)
        read = partial(_thumbnail, pixel_range=pixel_range)
        for row, thumbnail in enumerate(prefetch_map(pool, read, encoded, 2 * THREADS)):
            rows[np.array([row])] = thumbnail[None]
    return Features(rows, np.zeros(count, int))


def _search(sets: Sequence[ImageSet]) -> np.ndarray:
    """`lookalikes` without the cache. If too few images are linked, each is its own group."""
    count = len(numbers := near_copies(thumbnails(*sets), STRICTNESS))
    linked = np.sum(np.bincount(numbers)[numbers] > 1)
    return numbers if linked >= max(FEWEST_LINKED, LEAST_SHARE * count) else np.arange(count)


def _thumbnail(data: Encoded, pixel_range: PixelRange) -> np.ndarray:
    """A (3 * SIDE²,) thumbnail that is the same for a mirror image; random if unreadable."""
    try:
        image = Image.fromarray(decode(data, SIDE, pixel_range))
    except UnreadableImage:
        return np.random.default_rng(int(digest(data), 16)).normal(size=3 * SIDE**2).astype("f4")
    pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32) - 127.5
    left, right = pixels[:, : SIDE // 2], pixels[:, : SIDE // 2 - 1 : -1]
    return np.concatenate([left + right, np.abs(left - right)], axis=None)
