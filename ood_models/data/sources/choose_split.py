"""Choosing and listing one split of a dataset, marked by file names or by a table's column."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from ood_models.data.sources.folders import (
    files_below,
    holds_images,
    is_image_file,
    list_classes,
    list_dir,
    list_folder,
    skipped_note,
)
from ood_models.data.sources.layout import Layout, Place, find_splits
from ood_models.data.sources.listing import Listing
from ood_models.data.sources.lists import LIST_SUFFIXES, is_image_list, list_table
from ood_models.data.sources.masks import mentions_masks
from ood_models.data.sources.names import SPLITS, path_text
from ood_models.data.sources.parquet import has_images, is_parquet, list_parquet
from ood_models.errors import UserError, list_names


class MissingSplit(UserError):
    """The data is in order, but has no such split."""


def list_split(
    root: Path,
    wanted: tuple[str, ...],
    allow_unsplit: bool = True,
    label: str | None = None,
    only: Mapping[str, str] | None = None,
) -> Listing:
    """List the first of the `wanted` splits that has labels, or else the first that exists.

    With `allow_unsplit`, data that is not divided serves as any split. `label` names a Parquet
    column. `only` maps classes to folders: if all of those exist, no others are listed.
    """
    read = partial(_read, root, label=label, only=only)
    unlabelled = []
    for listing in _listings(root, wanted, allow_unsplit, read):
        if not listing.has_classes:
            unlabelled.append(listing)
        elif unlabelled:
            note = f"{path_text(root.name)} has no test labels, so its val split is read."
            return listing.with_notes(note)
        else:
            return listing
    return unlabelled[0]


def _listings(
    root: Path, wanted: tuple[str, ...], allow_unsplit: bool, read: Callable[[Place], Listing]
) -> Iterator[Listing]:
    """Yield each of the `wanted` splits that exists, by file and folder names or by columns."""
    layout = find_splits(root) if root.is_dir() else Layout()
    unread = [path for path in layout.unread if not mentions_masks(path.name)]
    notes = skipped_note(root, unread, "in no split")
    if named := [split for split in wanted if split in layout.places]:
        for split in named:
            listing = read(layout.places[split]).with_notes(*notes)
            yield listing.part(split) if split in listing.marked else _use_as_split(listing, split)
        return
    # One table may hold every split, and a train.csv may mark some of its rows as val.
    place = layout.places.get("train") if layout.places else _unsplit_place(root)
    if place == root and root.is_dir() and not (allow_unsplit or holds_images(root)):
        place = None
    whole = read(place).with_notes(*notes) if place else None
    name = wanted[0]
    if whole and (marked := [split for split in wanted if split in whole.marked]):
        yield from map(whole.part, marked)
    elif whole and (len(whole.marked) > 1 or (allow_unsplit and not layout.places)):
        yield _use_as_split(whole, name)
    elif root.is_dir():
        raise MissingSplit(
            f"{root} has no {name} data. It needs {name}.parquet, {name}.csv or {name}/<class>/ "
            "folders."
        )
    else:
        raise MissingSplit(
            f"{root} is not divided into train and test data. Give it a column named split, or "
            "name the folder that holds both."
        )


def _use_as_split(listing: Listing, split: str) -> Listing:
    """Use a whole listing as `split`, which none of its images is marked as. Raises if divided."""
    if len(marked := listing.marked) > 1:
        raise MissingSplit(
            f"{listing.origin} has no {split} data: its images are marked "
            f"{list_names(mark or 'blank' for mark in marked)}. Mark each as train, val or test."
        )
    if marked and marked[0] in SPLITS:
        return listing.with_notes(
            f"All of {listing.origin.name} is marked {marked[0]}, and is read."
        )
    return listing


def _unsplit_place(path: Path) -> Place:
    """What to read when no name marks a split: Parquet shards, a table, or the folder itself.

    A table of paths is chosen only if it marks splits, or is Parquet with no image files beside it.
    """
    if not path.is_dir():
        if path.suffix.lower() not in (".parquet", *LIST_SUFFIXES):
            raise UserError(f"{path} is not a folder, a Parquet file or a CSV list of images.")
        return [path] if is_parquet(path) else path
    files = [p for p in list_dir(path, only=(".parquet", *LIST_SUFFIXES)) if not p.is_dir()]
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
        return _unsplit_place(dividing[0])
    shards = list(filter(is_parquet, files))
    return shards if shards and not any(map(is_image_file, files_below(path))) else path


def _read(root: Path, place: Place, label: str | None, only: Mapping[str, str] | None) -> Listing:
    """List the images in a `Place`, with the reader for its kind."""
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
