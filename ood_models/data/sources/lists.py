"""Text files that list images: CSV, and OpenOOD's."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from os.path import lexists
from pathlib import Path
from typing import NamedTuple

from ood_models.data.decoding.decode import IMAGE_SUFFIXES
from ood_models.data.imageset import ImageSet
from ood_models.data.sources.columns import GROUP, LABEL, SPLIT, apply_columns
from ood_models.data.sources.folders import file_set
from ood_models.data.sources.image_column import PATH, find_column, path_roots, resolve_file
from ood_models.data.sources.listing import Listing, to_labels
from ood_models.data.sources.names import class_name, name_key
from ood_models.errors import UserError

LIST_SUFFIXES = (".csv", ".tsv", ".txt")
LINES_ABOVE_HEADER = 20


class Rows(NamedTuple):
    """A parsed list: its column names, and each row's cells."""

    header: list[str]
    cells: dict[int, Sequence[str]]  # by line number


def is_image_list(path: Path) -> bool:
    """Whether a text file starts with a header that has a column of paths, or with a path."""
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(1 << 14).replace("\0", "").strip("\ufffd\n").split("\n")
        return _header(lines) is not None or _parse_line(path, lines[0].strip(), True) is not None
    return False


def list_table(path: Path) -> Listing:
    """List the images in a CSV or OpenOOD list. Relative paths start at one of `path_roots`."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {path} as a list of images: {error}. Save it as CSV in UTF-8."
        ) from error
    header, rows = _csv_rows(path, lines) or _headerless_rows(path, lines)
    if not rows:
        raise UserError(f"{path} lists no images.")
    table = dict(zip(header, zip(*rows.values(), strict=True), strict=True))
    table = {column: cells for column, cells in table.items() if any(cells)}
    ids = table.pop(find_column(PATH, header) or "")
    starts = path_roots(path)
    root = next((r for r in starts if any(lexists(resolve_file(r, n)) for n in ids[:100])), None)
    if root is None:
        raise UserError(f"{path} lists {ids[0]}, which is not in {starts[0]}. Paths start there.")

    label = find_column(LABEL, table)
    cells = [class_name(cell) for cell in table.pop(label)] if label else [""] * len(ids)
    names = set(cells) - {""}
    by_number = all(re.fullmatch(r"-?\d+", name) for name in names)
    labels, classes = to_labels(cells, sorted(sorted(names), key=int if by_number else str))
    images = file_set([resolve_file(root, name) for name in ids], ids, labels, classes)

    def label_error(part: ImageSet, row: int) -> str:
        if not label:
            return f"{path} needs a column named label."
        return f"{path}, line {list(rows)[part.sources[row]]}: it has no label, and others do."

    listing = Listing(path, class_name(path.stem), images, label_error, all_or_no_labels=True)
    return apply_columns(listing, table)


def _header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The header's (line number, delimiter, cells), or None. A title may stand above it."""
    for number, line in enumerate(lines[:LINES_ABOVE_HEADER], 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if find_column(PATH, cells):
                return number, delimiter, [cell.strip() for cell in cells]
    return None


def _csv_rows(path: Path, lines: list[str]) -> Rows | None:
    """Parse a delimited table, or return None if it has no header with a column of paths."""
    if not (found := _header(lines)):
        return None
    above, delimiter, header = found
    spellings = list(map(name_key, header))
    for number, name in enumerate(spellings):
        if name in spellings[:number] and name in (*PATH, *LABEL, *GROUP, *SPLIT):
            raise UserError(f"{path} has two columns named {header[number]}. Rename one.")
        if not name or name in spellings[:number]:
            header[number] = f"column {number + 1}"
    paths, rows = header.index(find_column(PATH, header) or ""), Rows(header, {})
    body = io.StringIO("\n".join(lines[above:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if not "".join(cells).strip() or cells == found[2]:
                continue
            if "".join(cells[len(header) :]).strip():
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
            cells = [cell.strip() for cell in cells + [""] * len(header)][: len(header)]
            if not cells[paths]:
                raise csv.Error("it has no path")
            rows.cells[above + reader.line_num] = cells
    except csv.Error as error:
        raise UserError(f"{path}, line {above + reader.line_num}: {error}.") from error
    return rows


def _headerless_rows(path: Path, lines: list[str]) -> Rows:
    """Parse a list without a header, of one path a line and perhaps its class number."""
    rows = Rows(["path", "label"], {})
    for number, line in enumerate(map(str.strip, lines), 1):
        if cells := _parse_line(path, line):
            rows.cells[number] = cells
        elif line:
            raise UserError(
                f"{path}, line {number}: {line[:80]!r} is not an image's path. A table needs a "
                "header with a column named path, and may have label, group and split."
            )
    return rows


def _parse_line(path: Path, line: str, needs_suffix: bool = False) -> tuple[str, str] | None:
    """Parse a line as (path, label), or None. In OpenOOD's lists a class number follows a space."""
    found = re.fullmatch(r"(.+?)\s+(-?\d+)", line) if path.suffix.lower() == ".txt" else None
    name, label = (found[1], found[2]) if found else (line, "")
    is_path = Path(name).suffix.lower() in IMAGE_SUFFIXES
    return (name, label) if is_path or (found and ("/" in name or not needs_suffix)) else None
