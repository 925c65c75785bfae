"""Fit and score on synthetic 768-wide features, against pytorch-ood."""

from argparse import Namespace
from functools import cache, partial

import numpy as np
import torch
from pytorch_ood import detector as peers

from benchmarks.harness import race, show
from ood_models.detectors import make_detector
from ood_models.features.embeddings import Features, Head

WIDTH = 768


@cache
def data(rows: int, classes: int) -> tuple[Features, Features]:
    random = np.random.default_rng(0)
    means = random.standard_normal((classes, WIDTH), np.float32)
    labels, head = np.arange(rows + rows // 5) % classes, Head(means / WIDTH, means[:, 0].copy())
    embeddings = means[labels] + random.standard_normal((len(labels), WIDTH), np.float32)
    features = Features(embeddings, labels, head=head)
    return features.take(slice(rows)), features.take(slice(rows, None))


def ours(spec: str, rows: int, classes: int) -> None:
    train, test = data(rows, classes)
    make_detector(spec).fit(train).score(test)


def theirs(spec: str, rows: int, classes: int) -> None:
    train, test = data(rows, classes)
    assert train.head
    if spec == "vim":
        peer = peers.ViM(
            None, WIDTH // 2, *map(torch.from_numpy, (train.head.weight, train.head.bias))
        )
    else:
        peer = peers.KNN(None, k=5) if spec == "knn" else peers.Mahalanobis(None)
    peer.fit_features(torch.from_numpy(train.embeddings), torch.from_numpy(train.labels))
    peer.predict_features(torch.from_numpy(test.embeddings))


def run(options: Namespace) -> None:
    rows = 20 * options.images
    for case in ("class-mahalanobis", 100), ("class-mahalanobis", 1000), ("knn", 100), ("vim", 100):
        spec, classes = case
        contenders = {
            "mood": partial(ours, spec, rows, classes),
            "pytorch-ood": partial(theirs, spec, rows, classes),
        }
        title = f"{spec}: {rows:,} rows to fit, {rows // 5:,} to score, {classes:,} classes"
        show(title, race(contenders, options.rounds))
