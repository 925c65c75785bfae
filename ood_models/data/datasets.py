"""Resolving a dataset's name or path to its training and test images."""

from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.data.sources.catalog import CATALOG, IMAGENET30
from ood_models.data.sources.choose_split import MissingSplit, list_split
from ood_models.data.sources.folders import file_set, find_images
from ood_models.data.sources.imagenet30 import cut_imagenet30
from ood_models.data.sources.layout import find_splits
from ood_models.data.sources.listing import UNLABELLED, Listing
from ood_models.data.sources.lists import LIST_SUFFIXES, list_table
from ood_models.data.sources.names import SPLITS, class_name, path_text
from ood_models.data.sources.parquet import is_parquet, list_parquet, read_schema
from ood_models.data.sources.verdicts import divide_by_verdict, has_verdicts, without_anomalous
from ood_models.errors import UserError, list_names
from ood_models.progress import Progress, silent

# The splits that may serve each purpose, in order of preference.
TRAIN = ("train",)
TEST = ("test", "val")


@dataclass(frozen=True)
class Source:
    """A dataset that is on disk."""

    name: str
    path: Path

    @classmethod
    def at(cls, name: str) -> "Source":
        """The dataset at a path, named after the folder or the file's stem."""
        path = _existing_path(name)
        return cls(class_name(path.stem if path.is_file() else path.name), path)


@dataclass(frozen=True)
class Dataset:
    """A dataset's labelled training and test images."""

    name: str
    train: ImageSet
    test: ImageSet
    superclasses: str | None = None  # the grouping that made the classes, if one did

    @property
    def is_imagenet30(self) -> bool:
        """Whether the training classes are exactly ImageNet-30's, by name or by WordNet id."""
        return set(self.train.classes) in (set(IMAGENET30), set(IMAGENET30.values()))


def locate(
    data: str, downloads: Path, imagenet: str | None = None, progress: Progress = silent
) -> Source:
    """Resolve a built-in dataset's name or a path, downloading below `downloads` if need be.

    `imagenet` is the folder of the user's own copy, for `imagenet` and `imagenet30`.
    """
    if data in CATALOG:
        if imagenet and data.startswith("imagenet"):
            return Source(data, _existing_path(imagenet))
        return Source(data, CATALOG[data].fetch(downloads / data, progress))
    return Source.at(data)


def _existing_path(name: str) -> Path:
    """The absolute path. If it does not exist, the error suggests a built-in dataset."""
    folder = Path(name).expanduser().resolve()
    if not folder.exists():
        near = get_close_matches(name, CATALOG, n=1)
        fix = f"Did you mean {near[0]!r}?" if near else f"Built-in datasets: {list_names(CATALOG)}."
        raise UserError(f"{name!r} is not a built-in dataset, and {folder} does not exist. {fix}")
    return folder


def open_dataset(source: Source, superclasses: str | None = None) -> Dataset:
    """List both splits. With `superclasses`, files that have coarse labels are grouped by them."""
    train, test = (_list_split(source, split, allow_unsplit=False) for split in (TRAIN, TEST))
    if superclasses and _has_coarse_labels(train):
        if not _has_coarse_labels(test):
            raise UserError(
                f"{test.origin} must be Parquet with a coarse_label, as the training data is."
            )
        grouped = (_by_superclass(source, split, superclasses) for split in (TRAIN, TEST))
        return Dataset(source.name, next(grouped), next(grouped), superclasses)
    return Dataset(
        source.name, _final_images(source, train, True), _final_images(source, test, True)
    )


def open_images(
    source: Source, split: tuple[str, ...], labelled: bool = False, keep_anomalous: bool = False
) -> ImageSet:
    """A dataset's TRAIN or TEST split or, where there are no splits, all its images.

    TRAIN is assumed to be normal data, so classes named `anomaly`, `defect` and the like are left
    out. If they are classes to learn, pass `keep_anomalous` or ask for `labelled` images.
    """
    images = _final_images(source, _list_split(source, split), labelled)
    as_normal = split == TRAIN and not (labelled or keep_anomalous)
    return without_anomalous(images) if as_normal else images


