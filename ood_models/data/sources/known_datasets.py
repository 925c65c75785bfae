"""Recognising the papers' datasets by their classes, whatever their folder is called."""

from collections.abc import Collection
from functools import cache

from ood_models.data.sources.catalog import IMAGENET30
from ood_models.data.sources.names import name_key

CIFAR10 = {"airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"}
SOME_OF_CIFAR100 = {"aquarium_fish", "lawn_mower", "maple_tree", "sweet_pepper", "willow_tree"}
FEWEST_IMAGENET_WORDS, IMAGENET_SHARE = 10, 0.9


def known_dataset(classes: Collection[str]) -> str | None:
    """`cifar10`, `cifar100` or `imagenet` if these are its classes."""
    if set(classes) == CIFAR10:
        return "cifar10"
    if len(classes) == 100 and set(classes) >= SOME_OF_CIFAR100:
        return "cifar100"
    return "imagenet" if len(classes) == 1000 and from_imagenet(classes) else None


def from_imagenet(classes: Collection[str]) -> bool:
    """Whether nearly all the classes are ImageNet-1k's, by WordNet id or, if many, by name."""
    if set(classes) == set(IMAGENET30):
        return True
    ids, words = _imagenet_names()
    known = ids | words if len(classes) >= FEWEST_IMAGENET_WORDS else ids
    matches = sum(name_key(name.partition(",")[0]) in known for name in classes)
    return matches >= IMAGENET_SHARE * len(classes) > 0


@cache
def _imagenet_names() -> tuple[set[str], set[str]]:
    """ImageNet-1k's WordNet ids, and all its classes' synonyms, each as a `name_key`."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    synonyms = ",".join(info.label_descriptions()).split(",")
    return set(map(name_key, info.label_names())), set(map(name_key, synonyms))
