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
    label_error: Callable[[ImageSet, int], str]  # The message for an image without one.
    splits: np.ndarray | None = None  # train, test, val, or a cell that names none of them
    groups: np.ndarray | None = None
    split_error: str = ""  # why `splits` cannot be trusted
    all_or_no_labels: bool = False  # Typed by hand, so that a missing label is a slip.

    def with_notes(self, *notes: str) -> Self:
        """A copy with more notes for the user."""
        return replace(self, images=self.images.with_notes(*notes))

    @property
    def marked(self) -> list[str]:
        """The distinct values of `splits`, sorted. Raises `split_error` if there is one."""
        if self.split_error:
            raise UserError(self.split_error)
        return [] if self.splits is None else sorted(set(self.splits))

    @property
    def has_classes(self) -> bool:
        """Whether the labels are real classes, not absent or one placeholder such as `test`.

        A competition's test set has none.
        """
        if (labels := np.unique(self.images.labels))[0] == UNLABELLED:
            return len(labels) > 1
        name = self.images.classes[labels[0]]
        mark = split_mark(name)
        placeholder = is_generic(name) or (mark is not None and not mark.rest)
        return len(labels) > 1 or name.isdecimal() or not placeholder

    def part(self, split: str) -> Self:
        """The images marked as `split`, with a note that counts the others."""
        assert self.splits is not None
        rows = self.splits == split
        others = (name or "blank" for name in self.marked if name != split)
        note = (
            f"Only the {rows.sum():,} {split} images of {self.origin.name} are read. "
            f"The other {(~rows).sum():,} are marked {list_names(others)}."
        )
        groups = None if self.groups is None else self.groups[rows]
        part = replace(self, images=self.images.take(rows), splits=self.splits[rows], groups=groups)
        return part if rows.all() else part.with_notes(note)

    def to_image_set(self, labelled: bool = False) -> ImageSet:
        """The images with a class each and their groups applied.

        A missing label raises if `labelled`, or if `all_or_no_labels` and others have one.
        Otherwise the images without labels form one class.
        """
        images = self.images
        missing = images.labels == UNLABELLED
        if missing.any():
            if labelled or (self.all_or_no_labels and not missing.all()):
                raise UserError(self.label_error(images, int(missing.argmax())))
            classes = (self.name,) if missing.all() else (*images.classes, "unlabelled")
            labels = np.where(missing, len(classes) - 1, images.labels)
            images = replace(images, labels=labels, classes=classes)
        elif self.splits is not None:  # Another split's classes are not this one's.
            images = images.relabelled([name for name, n in images.counts().items() if n])
        if self.groups is None or not any(self.groups):
            return images
        return images.with_groups(self.groups.tolist())


def to_labels(cells: Iterable[str], classes: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """(N,) each cell's index among the distinct `classes`, or UNLABELLED; and those classes."""
    index = {name: number for number, name in enumerate(dict.fromkeys(classes))}
    return np.array([index.get(cell, UNLABELLED) for cell in cells], dtype=int), tuple(index)
