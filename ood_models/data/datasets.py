"""From what the user typed as DATA to training and test images."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from ood_models.data.catalog import CATALOG, IMAGENET30
from ood_models.data.folders import (
    entries,
    file_set,
    image_files,
    read_any_folder,
    read_class_folders,
    read_folders,
    text,
)
from ood_models.data.imageset import ImageSet
from ood_models.data.lists import LISTS, read_image_list
from ood_models.data.parquet import read_parquet, read_schema
from ood_models.errors import UserError, some
from ood_models.progress import Progress, silent

TRAIN = ("train", "one_class_train")
TEST = ("test", "val", "validation", "valid", "one_class_test")


@dataclass(frozen=True)
class Source:
    """A dataset that is on disk."""

    name: str
    path: Path

    @classmethod
    def at(cls, name: str) -> "Source":
        path = _existing(name)
        return cls(text(path.stem if path.is_file() else path.name), path)


@dataclass(frozen=True)
class Dataset:
    name: str
    train: ImageSet
    test: ImageSet
    superclasses: str | None = None  # the grouping that made the classes, if one did

    @property
    def is_imagenet30(self) -> bool:
        return set(self.train.classes) in (set(IMAGENET30), set(IMAGENET30.values()))


def locate(
    data: str, downloads: Path, imagenet: str | None = None, progress: Progress = silent
) -> Source:
    """Find a built-in name, downloading it below `downloads` if need be, or a folder."""
    if data in CATALOG:
        if imagenet and data.startswith("imagenet"):
            return Source(data, _existing(imagenet))
        return Source(data, CATALOG[data].fetch(downloads / data, progress))
    return Source.at(data)


def _existing(name: str) -> Path:
    folder = Path(name).expanduser().resolve()
    if not folder.exists():
        near = get_close_matches(name, CATALOG, n=1)
        fix = f"Did you mean {near[0]!r}?" if near else f"Built-in datasets: {some(CATALOG)}."
        raise UserError(f"{name!r} is not a built-in dataset, and {folder} does not exist. {fix}")
    return folder


def open_dataset(source: Source, superclasses: str | None = None) -> Dataset:
    """List both splits. With `superclasses`, files that have coarse labels are grouped by them."""
    if source.path.is_file():
        raise UserError(
            f"{source.path} is a file. Name the folder that holds the train and test data."
        )
    train_files, test_files = (_require(source.path, names) for names in (TRAIN, TEST))
    if superclasses and _has_coarse_labels(train_files):
        train = _grouped(source.path, train_files, superclasses)
        test = _grouped(source.path, test_files, superclasses)
        return Dataset(source.name, train, test, superclasses)
    return Dataset(source.name, _read(source, train_files), _read(source, test_files))


def open_images(source: Source, split: tuple[str, ...], labelled: bool = False) -> ImageSet:
    """A dataset's TRAIN or TEST split or, where there are no splits, all the images there."""
    path = source.path
    if path.is_file():
        if path.suffix.lower() not in (".parquet", *LISTS):
            raise UserError(f"{path} is not a folder, a Parquet file or a CSV list of images.")
        found: list[Path] | Path = [path] if path.suffix.lower() == ".parquet" else path
        return _read(replace(source, path=path.parent), found, labelled)
    if any(_find(path, names) for names in (split, TRAIN, TEST)):
        return _read(source, _require(path, split), labelled)
    return _read(source, _parquet_files(entries(path)) or path, labelled)


def read_path(path: Path) -> ImageSet:
    """Every image that a path stands for. Their ids begin with the path as it was given."""
    path = path.expanduser()
    if path.is_dir():
        if not (files := list(image_files(path))):
            raise UserError(f"{path} holds no images. If it holds Parquet files, name one of them.")
    elif path.suffix.lower() == ".parquet":
        rows = read_parquet(path.absolute().parent, [path.absolute()], labelled=False)
        return replace(rows, ids=np.array([f"{text(path)}#{n}" for n in rows.rows], dtype=object))
    elif path.suffix.lower() in LISTS:
        return read_image_list(path)
    else:
        files = [path]
    absolute = [file.absolute() for file in files]
    return file_set(absolute, list(map(text, files)), np.zeros(len(files), int), [""])


def _require(root: Path, names: tuple[str, ...]) -> list[Path] | Path:
    if found := _find(root, names):
        return found
    raise UserError(
        f"{root} has no {names[0]} data. "
        f"It needs {names[0]}.parquet or {names[0]}/<class>/ folders."
    )


def _find(root: Path, names: tuple[str, ...]) -> list[Path] | Path | None:
    """A split's Parquet files, or else its folder, or else its list of images."""
    content = entries(root)
    for name in names:
        folder = next((p for p in content if p.name.lower() == name and p.is_dir()), None)
        files = _parquet_files(content, name)
        if folder and not files:
            return _parquet_files(entries(folder)) or folder
        if files:
            return files
    for name in names:
        for listed in (root / f"{name}.txt", root / f"{name}_{root.name}.txt"):
            if listed.is_file():
                return listed
    # A clone of a Hugging Face dataset keeps its files one folder down.
    below = [path for folder in content if folder.is_dir() for path in entries(folder)]
    for name in names:
        if files := _parquet_files(below, name):
            if len(homes := sorted({path.parent.name for path in files})) > 1:
                raise UserError(f"{root} holds several datasets ({some(homes)}). Name one of them.")
            return files
    return None


def _parquet_files(paths: list[Path], split: str | None = None) -> list[Path]:
    return [
        path
        for path in paths
        if path.suffix.lower() == ".parquet" and split in (None, path.stem.lower().split("-")[0])
    ]


def _read(source: Source, split: list[Path] | Path, labelled: bool = True) -> ImageSet:
    if isinstance(split, list):
        return read_parquet(source.path, split, labelled=labelled)
    if split.is_file():
        return read_image_list(split)
    if source.name == "imagenet30" and (split / IMAGENET30["acorn"]).is_dir():
        return read_folders(split, {name: split / wnid for name, wnid in IMAGENET30.items()})
    return read_class_folders(split) if labelled else read_any_folder(split)


def _has_coarse_labels(split: list[Path] | Path) -> bool:
    return isinstance(split, list) and "coarse_label" in read_schema(split[0]).names


def _grouped(root: Path, split: list[Path] | Path, grouping: str) -> ImageSet:
    if not isinstance(split, list):
        raise UserError(f"{split} must be Parquet with a coarse_label, as the training data is.")
    coarse = read_parquet(root, split, "coarse_label")
    if grouping == "standard":
        return coarse
    fine = read_parquet(root, split, "fine_label")
    if len(fine.classes) != 100 or 0 in fine.counts().values():
        raise UserError(
            "The csi grouping needs images of all 100 CIFAR-100 classes in each split. "
            "Pass --superclasses standard."
        )
    group = np.empty(100, dtype=int)
    group[fine.labels] = coarse.labels
    # CSI's table lists class id + 1 where it means 25…38, and 25 where it means 39.
    group[25:40] = np.roll(group[25:40], 1)
    return replace(coarse, labels=group[fine.labels])
