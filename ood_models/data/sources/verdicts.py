"""Handling classes whose names are a verdict, such as `good` (normal) or `defect` (anomalous)."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.data.sources.listing import to_labels
from ood_models.data.sources.names import (
    ANOMALOUS,
    NORMAL,
    class_name,
    is_generic,
    name_key,
    split_mark,
)
from ood_models.errors import list_names


def without_anomalous(images: ImageSet) -> ImageSet:
    """Leave out classes named `anomaly`, `defect`, `bad` and so on, unless that is all there is."""
    counts = images.counts()
    kept = [name for name in images.classes if _leaf_key(name) not in ANOMALOUS]
    if not any(counts[name] for name in kept):
        return images
    if left := [name for name, count in counts.items() if count and name not in kept]:
        note = (
            f"{sum(counts[name] for name in left):,} images labelled {list_names(left)} are "
            "left out, since they are not normal. Rename the class if they are."
        )
        images = images.only(kept).relabelled(kept).with_notes(note)
    good = [name for name in kept if counts[name] and is_good(name)]
    if good and (rest := [name for name in kept if counts[name] and name not in good]):
        note = (
            f"Images labelled {list_names(rest)} count as normal, like those labelled "
            f"{list_names(good)}."
        )
        return images.with_notes(note)
    return images


def split_ood_and_normal(
    images: ImageSet, normal_classes: Collection[str], same_dataset: bool = False
) -> tuple[ImageSet, ImageSet]:
    """Split images that were given as OOD into (OOD, normal) by class name. Either may be empty.

    A class is normal if its name is in `normal_classes`, ignoring case. So are `good`, `ok` and
    `normal` if there is one normal class, or one of them has such a name. Generic names (`images`,
    `7`) match only within the `same_dataset`. A set with a single class was chosen as OOD by that
    name, so it is normal only if it matches one of several normal classes and is not named `good`
    or the like.
    """
    known = {_casefolded(name) for name in normal_classes}
    present = [name for name, count in images.counts().items() if count]
    flat, takes_good = len(known) == 1, any(map(is_good, known))

    def is_normal(name: str) -> bool:
        if len(present) == 1 and (flat or is_good(name)):
            return False
        if _casefolded(name) in known:
            says_nothing = is_generic(name) or (flat and split_mark(name) is not None)
            return same_dataset or not says_nothing
        parent = _casefolded(name.rpartition("/")[0])
        return is_good(name) and (flat or takes_good or parent in known)

    normal = np.isin(images.labels, [images.classes.index(n) for n in present if is_normal(n)])
    return images.take(~normal), images.take(normal)


def divide_by_verdict(images: ImageSet) -> ImageSet:
    """Divide each class that has subfolders such as `good/` or `defect/` into one class for each.

    `bottle/test/good` and `bottle/test/broken` become the classes `bottle/good` and
    `bottle/broken`. Other classes stay as they are.
    """
    folders = [name.rpartition("/")[0] for name in images.ids]
    paths = {folder: tuple(folder.split("/")) for folder in set(folders)}
    forks = {
        path[:depth]
        for path in paths.values()
        for depth in range(1, len(path))
        if name_key(path[depth]) in (*NORMAL, *ANOMALOUS)
    }
    if not forks:
        return images
    branch = {
        folder: next((path[depth] for depth in range(len(path)) if path[:depth] in forks), "")
        for folder, path in paths.items()
    }
    pairs = [(k, branch[folder]) for k, folder in zip(images.labels.tolist(), folders, strict=True)]
    divided = np.bincount([label for label, _ in set(pairs)]) > 1
    cells = [
        images.classes[label] + (f"/{class_name(name)}" if name and divided[label] else "")
        for label, name in pairs
    ]
    labels, classes = to_labels(cells, cells)
    return replace(images, labels=labels, classes=classes) if divided.any() else images


def categories_of(classes: Sequence[str], test: ImageSet) -> ImageSet | None:
    """`test` labelled by kind of defect, if its training `classes` are laid out as MVTec AD's.

    Good images take their class's name, and the rest names such as `bottle/broken`. It is None
    for other data.
    """
    if len(classes) == 1:
        return test if is_good(classes[0]) and has_verdicts(test) else None
    divided = divide_by_verdict(test)
    kinds = [name for name in divided.classes if name not in test.classes]
    if not any(map(is_good, kinds)):
        return None
    names = [n.rpartition("/")[0] if n in kinds and is_good(n) else n for n in divided.classes]
    cells = [names[label] for label in divided.labels]
    labels, named = to_labels(cells, cells)
    return replace(divided, labels=labels, classes=named)


def has_verdicts(images: ImageSet) -> bool:
    """Whether there are images in a class named `good` or the like, and in some other class."""
    return {is_good(name) for name, count in images.counts().items() if count} == {True, False}


def is_good(name: str) -> bool:
    """Whether a class's name, or its last part, says that its images are normal."""
    return _leaf_key(name) in NORMAL


def _leaf_key(name: str) -> str:
    """The `name_key` of a class name's last part: `bottle/Good` gives `good`."""
    return name_key(name.rpartition("/")[2])


def _casefolded(name: str) -> str:
    """A class name for comparison: case-folded, with `_` and `-` as spaces."""
    return class_name(name).casefold().replace("_", " ").replace("-", " ")
