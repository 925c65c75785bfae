"""Image files in folders, as people keep them."""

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
from ood_models.data.sources.names import class_name, split_mark, text
from ood_models.errors import UserError, list_names


def entries(folder: Path, only: tuple[str, ...] = ("",)) -> list[Path]:
    """A folder's content in name order, without what systems and archivers hide there.

    `only` keeps the folders, and the files with those suffixes.
    """
    try:
        with os.scandir(folder) as found:
            names = [e.name for e in found if e.name.lower().endswith(only) or e.is_dir()]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    shown = (n for n in names if not n.startswith(".") and n not in ("__MACOSX", "@eaDir"))
    return [folder / name for name in sorted(shown)]


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file at any depth. Links are followed, except back up to a containing folder."""
    above = (*above, folder.resolve())
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif not any(parent.is_relative_to(path.resolve()) for parent in above):
            yield from files_below(path, above)


def is_image_file(path: Path) -> bool:
    """By its suffix, so that a damaged image or a broken link is reported, or by its content."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return path.is_file() or not path.exists()
    return path.is_file() and is_image(path)


def holds_images(folder: Path) -> bool:
    return any(p.suffix.lower() == ".parquet" or is_image_file(p) for p in files_below(folder))


def read_class_folders(root: Path) -> ImageSet:
    """`root/<class>/**/<image>`."""
    return list_folder(root).checked(labelled=True)


def list_folder(root: Path) -> Listing:
    """Class folders or, if some images are in none, every image at any depth without labels."""
    content = entries(root)
    files = [path for path in content if not path.is_dir()]
    if loose := next(filter(is_image_file, files), None):
        listing = list_classes(root, {class_name(root.name): root})
        advice = f"{text(loose)} is in no class folder. Put each image in {text(root)}/<class>/."
        images = replace(listing.images, labels=np.full(len(listing.images), UNLABELLED))
        return replace(listing, images=images, no_label=lambda *_: advice)
    folders = [p for p in content if p.is_dir() and not root.resolve().is_relative_to(p.resolve())]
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
    ids = [text(path.relative_to(root.parent).as_posix()) for path in paths]
    labels = np.repeat(np.arange(len(found)), [len(group) for group in found.values()])
    images = file_set(paths, ids, labels, tuple(found)).noted(*notes)
    return Listing(root, class_name(root.name), images, lambda *_: "", _marked_splits(paths))


def find_images(
    root: Path, folders: Mapping[str, Path], passed: Sequence[Path] = ()
) -> tuple[dict[str, list[Path]], list[str]]:
    """The image files in each folder below `root`, and notes on the masks and other files there."""
    found: dict[str, list[Path]] = {name: [] for name in folders}
    others = list(passed)
    for name, folder in folders.items():
        for path in files_below(folder):
            (found[name] if is_image_file(path) else others).append(path)
    masks = find_masks(root, [path for group in found.values() for path in group])
    if masks:
        kept = {
            name: [path for path in group if path not in masks] for name, group in found.items()
        }
        found = {name: group for name, group in kept.items() if group or not found[name]}
    return found, [
        *passed_over(root, others, "not images"),
        *passed_over(root, sorted(masks), "masks"),
    ]


def passed_over(root: Path, paths: Sequence[Path], what: str) -> list[str]:
    """A note that counts the files or folders that are not read, if there are any."""
    names = list_names((text(path.relative_to(root).as_posix()) for path in paths), 3)
    kind = "folder" if paths and all(path.is_dir() for path in paths) else "file"
    count = f"{len(paths):,} {kind}{'s' * (len(paths) > 1)}"
    return [f"Passed over {count} in {text(root)} ({what}): {names}."] if paths else []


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
    return ImageSet(
        ids=np.array(ids, dtype=object),
        labels=labels,
        classes=tuple(classes),
        files=tuple(map(str, paths)),
        sources=np.arange(len(paths)),
        rows=np.full(len(paths), WHOLE_FILE),
    )
