"""The default fit's time and memory on `--train` random crops of the images in `--data`."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import race, show
from ood_models.data.datasets import TRAIN, Source, open_images
from ood_models.data.decoding.decode import decode

SHARE = 0.6  # of each side that a crop keeps


def fit(folder: str, preset: str) -> None:
    from ood_models import OODDetector

    OODDetector(preset=preset).fit(folder)


def run(options: Namespace) -> None:
    encoded = list(open_images(Source.at(options.data), TRAIN).encoded())
    for count in map(int, options.train):
        random = np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                pixels = decode(encoded[number % len(encoded)])
                height, width = sides = (SHARE * np.array(pixels.shape[:2])).astype(int)
                top, left = random.integers(pixels.shape[:2] - sides)
                crop = pixels[top : top + height, left : left + width]
                flipped = np.flip(crop, np.flatnonzero(random.integers(2, size=2)))
                Image.fromarray(flipped).save(Path(folder, f"{number}.jpg"), quality=90)
            show(
                f"A fit on {count:,} images",
                race({"MOOD": partial(fit, folder, options.preset)}, 1),
                count,
            )
