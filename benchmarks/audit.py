"""`mood audit` beside cleanlab's Datalab, on the same features of data with planted problems.

`--data` has class folders of photographs, and `--outliers` holds images of something else. `--peer`
is the Python of an environment that has cleanlab[datalab]. Each round plants them anew.
"""

import io
import json
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.harness import command
from ood_models import features_of
from ood_models.batching import evenly_spaced
from ood_models.data.datasets import Source, open_splits
from ood_models.data.decoding.decode import decode
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import concatenate
from ood_models.evaluation.audit import Audit
from ood_models.features.embeddings import Features

SHARE = 0.03
KINDS = ("outlier", "duplicate", "wrong_label")


def near_copy(pixels: np.ndarray, number: int) -> bytes:
    """The image re-saved, halved, mirrored or cropped by 3% a side, in turn."""
    image = Image.fromarray(pixels)
    changed = (
        image,
        image.reduce(2),
        ImageOps.mirror(image),
        ImageOps.crop(image, round(0.03 * min(image.size))),
    )
    changed[number % 4].save(out := io.BytesIO(), "JPEG", quality=75)
    return out.getvalue()


def every_image(path: str) -> ImageSet:
    return concatenate(list(open_splits(Source.at(path)).values()))


def run(options: Namespace) -> None:
    images, others = every_image(options.data), every_image(options.outliers)
    own, size = features_of(images).embeddings, len(images)
    count, classes = round(SHARE * size), len(images.classes)
    foreign = features_of(others.take(evenly_spaced(len(others), 4 * count))).embeddings
    tallies: dict[str, list] = {}
    for seed in range(options.rounds):
        random = np.random.default_rng(seed)
        copied, swapped = np.sort(random.choice(size, (2, count), replace=False))
        copies = map(near_copy, map(decode, images.take(copied).encoded()), range(count))
        rows = [own, features_of(copies).embeddings, random.permutation(foreign)[:count]]
        labels = np.r_[images.labels, images.labels[copied], random.integers(classes, size=count)]
        labels[swapped] = (labels[swapped] + random.integers(1, classes, count)) % classes
        features, numbers = Features(np.vstack(rows), labels), np.arange(len(labels))
        # Both images of a planted pair count as duplicates.
        planted = numbers[-count:], np.r_[copied, numbers[size:-count]], swapped
        found = {"MOOD": ours(features)} | (
            {"cleanlab": peer(options.peer, features)} if options.peer else {}
        )
        for name, (flagged, seconds) in found.items():
            hits = [np.isin(each, true).sum() for each, true in zip(flagged, planted, strict=True)]
            tally = [hits, list(map(len, flagged)), list(map(len, planted)), [seconds] * 3]
            tallies.setdefault(name, []).append(tally)
    print("| Precision, recall % | " + " | ".join(KINDS) + " | Seconds |\n" + "|---" * 5 + "|")
    for name, rounds in tallies.items():
        hits, flagged, planted, seconds = np.mean(rounds, axis=0)
        pairs = zip(100 * hits / flagged.clip(1e-9), 100 * hits / planted, strict=True)
        cells = [f"{precision:.0f}, {recall:.0f}" for precision, recall in pairs]
        print("| " + " | ".join([name, *cells, f"{seconds[0]:.1f}"]) + " |")


def ours(features: Features) -> tuple[list, float]:
    """The rows that it flags for each of KINDS, and its time."""
    rows, started = np.arange(len(features)), time.perf_counter()
    found = Audit.of(features, 0 * rows, rows.astype(str), rows >= 0)
    copies = np.union1d(rows[found.duplicate], found.original[found.duplicate])
    return [rows[found.outlier], copies, rows[found.wrong_label]], time.perf_counter() - started


def peer(python: str, features: Features) -> tuple[list, float]:
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, embeddings=features.embeddings, labels=features.labels)
        output = command(python, "-P", Path(__file__).with_name("audit_peer.py"), file.name)
    return json.loads(output.splitlines()[-1])
