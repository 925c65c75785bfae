"""Near-copies and strays among training images, found from their features in near-linear time.

Distances are Euclidean between unit-length features. Each is judged against the other distances
in the image's own class, so no constant here depends on the network or on the kind of image.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ood_models.batching import batched_indices, evenly_spaced
from ood_models.detectors.gaussian import Gaussians
from ood_models.detectors.knn import largest_products, unit_rows
from ood_models.features.embeddings import Features, l2_normalise
from ood_models.storage.spill import empty_matrix

REFERENCES = 1024  # the sample of a class against which its distances are judged
LEAF, TREES, LINKS = 2048, 3, 8
CLOSE_RATIO, WIDE_RATIO = 0.75, 0.5  # a copy's distance, over that to the eighth or the nineteenth
STRICTER = (0.75, 0.45, 0.2, 0)  # shares of those, tried in turn on groups that are too large
SHRINKAGE, WHITENING_ROWS, FEWEST_TO_COMPARE = 0.9, 8192, 8
LARGEST_GROUP_SHARE, LARGEST_GROUP_ALWAYS = 1 / 19, 4
ROUNDING = 1e-3  # Features this close are one picture in two encodings.
STRAY_MARGIN, STRAY_DEVIATIONS, FEWEST_TO_TRIM = 1.5, 4, 10


def near_copies(features: Features, strictness: float = 1.0) -> np.ndarray:
    """(N,) a number for each image, shared by re-saved, mirrored or slightly moved copies.

    Two images are linked if they are much nearer to each other than either is to its eighth
    neighbour, or to the nearest nineteenth of the images. Linked sets that grow past a nineteenth
    are modes of the data, not copies, and are linked again more strictly.
    """
    count = len(features)
    if count < FEWEST_TO_COMPARE:
        return np.arange(count)
    features = _whitened(features)
    largest = max(LARGEST_GROUP_ALWAYS, math.floor(LARGEST_GROUP_SHARE * count))
    wide = np.full(count, np.inf)
    for rows in _classes(features, FEWEST_TO_COMPARE):
        wide[rows] = _distance_to_nearest(features.take(rows), min(largest, len(rows) // 2))
    if (small := np.isinf(wide)).any():
        wide[small] = _distance_to_nearest(features, largest)[small]
    first, second, distances, close = _nearest_pairs(features, min(LINKS, largest))
    reach = np.maximum(WIDE_RATIO * wide, CLOSE_RATIO * np.minimum(close, wide)) / strictness
    ratios = distances / np.minimum(reach[first], reach[second]).clip(1e-9)
    linked = ratios < 1
    for stricter in STRICTER:
        groups = _components(count, first[linked], second[linked])
        too_large = np.bincount(groups)[groups] > largest
        linked &= ~too_large[first] | (ratios < stricter)
    linked |= distances < ROUNDING
    return _components(count, first[linked], second[linked])


def strays(features: Features, tpr: float) -> np.ndarray:
    """(N,) true for the images that lie far outside the bulk of their class.

    The distance is to the nearest 1.5·(1 − tpr) of the class, so a few alike outliers cannot vouch
    for each other, while a larger mode can. At most that share of a class is marked.
    """
    found = np.zeros(len(features), bool)
    for rows in _classes(features, FEWEST_TO_TRIM):
        most = most_strays(len(rows), tpr)
        cosines = 1 - _distance_to_nearest(features.take(rows), most) ** 2 / 2
        # The angle's tangent, since distances on a sphere crowd together near a right angle.
        found[rows] = beyond_fence(np.tan(np.arccos(cosines.clip(1e-3, 1))), most)
    return found


def most_strays(count: int, tpr: float) -> int:
    """How many of `count` images may be strays."""
    share = min(STRAY_MARGIN * (1 - tpr), 0.25)
    return math.ceil(share * count) if count >= FEWEST_TO_TRIM else 0


def beyond_fence(values: np.ndarray, most: int) -> np.ndarray:
    """(N,) true for at most `most` values, which are four robust deviations above the median."""
    deviation = 1.4826 * np.median(np.abs(values - np.median(values)))
    fence = max(np.median(values) + STRAY_DEVIATIONS * deviation, np.sort(values)[-most - 1])
    return values > fence + ROUNDING


def diversity(features: Features) -> float:
    """The usual cosine distance from an image to the nearest tenth of its class.

    It is near 0 for views of one product or of a few, and above 0.2 for everyday photographs.
    """
    classes = list(_classes(features, FEWEST_TO_TRIM)) or [np.arange(len(features))]
    # The very nearest would make a small class seem tighter than it is.
    ranks = (min(max(3, len(rows) // 10), len(rows) - 1) for rows in classes)
    reaches = list(map(_distance_to_nearest, map(features.take, classes), ranks))
    return float(np.median(np.concatenate(reaches)) ** 2 / 2)


def _whitened(features: Features) -> Features:
    """With the few largest variances damped, so that a shift which all copies share counts less."""
    sample = features.take(evenly_spaced(len(features), WHITENING_ROWS))
    fitted = Gaussians.of(
        replace(sample, labels=0 * sample.labels), lambda c: l2_normalise(c.embeddings)
    )
    whitening, mean = fitted.whitening(SHRINKAGE), fitted.means[0].astype(np.float32)
    rows = empty_matrix(*features.embeddings.shape)
    for part in batched_indices(len(features), LEAF):
        rows[part] = (unit_rows(features.take(part)) - mean) @ whitening
    return Features(rows, features.labels)


def _classes(features: Features, fewest: int) -> Iterator[np.ndarray]:
    """The rows of each class that has at least `fewest` images."""
    order = np.argsort(features.labels, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(features.labels[order])) + 1)
    return (rows for rows in parts if len(rows) >= fewest)


def _distance(cosines: np.ndarray) -> np.ndarray:
    """The Euclidean distances between unit vectors with these cosines."""
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))


def _distance_to_nearest(features: Features, count: int) -> np.ndarray:
    """Each row's distance to its `count`-th nearest other row, estimated from a sample."""
    # Sampled in the order of a feature's value, so that the files' order does not matter.
    order = np.argsort(np.concatenate([chunk.embeddings[:, 0] for chunk in features.chunks()]))
    references = unit_rows(features.take(order[evenly_spaced(len(order), REFERENCES)]))
    rank = -1 - max(1, count * len(references) // len(features))
    cosines = (unit_rows(chunk) @ references.T for chunk in features.chunks())
    return _distance(np.concatenate([np.partition(each, rank)[:, rank].copy() for each in cosines]))


def _nearest_pairs(features: Features, links: int) -> tuple[np.ndarray, ...]:
    """Two rows and their distance, for each row and its `links` nearest; exact up to LEAF rows.

    The fourth array is each row's distance to the last of those.
    """
    random, pairs, last = np.random.default_rng(0), [], np.full(len(features), np.inf)
    for _ in range(TREES if len(features) > LEAF else 1):
        for rows in _leaves(features, np.arange(len(features)), random):
            bank = unit_rows(features.take(rows))
            cosines, near = largest_products(bank, bank, links + 1)
            last[rows] = np.minimum(last[rows], _distance(cosines[:, -1]))
            pairs.append((rows.repeat(links + 1), rows[near.ravel()], _distance(cosines.ravel())))
    return *map(np.concatenate, zip(*pairs, strict=True)), last


def _leaves(
    features: Features, rows: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """A random projection tree: halve the rows along the line between two of them, and repeat."""
    if len(rows) <= LEAF:
        yield rows
        return
    start, end = unit_rows(features.take(random.choice(rows, 2, replace=False)))
    along = np.concatenate([unit_rows(c) @ (end - start) for c in features.take(rows).chunks()])
    for half in np.array_split(np.argsort(along), 2):
        yield from _leaves(features, np.sort(rows[half]), random)


def _components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number for each of `count` rows, shared by those that the pairs connect."""
    links = coo_array((np.ones(len(first)), (first, second)), (count, count))
    return connected_components(links, directed=False)[1]
