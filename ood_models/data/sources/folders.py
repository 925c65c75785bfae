"""Listing the image files in folders, with or without a folder for each class."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from ood_models.data.decoding.decode import IMAGE_SUFFIXES, is_image
from ood_models.data.imageset import WHOLE_FILE, ImageSet
from ood_models.data.sources.listing import UNLABELLED, Listing
from ood_models.data.sources.masks import find_masks
from ood_models.data.sources.names import class_name, path_text, split_mark
from ood_models.errors import UserError, list_names


def list_dir(folder: Path, only: tuple[str, ...] = ("",)) -> list[Path]:
    """A folder's content in name order, without hidden files and archivers' metadata folders.

    `only` restricts the files, but not the folders, to those suffixes.
    """
    try:
        with os.scandir(folder) as found:
            # An entry's own is_dir needs no system call, but raises on a link that loops.
            paths = (Path(entry) if entry.is_symlink() else entry for entry in found)
            names = [e.name for e in paths if e.name.lower().endswith(only) or e.is_dir()]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    shown = (n for n in names if not n.startswith(".") and n not in ("__MACOSX", "@eaDir"))
    return [folder / name for name in sorted(shown)]


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file at any depth. Links are followed, except back up to a containing folder."""
    above = (*above, folder.resolve())
    for path in list_dir(folder):
        if not path.is_dir():
            yield path
        elif not any(parent.is_relative_to(path.resolve()) for parent in above):
            yield from files_below(path, above)


def subfolders(root: Path) -> list[Path]:
    """The folders directly in `root`, except links back up to one that contains it."""
    folders = filter(Path.is_dir, list_dir(root))
    return [path for path in folders if not root.resolve().is_relative_to(path.resolve())]


def is_image_file(path: Path) -> bool:
    """Whether a path is an image, by its suffix or else by its content.

    The suffix is enough, so that a damaged image or a broken link is reported and not skipped.
    """
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return path.is_file() or not path.exists()
    return path.is_file() and is_image(path)


def holds_images(folder: Path) -> bool:
    """Whether there is an image or a Parquet file at any depth below `folder`."""
    return any(p.suffix.lower() == ".parquet" or is_image_file(p) for p in files_below(folder))


def list_folder(root: Path) -> Listing:
    """List images by class folder or, if any lie directly in `root`, all without labels."""
    files = [path for path in list_dir(root) if not path.is_dir()]
    if loose := next(filter(is_image_file, files), None):
        listing = list_classes(root, {class_name(root.name): root})
        image, folder = path_text(loose), path_text(root)
        advice = f"{image} is in no class folder. Put each image in {folder}/<class>/."
        images = replace(listing.images, labels=np.full(len(listing.images), UNLABELLED))
        return replace(listing, images=images, label_error=lambda *_: advice)
    folders = subfolders(root)
    classes = {class_name(path.name): path for path in folders}
    if len(classes) < len(folders):
        raise UserError(f"Two class folders in {root} have names that read the same. Rename one.")
    return list_classes(root, classes, files)


def list_classes(root: Path, classes: Mapping[str, Path], passed: Sequence[Path] = ()) -> Listing:
    """The images in each class's folder, with their paths from `root`'s parent as ids."""
    found, notes = find_images(root, classes, passed)
    paths = [path for group in found.values() for path in group]
    if not paths:
        raise UserError(" ".join((f"{root} holds no images.", *notes)))
    ids = [path_text(path.relative_to(root.parent).as_posix()) for path in paths]
    labels = np.repeat(np.arange(len(found)), [len(group) for group in found.values()])
    images = file_set(paths, ids, labels, tuple(found)).with_notes(*notes)
    return Listing(root, class_name(root.name), images, lambda *_: "", _marked_splits(paths))


def find_images(
    root: Path, folders: Mapping[str, Path], passed: Sequence[Path] = ()
) -> tuple[dict[str, list[Path]], list[str]]:
    """The image files below each named folder, and notes on the masks and other files skipped.

    `passed` are files already skipped, to count in the notes.
    """
    found: dict[str, list[Path]] = {name: [] for name in folders}
    others = list(passed)
    for name, folder in folders.items():
        for path in files_below(folder):
            (found[name] if is_image_file(path) else others).append(path)
    masks = find_masks(root, [path for group in found.values() for path in group])
    if masks:
        kept = {name: [p for p in group if p not in masks] for name, group in found.items()}
        found = {name: group for name, group in kept.items() if group or not found[name]}
    notes = skipped_note(root, others, "not images") + skipped_note(root, sorted(masks), "masks")
    return found, notes


def skipped_note(root: Path, paths: Sequence[Path], what: str) -> list[str]:
    """A list of one note that counts the skipped `paths`, or an empty list if there are none."""
    names = list_names((path_text(path.relative_to(root).as_posix()) for path in paths), 3)
    kind = "folder" if paths and all(path.is_dir() for path in paths) else "file"
    count = f"{len(paths):,} {kind}{'s' * (len(paths) > 1)}"
    return [f"Passed over {count} in {path_text(root)} ({what}): {names}."] if paths else []


def _marked_splits(paths: Sequence[Path]) -> np.ndarray | None:
    """Each file's split, where all have names such as `train_001.png` and `test_001.png`."""
    marks = list(takewhile(bool, (split_mark(path.stem) for path in paths)))
    splits = [mark.split for mark in marks if mark]
    if len(splits) < len(paths) or not {"train"} < set(splits):
        return None
    # In bullet_train/bullet_train_1.png and test_tube/test_tube_1.png they name the classes.
    return (
        None if any(map(split_mark, {p.parent.name for p in paths})) else np.array(splits, object)
    )


def file_set(
    paths: Sequence[Path], ids: Sequence[str], labels: np.ndarray, classes: Sequence[str]
) -> ImageSet:
    """An `ImageSet` with one file for each image. `labels` (N,) are indices into `classes`."""
    return ImageSet(
        ids=np.array(ids, dtype=object),
        labels=labels,
        classes=tuple(classes),
        files=tuple(map(str, paths)),
        sources=np.arange(len(paths)),
        rows=np.full(len(paths), WHOLE_FILE),
    )
