"""Text files that list images: CSV, and OpenOOD's."""

import csv
import io
import re
import unicodedata
from pathlib import Path

import numpy as np

from ood_models.data.folders import IMAGE_SUFFIXES, file_set
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError

LISTS = (".csv", ".tsv", ".txt")
COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath"),
    "label": ("label", "class"),
    "group": ("group",),
}
# Where a list's paths may start: beside it, or where OpenOOD keeps its images.
ROOTS = (".", "../../images_classic", "../../images_largescale")
LINES_ABOVE_HEADER = 20

Row = dict[str, str]


def read_image_list(path: Path) -> ImageSet:
    """Paths are absolute, or start at the list's folder."""
    try:
        content = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {path} as a list of images: {error}. Save it as CSV in UTF-8."
        ) from error
    rows = _csv_rows(path, content)
    if rows is None:
        rows = _plain_rows(path, content)
    if not rows:
        raise UserError(f"{path} lists no images.")
    ids = [row["path"] for row in rows]
    roots = [(path.parent / root).resolve() for root in ROOTS]
    root = next((r for r in roots if any(_at(r, name).exists() for name in ids[:100])), None)
    if root is None:
        raise UserError(f"{path} lists {ids[0]}, which is not in {roots[0]}. Paths start there.")
    names = [unicodedata.normalize("NFC", row.get("label", path.stem)) for row in rows]
    numbered = all(re.fullmatch(r"-?\d+", name) for name in names)
    classes = sorted(set(names), key=int if numbered else str)
    index = {name: number for number, name in enumerate(classes)}
    labels = np.array([index[name] for name in names])
    images = file_set([_at(root, name) for name in ids], ids, labels, classes)
    groups = [row.get("group", "") for row in rows]
    return images.grouped(groups) if any(groups) else images


def _at(root: Path, name: str) -> Path:
    """A list made on Windows has backslashes."""
    path = root / Path(name).expanduser() if name.startswith("~/") else root / name
    return root / name.replace("\\", "/") if "\\" in name and not path.exists() else path


def _csv_rows(path: Path, content: str) -> list[Row] | None:
    """None if there is no header. Spreadsheets differ in delimiter, and may put a title on top."""
    lines = content.split("\n")
    for above, line in enumerate(lines[:LINES_ABOVE_HEADER]):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]
            if set(header) & set(COLUMNS["path"]):
                return _below_header(
                    path, "\n".join(lines[above + 1 :]), above + 1, delimiter, header
                )
    return None


def _below_header(
    path: Path, body: str, above: int, delimiter: str, header: list[str]
) -> list[Row]:
    columns = {}
    for kind, names in COLUMNS.items():
        if present := [name for name in names if name in header]:
            if header.count(present[0]) > 1:
                raise UserError(f"{path} has two columns named {present[0]}. Rename one.")
            columns[kind] = header.index(present[0])
    rows = []
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if not "".join(cells).strip():
                continue
            if "".join(cells[len(header) :]).strip():
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
            cells += [""] * len(header)
            rows.append({kind: cells[column].strip() for kind, column in columns.items()})
            if not rows[-1]["path"]:
                raise csv.Error("it has no path")
            rows[-1]["line"] = str(above + reader.line_num)
    except csv.Error as error:
        raise UserError(f"{path}, line {above + reader.line_num}: {error}.") from error
    unlabelled = [row for row in rows if not row.get("label")]
    if unlabelled and len(unlabelled) < len(rows):
        raise UserError(f"{path}, line {unlabelled[0]['line']}: it has no label, and others do.")
    return [{kind: value for kind, value in row.items() if value} for row in rows]


def _plain_rows(path: Path, content: str) -> list[Row]:
    """A path on each line, in OpenOOD's lists followed by a space and the class's number."""
    rows = []
    for number, line in enumerate(map(str.strip, content.split("\n")), 1):
        if path.suffix.lower() == ".txt" and (found := re.fullmatch(r"(.+?)\s+(-?\d+)", line)):
            rows.append({"path": found[1], "label": found[2]})
        elif Path(line).suffix.lower() in IMAGE_SUFFIXES:
            rows.append({"path": line})
        elif line:
            raise UserError(
                f"{path}, line {number}: {line[:80]!r} is not an image's path. A table needs a "
                "header with a column named path, and may have label and group."
            )
    return rows
