"""Class Mahalanobis at ImageNet's size and a tenth of it, read from the Parquet cache.

It needs 12 GB of temporary disk, so `make bench` runs it only when it is named.
"""

import tempfile
from argparse import Namespace
from functools import partial

import numpy as np

from benchmarks.harness import race, show
from ood_models.data.imageset import ImageSet
from ood_models.detectors import make_detector
from ood_models.evaluation.measured import Measurement
from ood_models.features.cache import FeatureCache
from ood_models.features.embeddings import Features
from ood_models.features.extraction import SHARD_ROWS
from ood_models.settings.methods import ONE_CLASS_DETECTOR
from ood_models.storage.artifact import Artifact

ROWS, WIDTH, CLASSES = 1_280_000, 1024, 1000


def names(start: int, stop: int) -> list[str]:
    return [f"{row:032}" for row in range(start, stop)]


def fill(cache: FeatureCache) -> None:
    random = np.random.default_rng(0)
    means = random.random((CLASSES, WIDTH), np.float32)
    for start in range(0, ROWS, SHARD_ROWS):
        rows = np.arange(start, min(start + SHARD_ROWS, ROWS))
        embeddings = means[rows % CLASSES] + random.random((len(rows), WIDTH), np.float32)
        cache.add(names(start, start + len(rows)), list(embeddings))


def read(cache: FeatureCache, rows: int) -> Features:
    digests, numbers = np.array(names(0, rows), dtype=object), np.arange(rows)
    images = ImageSet(digests, numbers % CLASSES, (), (), numbers, numbers, digests)
    return cache.read(images).features


def fit_and_score(cache: FeatureCache, rows: int) -> None:
    features = read(cache, rows)
    make_detector("class-mahalanobis").fit(features).score(features)


def one_class(cache: FeatureCache) -> None:
    """What a 1,000-class sweep does for each class, and the reading that it does once."""
    features = read(cache, 51_280)
    train, test = features.take(slice(1280)), features.take(slice(1280, None))
    scores = make_detector(ONE_CLASS_DETECTOR).fit(train).score(test)
    groups = {str(k): scores[test.labels == k] for k in range(CLASSES)}
    Measurement.of(groups, "0", {name: each > 0 for name, each in groups.items()})


def run(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as store:
        race({"": partial(fill, cache := FeatureCache(Artifact(store, "features")))}, 1)
        sizes = {
            f"{rows:,} rows": partial(fit_and_score, cache, rows) for rows in (ROWS // 10, ROWS)
        }
        show(f"Read, fit and score: {WIDTH:,} wide, {CLASSES:,} classes", race(sizes, 1))
        show("One class of a 1,000-class sweep", race({"mood": partial(one_class, cache)}, 2))