def open_splits(source: Source) -> dict[str, ImageSet]:
    """Every split of a dataset by name, with all its classes. Undivided data has the name ''."""
    found = {}
    for split in SPLITS:
        with suppress(MissingSplit):
            listing = _list_split(source, (split,), allow_unsplit=False)
            found[split] = _final_images(source, listing, False)
    return found or {"": open_images(source, TEST)}


def open_path(name: str, split: tuple[str, ...], keep_anomalous: bool = False) -> ImageSet:
    """`open_images` for a path, which may also be one image. Its folder then names its class."""
    path = _existing_path(name)
    if path.is_dir() or is_parquet(path) or path.suffix.lower() in LIST_SUFFIXES:
        return open_images(Source.at(name), split, keep_anomalous=keep_anomalous)
    return replace(read_path(path), classes=(class_name(path.parent.name),))


def inspection_tests(source: Source) -> ImageSet | None:
    """The test split, if it is laid out as MVTec AD's: a folder of good images beside defects."""
    with suppress(UserError):
        if source.path.is_dir() and {"train", "test"} <= set(find_splits(source.path).places):
            images = open_images(source, TEST)
            return images if has_verdicts(images) else None
    return None


def read_path(path: Path) -> ImageSet:
    """Every image in a folder, Parquet file, list or image file, whatever its split or label.

    Their ids begin with the path as it was given, or are the paths in a list.
    """
    path = path.expanduser()
    if path.is_dir():
        found, notes = find_images(path, {"": path})
        if not (files := found[""]):
            raise UserError(f"{path} holds no images. If it holds Parquet files, name one of them.")
    elif is_parquet(path):
        rows = _fill_labels(list_parquet(path.absolute().parent, [path.absolute()]).images)
        return replace(
            rows, ids=np.array([f"{path_text(path)}#{n}" for n in rows.rows], dtype=object)
        )
    elif path.suffix.lower() in LIST_SUFFIXES:
        return _fill_labels(list_table(path).images)
    else:
        files, notes = [path], []
    absolute, labels = [file.absolute() for file in files], np.zeros(len(files), int)
    return file_set(absolute, list(map(path_text, files)), labels, [""]).with_notes(*notes)


def _fill_labels(images: ImageSet) -> ImageSet:
    """Put all the images in one class if any lacks a label, as scoring needs no labels."""
    if (images.labels != UNLABELLED).all():
        return images
    return replace(images, labels=np.zeros(len(images), int), classes=("",))


def _list_split(
    source: Source, split: tuple[str, ...], allow_unsplit: bool = True, label: str | None = None
) -> Listing:
    """`list_split` for a source. For ImageNet-30, only its own class folders, if they exist."""
    only = IMAGENET30 if source.name == "imagenet30" else None
    return list_split(source.path, split, allow_unsplit, label, only)


def _final_images(source: Source, listing: Listing, labelled: bool) -> ImageSet:
    """A listing's images with their final classes: see `cut_imagenet30`, `divide_by_verdict`."""
    images = listing.to_image_set(labelled)
    if source.name == "imagenet30" and listing.has_classes:
        return cut_imagenet30(images)
    return divide_by_verdict(images) if listing.origin.is_dir() and not labelled else images


def _has_coarse_labels(listing: Listing) -> bool:
    return is_parquet(listing.origin) and "coarse_label" in read_schema(listing.origin).names


def _by_superclass(source: Source, split: tuple[str, ...], grouping: str) -> ImageSet:
    """A CIFAR-100 split labelled by superclass, in the `standard` or the `csi` grouping."""
    coarse = _list_split(source, split, label="coarse_label").to_image_set(labelled=True)
    if grouping == "standard":
        return coarse
    fine = _list_split(source, split, label="fine_label").to_image_set(labelled=True)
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
