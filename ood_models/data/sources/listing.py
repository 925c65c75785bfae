"""Every image that a table or a folder holds, and how one split is taken from them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.data.sources.names import is_generic, split_mark
from ood_models.errors import UserError, list_names

UNLABELLED = -1


@dataclass(frozen=True)
class Listing:
    """Images with the splits and groups marked on them.

    Labels are not checked until a split is chosen, since another split's rows may lack them.
    """

    origin: Path  # the file or folder, for messages
    name: str  # the class of images that have none
    images: ImageSet  # with UNLABELLED where there is no label
    no_label: Callable[[ImageSet, int], str]  # The message for an image without one.
    splits: np.ndarray | None = None  # train, test, val, or a cell that names none of them
    groups: np.ndarray | None = None
    doubt: str = ""  # why `splits` cannot be trusted
    all_or_no_labels: bool = False  # Typed by hand, so that a missing label is a slip.

    def noted(self, *notes: str) -> Self:
        return replace(self, images=self.images.noted(*notes))

    @property
    def marked(self) -> list[str]:
        """The distinct marks of splits."""
        if self.doubt:
            raise UserError(self.doubt)
        return [] if self.splits is None else sorted(set(self.splits))

    @property
    def has_classes(self) -> bool:
        """Whether the labels tell anything. Those of a competition's test set do not."""
        if (labels := np.unique(self.images.labels))[0] == UNLABELLED:
            return len(labels) > 1
        name = self.images.classes[labels[0]]
        mark = split_mark(name)
        placeholder = is_generic(name) or (mark is not None and not mark.rest)
        return len(labels) > 1 or name.isdecimal() or not placeholder

    def part(self, split: str) -> Self:
        """The images marked as `split`."""
        assert self.splits is not None
        rows = self.splits == split
        others = (name or "blank" for name in self.marked if name != split)
        note = (
            f"Only the {rows.sum():,} {split} images of {self.origin.name} are read. "
            f"The other {(~rows).sum():,} are marked {list_names(others)}."
        )
        groups = None if self.groups is None else self.groups[rows]
        part = replace(self, images=self.images.take(rows), splits=self.splits[rows], groups=groups)
        return part if rows.all() else part.noted(note)

    def checked(self, labelled: bool = False) -> ImageSet:
        """The images with a class each. Unless they must be `labelled`, they may all be one."""
        images = self.images
        missing = images.labels == UNLABELLED
        if missing.any():
            if labelled or (self.all_or_no_labels and not missing.all()):
                raise UserError(self.no_label(images, int(missing.argmax())))
            classes = (self.name,) if missing.all() else (*images.classes, "unlabelled")
            labels = np.where(missing, len(classes) - 1, images.labels)
            images = replace(images, labels=labels, classes=classes)
        elif self.splits is not None:  # Another split's classes are not this one's.
            images = images.relabelled([name for name, n in images.counts().items() if n])
        if self.groups is None or not any(self.groups):
            return images
        return images.grouped(self.groups.tolist())


def numbered(cells: Iterable[str], classes: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each cell's index among the distinct `classes`, or UNLABELLED; and those classes."""
    index = {name: number for number, name in enumerate(dict.fromkeys(classes))}
    return np.array([index.get(cell, UNLABELLED) for cell in cells], dtype=int), tuple(index)
