"""How often batches of 40 alarm at 0.05: fresh ones, and the same ones slightly blurred.

Each round fits the default detector of whole images on 200 of `--images` training images in
`--data`, and draws 200 batches from the rest.
"""

from argparse import Namespace

import numpy as np
from PIL import Image, ImageFilter

from ood_models import features_of
from ood_models.batching import evenly_spaced
from ood_models.data.datasets import TRAIN, Source, open_images
from ood_models.data.decoding.decode import decode
from ood_models.detectors import make_detector
from ood_models.evaluation.drift import drift_p
from ood_models.evaluation.normal_set import NormalSet
from ood_models.features.embeddings import Features
from ood_models.settings.methods import feature_detectors

FITTED, BATCH, BATCHES, LEVEL = 200, 40, 200, 0.05
BLUR = 1 / 224  # the Gaussian's deviation, as a share of the short side: one pixel of the input


def blurred(pixels: np.ndarray) -> Image.Image:
    radius = max(0.5, BLUR * min(pixels.shape[:2]))
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius))


def run(options: Namespace) -> None:
    images = open_images(Source.at(options.data), TRAIN)
    images = images.take(evenly_spaced(len(images), options.images))
    sharp = Features(features_of(images).embeddings, images.labels)
    soft = Features(
        features_of(map(blurred, map(decode, images.encoded()))).embeddings, sharp.labels
    )
    print("| Round | Fresh batches that alarm, % | Blurred ones |\n|---|---|---|")
    for seed in range(options.rounds):
        random = np.random.default_rng(seed)
        fit, rest = np.split(random.permutation(len(images)), [FITTED])
        normal = NormalSet.of(sharp.take(fit), images.groups[fit], 0.95)
        detector = normal.fit(make_detector(feature_detectors(len(images.classes))[0]), 0)
        calibration = normal.calibrate(detector, 0).scores
        reference = sharp.embeddings[fit[np.unique(normal.groups, return_index=True)[1]]]
        batches, rates = [random.choice(rest, BATCH, replace=False) for _ in range(BATCHES)], []
        for each in sharp, soft:
            scores = detector.score(each)
            found = [
                drift_p(calibration, scores[b], reference, each.embeddings[b]) for b in batches
            ]
            rates.append(100 * np.mean(np.array(found) <= LEVEL))
        print(f"| {seed} | {rates[0]:.1f} | {rates[1]:.1f} |", flush=True)
