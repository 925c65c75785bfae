"""Where in a dataset's folder its splits are, told from the names of folders and files."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ood_models.data.sources.folders import holds_images, is_image_file, list_dir, subfolders
from ood_models.data.sources.lists import LIST_SUFFIXES, is_image_list
from ood_models.data.sources.masks import mentions_masks
from ood_models.data.sources.names import (
    ANOMALOUS,
    IMAGES,
    SPLITS,
    Mark,
    class_name,
    name_key,
    path_text,
    split_mark,
    words,
)
from ood_models.data.sources.parquet import has_images, is_parquet
from ood_models.errors import UserError, list_names

# Folders that are kept beside a dataset's splits, and are no classes.
AUXILIARY = (
    *ANOMALOUS,
    "groundtruth",
    *("unlabeled", "unlabelled", "extra", "new", "pred", "predict", "predictions", "inference"),
    *("calibration", "calib", "samples", "examples", "docs", "assets", "outputs", "results"),
)

# Parquet files, a folder or a list, or a folder for each class.
Place = list[Path] | Path | dict[str, Path]


@dataclass(frozen=True)
class Layout:
    """Where each split of a dataset is, and which of its entries belong to none."""

    places: dict[str, Place] = field(default_factory=dict)  # by split: train, test or val
    unread: tuple[Path, ...] = ()  # what holds images, and belongs to no split


def find_splits(root: Path) -> Layout:
    """The splits in `root`, in its only folder, or in each of its class folders."""
    if (layout := _splits_in(root)).places:
        return layout
    folders = list(filter(holds_images, subfolders(root)))
    kept = [folder for folder in folders if not _is_auxiliary(folder.name)]
    if any(name_key(folder.name) in IMAGES for folder in kept):
        kept = [folder for folder in kept if not mentions_masks(folder.name)]
    inner = {f: find_splits(f) if len(kept) == 1 else _splits_in(f, True) for f in kept}
    inner = {folder: layout for folder, layout in inner.items() if layout.places}
    places = [place for layout in inner.values() for place in layout.places.values()]
    in_parquet = any(isinstance(place, list) for place in places)
    if not in_parquet and not any(len(layout.places) > 1 for layout in inner.values()):
        return Layout()
    if not in_parquet and (_is_flat(root) or len(inner) < len(kept)):
        raise UserError(
            f"{path_text(next(iter(inner)))} is divided into splits, and other images in "
            f"{path_text(root)} are not. Name one folder, or divide them all."
        )
    unread = tuple(folder for folder in folders if folder not in inner)
    if len(inner) == 1:
        (layout,) = inner.values()
        return replace(layout, unread=layout.unread + unread)
    by_class: dict[str, dict[str, Path]] = {}
    for folder, layout in inner.items():
        unread += layout.unread
        for split, place in layout.places.items():
            if not (isinstance(place, Path) and place.is_dir()):
                homes = list_names(folder.name for folder in inner)
                raise UserError(f"{root} holds several datasets ({homes}). Name one of them.")
            by_class.setdefault(split, {})[class_name(folder.name)] = place
    return Layout(dict(by_class), unread)


def _splits_in(root: Path, pairs_only: bool = False) -> Layout:
    """Find the splits among a folder's direct entries.

    With `pairs_only`, a lone folder that may be either a split or a class raises no error.
    """
    content = list_dir(root, only=(".parquet", *LIST_SUFFIXES))
    marks = {path: mark for path in content if (mark := _mark(path, root)) and _holds(path)}
    if not marks:
        return Layout()
    others = [p for p in content if p not in marks and (p.is_dir() or is_parquet(p)) and _holds(p)]
    if not _are_splits(root, marks, [p for p in others if not _is_auxiliary(p.name)], pairs_only):
        return Layout()
    places, unread = {}, []
    for split in SPLITS:
        if named := {path: mark.rest for path, mark in marks.items() if mark.split == split}:
            places[split], spare = _choose(root, split, named)
            unread += spare
    if any(isinstance(place, Path) and place.is_file() for place in places.values()):
        others = []  # The lists name the images in them.
    return Layout(places, (*unread, *others))


def _mark(path: Path, root: Path) -> Mark | None:
    """The split that an entry's name mentions, if any.

    Shards such as `train-00000-of-00002` and OpenOOD's `train_<folder>` count as plain `train`.
    """
    name = path.name if path.is_dir() else path.stem
    if is_parquet(path) and (mark := split_mark(name.split("-")[0])) and not mark.rest:
        return mark
    return split_mark(name.removesuffix(f"_{root.name}")) or split_mark(name)


def _are_splits(root: Path, marks: dict[Path, Mark], others: list[Path], quiet: bool) -> bool:
    """Whether the entries named like splits are splits, not classes such as `bullet_train`.

    `others` are the remaining entries with images. An ambiguous case raises, unless `quiet`.
    """
    bare = [path for path, mark in marks.items() if not mark.rest]
    if _has_split_pair((mark.rest, mark.split) for mark in marks.values()):
        return True  # train and test, or seg_train and seg_test
    if not others and _has_split_pair((mark.leads, mark.split) for mark in marks.values()):
        return True  # normal_train and mixed_test, but not bullet_train and test_tube
    if not bare:
        return not others and len(marks) == 1 and not _is_flat(next(iter(marks)))
    lone = bare[0]
    if len(bare) > 1 or lone.is_file() or name_key(lone.name) not in ("train", "valid"):
        return True
    peers = [p for p in (*others, *marks) if p != lone and _is_flat(p) == _is_flat(lone)]
    if not _is_flat(lone):
        return len(peers) < 5
    if len(peers) == 1 and name_key(peers[0].name) != "invalid" and not quiet:
        raise UserError(
            f"{path_text(lone)} may be a split, or a class like {path_text(peers[0].name)} "
            "beside it. For a split, name that folder itself. For classes, move both into "
            f"{path_text(root)}/training/."
        )
    return not peers


def _has_split_pair(pairs: Iterable[tuple[object, str]]) -> bool:
    """Whether some key comes with two different splits."""
    distinct = set(pairs)
    return len({key for key, _ in distinct}) < len(distinct)


def _choose(root: Path, split: str, named: dict[Path, str]) -> tuple[Place, list[Path]]:
    """Choose among the entries that name `split`. Also returns the folders left unread.

    `named` maps each entry to the rest of its name, as `Mark.rest` gives it.
    """
    paths = [path for path, rest in named.items() if not rest] or list(named)
    if shards := list(filter(is_parquet, paths)):
        return shards, []
    folders = [path for path in paths if path.is_dir()]
    lists = [path for path in paths if path.is_file()]
    # A table beside a flat folder is there to label it.
    tables = [path for path in lists if path.suffix.lower() != ".txt"]
    found = tables if tables and all(map(_is_flat, folders)) else folders or lists
    spellings = [w + end for w in SPLITS[split] for end in ("", f"_{root.name}")]
    exact = {(p.name if p.is_dir() else p.stem).lower(): p for p in found}
    best = next((exact[name.lower()] for name in spellings if name.lower() in exact), None)
    if best or len(found) == 1:
        best = best or found[0]
        return _unwrap(best), [p for p in named if p != best and p.is_dir() and best.is_dir()]
    by_class = {class_name(named[path]): path for path in found if _is_flat(path)}
    if len(by_class) < len(found):
        raise UserError(
            f"{path_text(root)} has several that may be its {split} data: "
            f"{list_names(path_text(path.name) for path in found)}. Name one of them, or rename "
            "the others."
        )
    return by_class, []


def _unwrap(path: Path) -> Place:
    """Look inside a split's folder for Parquet shards, or for a lone folder of the same name.

    Unpacking an archive often leaves the latter. Any other path is returned as it is.
    """
    if not path.is_dir():
        return path
    content = list_dir(path, only=(".parquet",))
    if shards := [each for each in content if is_parquet(each) and has_images(each)]:
        return shards
    return content[0] if [p.name for p in content] == [path.name] and not _is_flat(path) else path


def _holds(path: Path) -> bool:
    """Whether an entry holds or lists images."""
    if path.is_dir():
        return holds_images(path)
    return has_images(path) if is_parquet(path) else is_image_list(path)


def _is_flat(path: Path) -> bool:
    """Whether `path` is a folder with image files directly in it."""
    return path.is_dir() and any(is_image_file(p) for p in list_dir(path) if not p.is_dir())


def _is_auxiliary(name: str) -> bool:
    """Whether a folder's name marks it as neither a split nor a class, as `docs` or `masks`."""
    return name_key(name) in AUXILIARY or words(name) in (["masks"], ["annotations"])
