"""What the columns of a table of images mean, in CSV and in Parquet alike."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ood_models.data.sources.image_column import find_column
from ood_models.data.sources.listing import Listing, to_labels
from ood_models.data.sources.names import ANOMALOUS, NORMAL, name_key, split_mark
from ood_models.errors import list_names

# Column names as `name_key` gives them, in order of preference.
LABEL = (
    *("label", "labels", "finelabel", "class", "classes", "classname", "labelname", "classlabel"),
    *("category", "categoryname", "target", "classid", "labelid", "categoryid", "classindex"),
    *("classidx", "labelindex", "labelidx"),
)
GROUP = ("group", "groups", "groupid", "groupname", "groupkey", "groupno", "groupnumber")
SPLIT = ("split", "splits", "partition", "datasplit", "datasetsplit", "splitname", "traintestsplit")
MAYBE_SPLIT = ("set", "subset", "dataset", "imageset", "fold", "phase", "stage", "mode", "usage")
TRUE, FALSE = {"1", "1.0", "true", "t", "yes", "y", "x"}, {"0", "0.0", "false", "f", "no", "n", ""}

Table = Mapping[str, Sequence[str]]


def apply_columns(listing: Listing, table: Table, unread: Iterable[str] = ()) -> Listing:
    """Apply the columns that mark splits, anomalies and groups, and name the rest in a note.

    `table` has each cell as text, and lacks the columns of images and labels.
    """
    distinct = {column: set(cells) for column, cells in table.items()}
    flags = [c for c, values in distinct.items() if {v.lower() for v in values} <= TRUE | FALSE]
    used, splits, split_error = _find_splits(listing.origin, table, distinct, flags)
    listing = replace(listing, splits=splits, split_error=split_error)

    for column in (column for column in table if column not in used):
        if anomalous := _anomalous_values(column, distinct[column], column in flags):
            used.append(column)
            listing = _with_anomalies(listing, [cell in anomalous for cell in table[column]])

    if group := find_column(GROUP, (column for column in table if column not in used)):
        used.append(group)
        names = [unicodedata.normalize("NFKC", cell) for cell in table[group]]
        listing = replace(listing, groups=np.array(names, object))

    if unused := [*(column for column in table if column not in used), *unread]:
        return listing.with_notes(
            f"These columns of {listing.origin.name} are not used: {list_names(unused, 100)}. "
            "Those named label, group and split would be."
        )
    return listing


def _find_splits(
    path: Path, table: Table, distinct: Mapping[str, set[str]], flags: list[str]
) -> tuple[list[str], np.ndarray | None, str]:
    """(the columns that mark splits, each row's split or None, an error if they disagree).

    `distinct` has each column's values, and `flags` names the boolean columns.
    """
    found: dict[str, np.ndarray] = {}
    for column, values in distinct.items():
        if _holds_splits(column, values):
            meaning = {v: mark.split if (mark := split_mark(v)) else v for v in values}
            found[column] = np.array([meaning[cell] for cell in table[column]], dtype=object)
    if named := find_column(SPLIT, found):
        return [named], found[named], ""
    if found:
        first, *rest = found.values()
        agree = all((first == other).all() for other in rest)
        split_error = (
            f"{path} marks different splits in {list_names(found)}. Name the right column split."
        )
        return list(found), first, "" if agree else split_error

    marks = {
        c: m.split for c in flags if (m := split_mark(c)) and m.rest in ("", "is", "in", "for")
    }
    if len(flags) - len(marks) > 1:  # A column for each class, and one class is trains.
        marks = {column: split for column, split in marks.items() if name_key(column) != "train"}
    marks = {column: split for column, split in marks.items() if name_key(column) != "valid"}
    if not marks:
        return [], None, ""
    otherwise = "train" if "train" not in marks.values() else "test"
    otherwise = "" if {"train", "test"} <= set(marks.values()) else otherwise
    splits = np.full(len(table[flags[0]]), otherwise, dtype=object)
    for column in sorted(marks, key=lambda column: marks[column] != "train"):
        splits[[cell.lower() in TRUE for cell in table[column]]] = marks[column]
    return list(marks), splits, ""


def _holds_splits(column: str, values: set[str]) -> bool:
    """Whether a column marks splits: by its name, or by holding only two or more splits' names."""
    if name_key(column) in SPLIT:
        return any(values)
    if len(values) > 20:
        return False
    marks = [split_mark(value) for value in values if value]
    if name_key(column) in MAYBE_SPLIT and any(mark and not mark.rest for mark in marks):
        return True
    return all(marks) and len({mark.split for mark in marks if mark}) > 1


def _anomalous_values(column: str, values: set[str], is_flag: bool) -> set[str]:
    """The cells that call an image anomalous, as in `is_defect` = 1 or `status` = NG."""
    subject = name_key(column).removeprefix("is").removeprefix("has")
    if is_flag and subject in (*ANOMALOUS, *NORMAL):
        yes = TRUE if subject in ANOMALOUS else FALSE - {""}
        return {value for value in values if value.lower() in yes}
    if all(not value or name_key(value) in (*ANOMALOUS, *NORMAL) for value in values):
        return {value for value in values if name_key(value) in ANOMALOUS}
    return set()


def _with_anomalies(listing: Listing, anomalous: list[bool]) -> Listing:
    """Move the anomalous rows to the class `anomaly`. Without labels, the rest are `normal`."""
    images = listing.images
    names = (*images.classes, "" if (images.labels >= 0).any() else "normal")
    cells = ["anomaly" if a else names[k] for a, k in zip(anomalous, images.labels, strict=True)]
    present = set(cells)
    labels, classes = to_labels(cells, [n for n in (*names, "anomaly") if n and n in present])
    return replace(listing, images=replace(images, labels=labels, classes=classes))
