"""Image files in folders, as people keep them."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ood_models.data.decode import FORMATS
from ood_models.data.imageset import WHOLE_FILE, ImageSet
from ood_models.errors import UserError

# Formats that we cannot decode are here too, so that they are reported instead of passed over.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".dcm", ".dng", ".cr2", ".nef"),
}


def text(name: str | Path) -> str:
    """A file name as valid text, spelt the same whichever system wrote it."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def entries(folder: Path) -> list[Path]:
    """A folder's content in name order, without what systems and archivers hide there."""
    try:
        found = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    return [p for p in found if not p.name.startswith(".") and p.name not in ("__MACOSX", "@eaDir")]


def image_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every image at any depth. Links are followed, except back up to a containing folder."""
    above = (*above, folder.resolve())
    for path in entries(folder):
        if not path.is_dir():
            if _is_image(path):
                yield path
        elif not any(parent.is_relative_to(path.resolve()) for parent in above):
            yield from image_files(path, above)


def _is_image(path: Path) -> bool:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return path.is_file() or not path.exists()  # A broken link is reported when read.
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def read_class_folders(root: Path) -> ImageSet:
    """`root/<class>/**/<image>`."""
    content = entries(root)
    loose = [path for path in content if not path.is_dir() and _is_image(path)]
    if loose:
        raise UserError(
            f"{text(loose[0])} is in no class folder. Put each image in {text(root)}/<class>/."
        )
    folders = [p for p in content if p.is_dir() and not root.resolve().is_relative_to(p.resolve())]
    classes = {text(path.name): path for path in folders}
    if len(classes) < len(folders):
        raise UserError(f"Two class folders in {root} have names that read the same. Rename one.")
    return read_folders(root, classes)


def read_folders(root: Path, classes: Mapping[str, Path]) -> ImageSet:
    """The images in each class's folder, with their paths from `root`'s parent as ids."""
    found = [list(image_files(folder)) for folder in classes.values()]
    paths = [path for group in found for path in group]
    if not paths:
        raise UserError(f"{root} holds no images.")
    ids = [text(path.relative_to(root.parent).as_posix()) for path in paths]
    labels = np.repeat(np.arange(len(found)), [len(group) for group in found])
    return file_set(paths, ids, labels, tuple(classes))


def read_any_folder(root: Path) -> ImageSet:
    """Class folders, or else one class of every image at any depth."""
    if any(not path.is_dir() and _is_image(path) for path in entries(root)):
        return read_folders(root, {text(root.name): root})
    return read_class_folders(root)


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
