"""Choosing and listing one split of a dataset, whether its names or its columns mark it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from ood_models.data.sources.folders import (
    entries,
    files_below,
    holds_images,
    is_image_file,
    list_classes,
    list_folder,
    passed_over,
)
from ood_models.data.sources.layout import Layout, Place, find_splits
from ood_models.data.sources.listing import Listing
from ood_models.data.sources.lists import LISTS, is_image_list, list_table
from ood_models.data.sources.masks import mentions_masks
from ood_models.data.sources.names import SPLITS, text
from ood_models.data.sources.parquet import has_images, is_parquet, list_parquet
from ood_models.errors import UserError, list_names


def list_split(
    root: Path,
    wanted: tuple[str, ...],
    or_whole: bool = True,
    label: str | None = None,
    only: Mapping[str, str] | None = None,
) -> Listing:
    """The first of the `wanted` splits that has labels, or else the first that there is.

    With `or_whole`, data that is not divided stands for any split. `label` names a Parquet column.
    `only` maps classes to folders, and spares listing the others where those exist.
    """
    read = partial(_list, root, label=label, only=only)
    unlabelled = []
    for listing in _listings(root, wanted, or_whole, read):
        if not listing.has_classes:
            unlabelled.append(listing)
        elif unlabelled:
            return listing.noted(f"{text(root.name)} has no test labels, so its val split is read.")
        else:
            return listing
    return unlabelled[0]


def _listings(
    root: Path, wanted: tuple[str, ...], or_whole: bool, read: Callable[[Place], Listing]
) -> Iterator[Listing]:
    """Each of the `wanted` splits that exists, by the names of files or by marks within them."""
    layout = find_splits(root) if root.is_dir() else Layout()
    unread = [path for path in layout.unread if not mentions_masks(path.name)]
    notes = passed_over(root, unread, "in no split")
    if named := [split for split in wanted if split in layout.places]:
        for split in named:
            listing = read(layout.places[split]).noted(*notes)
            yield listing.part(split) if split in listing.marked else _whole(listing, split)
        return
    # One table may hold every split, and a train.csv may mark some of its rows as val.
    place = layout.places.get("train") if layout.places else _unsplit(root)
    if place == root and root.is_dir() and not (or_whole or holds_images(root)):
        place = None
    whole = read(place).noted(*notes) if place else None
    name = wanted[0]
    if whole and (marked := [split for split in wanted if split in whole.marked]):
        yield from map(whole.part, marked)
    elif whole and (len(whole.marked) > 1 or (or_whole and not layout.places)):
        yield _whole(whole, name)
    elif root.is_dir():
        raise UserError(
            f"{root} has no {name} data. It needs {name}.parquet, {name}.csv or {name}/<class>/ "
            "folders."
        )
    else:
        raise UserError(
            f"{root} is not divided into train and test data. Give it a column named split, or "
            "name the folder that holds both."
        )


def _whole(listing: Listing, split: str) -> Listing:
    """A listing in which no image is marked as `split` stands for it only if it is undivided."""
    if len(marked := listing.marked) > 1:
        raise UserError(
            f"{listing.origin} has no {split} data: its images are marked "
            f"{list_names(mark or 'blank' for mark in marked)}. Mark each as train, val or test."
        )
    if marked and marked[0] in SPLITS:
        return listing.noted(f"All of {listing.origin.name} is marked {marked[0]}, and is read.")
    return listing


def _unsplit(path: Path) -> Place:
    """What to read where no name marks a split: a table if one says more than the folders do."""
    if not path.is_dir():
        if path.suffix.lower() not in (".parquet", *LISTS):
            raise UserError(f"{path} is not a folder, a Parquet file or a CSV list of images.")
        return [path] if is_parquet(path) else path
    files = [each for each in entries(path, only=(".parquet", *LISTS)) if not each.is_dir()]
    if shards := [each for each in files if is_parquet(each) and has_images(each, or_paths=False)]:
        return shards
    dividing: list[Path] = []
    for file in files:
        with suppress(UserError):  # A table that cannot be read is passed over, and named.
            if is_parquet(file) or is_image_list(file):
                listing = list_parquet(path, [file]) if is_parquet(file) else list_table(file)
                dividing += [file] if listing.splits is not None else []
    if len(dividing) > 1:
        names = list_names(file.name for file in dividing)
        raise UserError(f"Several tables divide {path} into splits: {names}. Name one of them.")
    if dividing:
        return _unsplit(dividing[0])
    shards = list(filter(is_parquet, files))
    return shards if shards and not any(map(is_image_file, files_below(path))) else path


def _list(root: Path, place: Place, label: str | None, only: Mapping[str, str] | None) -> Listing:
    root = root if root.is_dir() else root.parent
    if isinstance(place, list):
        return list_parquet(root, place, label)
    if isinstance(place, dict):
        return list_classes(root, place)
    if place.is_file():
        return list_table(place)
    if only and all((place / folder).is_dir() for folder in only.values()):
        return list_classes(place, {name: place / folder for name, folder in only.items()})
    return list_folder(place)
