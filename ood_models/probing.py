"""One call from images to features, logits and head weights."""

import tempfile
import warnings
from typing import Any

import numpy as np

from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.inputs import Images, image_set
from ood_models.errors import UserError
from ood_models.features.embeddings import Features
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import choose_runtime
from ood_models.plans.choices import own_classifier, starting_network
from ood_models.progress import silent
from ood_models.settings import ClassifierSettings


def features_of(images: Images, arch: str | None = None, **settings: Any) -> Features:
    """`.embeddings` (N, d) and, from a classifier, `.logits` (N, K) and `.head.weight`.

    `settings` are named as the flags are: `backbone`, or for your own classifier `arch` with
    `checkpoint`, `image_size`, `mean`, `std` and `class_order` (the names, in logit order).
    """
    chosen = ClassifierSettings.of(**settings)
    runtime = choose_runtime(chosen.device, chosen.precision)
    with tempfile.TemporaryDirectory() as store:
        listed = image_set(images, store)
        if arch:
            network = own_classifier(chosen, arch, listed, chosen.class_order, store)
        else:
            network = starting_network(chosen, None, listed, 0, store, silent)
        for note in network.notes:
            warnings.warn(note, stacklevel=2)
        rows = list(Encoder(network, runtime).embed(listed.encoded()))
        for name, row in zip(listed.ids, rows, strict=True):
            if isinstance(row, UnreadableImage):
                raise UserError(f"{name} is unreadable: {row}.")
        return Features(
            np.array(rows), np.zeros(len(rows), int), network.fingerprint, network.head()
        )
