"""Cutting ImageNet-30 out of a copy of ImageNet-1k, however that names its classes."""

import re
from dataclasses import replace

import numpy as np

from ood_models.data.imageset import WHOLE_FILE, ImageSet
from ood_models.data.sources.catalog import IMAGENET30
from ood_models.data.sources.listing import to_labels
from ood_models.data.sources.names import name_key
from ood_models.data.sources.parquet import original_names
from ood_models.errors import UserError, list_names

# Each class's number among ImageNet-1k's sorted WordNet ids, in the order of IMAGENET30.
NUMBERS = (
    988, 404, 407, 50, 420, 425, 445, 530, 319, 543, 561, 572, 579, 934, 604,
    640, 668, 677, 704, 721, 763, 528, 780, 802, 805, 6, 949, 847, 859, 980,
)  # fmt: skip
BY_NUMBER = dict(zip(map(str, NUMBERS), IMAGENET30, strict=True))
BY_WNID = {wnid: name for name, wnid in IMAGENET30.items()}
BY_WORD = {name_key(name): name for name in IMAGENET30} | {"dialtelephone": "rotary_dial_telephone"}
WNID = re.compile(r"n\d{8}")


def cut_imagenet30(images: ImageSet) -> ImageSet:
    """The images of the 30 classes, known by WordNet id, by name, or else by number."""
    if set(images.classes) == set(IMAGENET30):
        return images
    # Hugging Face's names list synonyms: "tank, army tank, armored combat vehicle".
    names = [_by_wnid(c) or BY_WORD.get(name_key(c.split(",")[0]), "") for c in images.classes]
    cells = [names[label] for label in images.labels]
    if not any(names):
        paths = images.ids if images.rows[0] == WHOLE_FILE else original_names(images)
        if all(map(WNID.search, paths)):
            cells = list(map(_by_wnid, paths))
        elif len(images.classes) == len(IMAGENET30) and not set(images.classes) <= set(BY_NUMBER):
            return images  # Cut already, and numbered afresh.
        elif "1000" not in images.classes:  # Numbers from 1 come in more than one order.
            cells = [BY_NUMBER.get(images.classes[label], "") for label in images.labels]
    labels, classes = to_labels(cells, list(IMAGENET30))
    if not any(cells):
        raise UserError(
            f"ImageNet-30's classes are not among these: {list_names(images.classes, 5)}. Label "
            "the images with ImageNet-1k's WordNet ids, its names, or its numbers from 0 to 999."
        )
    return replace(images, labels=labels, classes=classes).take(np.flatnonzero(labels >= 0))


def _by_wnid(name: str) -> str:
    """The ImageNet-30 class of the last WordNet id in `name`, or an empty string."""
    found = WNID.findall(name)
    return BY_WNID.get(found[-1], "") if found else ""
