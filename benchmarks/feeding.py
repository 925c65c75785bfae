"""What a GPU waits for: the driver copying images to the store, and one core decoding them."""

import tempfile
from argparse import Namespace
from dataclasses import replace
from functools import partial

import torch

from benchmarks.extraction import sample
from benchmarks.harness import race, show
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import pack
from ood_models.networks.preprocessing import Preprocessing


def copy(images: ImageSet) -> None:
    with tempfile.TemporaryDirectory() as store:
        pack(replace(images, known_digests=None), store)


def decode(images: ImageSet) -> None:
    torch.set_num_threads(1)
    Preprocessing(224, (0,), (1,)).read(images.verified())


def run(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        images = sample(options, downloads)
        size = sum(map(len, images.encoded())) / len(images) / 1000
        steps = {
            "listing and copying": partial(copy, images),
            "decoding and resizing": partial(decode, images),
        }
        show(
            f"Feeding: {len(images):,} images of {size:.0f} kB",
            race(steps, options.rounds),
            len(images),
        )
