"""Near-copies found from thumbnails, for the splits that are made before there are features."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
from PIL import Image

from ood_models.batching import prefetch_map
from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.decoding.depth import PixelRange
from ood_models.data.decoding.pixel_range import learn_range
from ood_models.data.imageset import Encoded, ImageSet, digest
from ood_models.features.embeddings import Features
from ood_models.features.neighbours import near_copies
from ood_models.storage.artifact import make_key
from ood_models.storage.spill import empty_matrix

SIDE, THREADS = 12, 4
STRICTNESS = 1.5  # Unrelated thumbnails lie closer together than unrelated features.
FEWEST_LINKED, LEAST_SHARE = 6, 0.05  # Fewer are chance, or too few to move a threshold.
_found: dict[str, np.ndarray] = {}


def lookalikes(*sets: ImageSet) -> np.ndarray:
    """A number for each image of the sets in turn, shared by near-copies."""
    key = make_key([images.digests.tolist() for images in sets])
    if key not in _found:  # Each seed splits the same images again.
        _found[key] = _search(sets)
    return _found[key]


def _search(sets: Sequence[ImageSet]) -> np.ndarray:
    count, pixel_range = sum(map(len, sets)), learn_range(sets[0])
    rows = empty_matrix(count, 3 * SIDE**2)
    with ThreadPoolExecutor(THREADS) as pool:
        encoded = chain.from_iterable(images.encoded() for images in sets)
        sketches = prefetch_map(pool, lambda data: _sketch(data, pixel_range), encoded, 2 * THREADS)
        for row, sketch in enumerate(sketches):
            rows[np.array([row])] = sketch[None]
    numbers = near_copies(Features(rows, np.zeros(count, int)), STRICTNESS)
    linked = np.sum(np.bincount(numbers)[numbers] > 1)
    return numbers if linked >= max(FEWEST_LINKED, LEAST_SHARE * count) else np.arange(count)


def _sketch(data: Encoded, pixel_range: PixelRange) -> np.ndarray:
    """A thumbnail as a vector that a mirror image shares. An unreadable image gets a random one."""
    try:
        image = Image.fromarray(decode(data if isinstance(data, bytes) else b"", SIDE, pixel_range))
    except UnreadableImage:
        return np.random.default_rng(int(digest(data), 16)).normal(size=3 * SIDE**2).astype("f4")
    pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32) - 127.5
    left, right = pixels[:, : SIDE // 2], pixels[:, : SIDE // 2 - 1 : -1]
    return np.concatenate([left + right, np.abs(left - right)], axis=None)
