"""Parquet files of images, as Hugging Face and pandas write them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ood_models.data.imageset import ImageSet
from ood_models.data.sources.columns import GROUP, LABEL, apply_columns
from ood_models.data.sources.image_column import BINARY, PATH, TEXT, find_column, image_column
from ood_models.data.sources.listing import Listing, to_labels
from ood_models.data.sources.names import class_name, name_key, path_text
from ood_models.errors import UserError, list_names


class Column(NamedTuple):
    """A Parquet column read as text."""

    cells: list[str]  # as text, and empty where there is no value
    names: list[str]  # the values that it may have, in their order


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and not path.is_dir()


def read_schema(path: Path) -> pa.Schema:
    """A Parquet file's schema. An unreadable file raises `UserError`."""
    try:
        return pq.read_schema(path)
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error


def has_images(path: Path, or_paths: bool = True) -> bool:
    """Whether a file has a column of images or, with `or_paths`, one of their paths as text."""
    schema = read_schema(path)
    column = image_column(schema, path)
    return column is not None and (or_paths or schema.field(column).type not in TEXT)


def list_parquet(root: Path, paths: Sequence[Path], label: str | None = None) -> Listing:
    """List the files' rows without reading their images. Ids are `<path from root>#<row>`."""
    shards = [_read_columns(path) for path in paths]
    sizes = [pq.read_metadata(path).num_rows for path in paths]
    if not sum(sizes):
        raise UserError(f"{paths[0]} holds no images.")
    table: dict[str, list[str]] = {name: [] for columns, _ in shards for name in columns}
    for (columns, _), size in zip(shards, sizes, strict=True):
        for name, cells in table.items():
            cells += columns[name].cells if name in columns else [""] * size
    label = label or find_column(LABEL, table) or ""
    # Classes match by name, since each file numbers its own.
    names = [name for columns, _ in shards if label in columns for name in columns[label].names]
    labels, classes = to_labels(table.pop(label, [""] * sum(sizes)), names)
    prefixes = [path_text(path.relative_to(root).as_posix()) for path in paths]
    ids = [f"{p}#{row}" for p, size in zip(prefixes, sizes, strict=True) for row in range(size)]
    images = ImageSet(
        ids=np.array(ids, dtype=object),
        labels=labels,
        classes=classes,
        files=tuple(map(str, paths)),
        sources=np.repeat(np.arange(len(paths)), sizes),
        rows=np.concatenate([np.arange(size) for size in sizes]),
    )
    unread = dict.fromkeys(name for _, names in shards for name in names)
    if "fine_label" in (label, *table):  # CIFAR-100's two levels are both read, when asked for.
        table = {k: cells for k, cells in table.items() if k not in ("fine_label", "coarse_label")}
    listing = Listing(paths[0], class_name(root.name), images, partial(_label_error, label))
    return apply_columns(listing, table, unread)


def original_names(images: ImageSet) -> list[str]:
    """The name of the file that each row was made from, or an empty one."""
    names = []
    for file in images.files:
        with pq.ParquetFile(file) as parquet:
            leaves = [column.path for column in parquet.schema if column.name == "path"]
            leaves += filter(None, [find_column(PATH, _read_columns(Path(file))[0])])
            cells = parquet.read(leaves[:1]).flatten().column(0).to_pylist() if leaves else None
            names.append(cells or [""] * parquet.metadata.num_rows)
    return [names[file][row] or "" for file, row in zip(images.sources, images.rows, strict=True)]


def _read_columns(path: Path) -> tuple[dict[str, Column], list[str]]:
    """The columns beside the images that can be read as text, and the names of the others."""
    schema = read_schema(path)
    if (image := image_column(schema, path)) is None:
        raise UserError(
            f"{path} needs a column of encoded images, or one of their paths named path. "
            f"Its columns are: {list_names(schema.names)}."
        )
    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = about.get("info", {}).get("features", {})
    beside = [f for f in schema if f.name != image and not f.name.startswith("__index_level_")]
    columns = {}
    with pq.ParquetFile(path) as file:
        for field in beside:
            is_blob = field.type in BINARY and name_key(field.name) not in (*LABEL, *GROUP)
            if not (is_blob or pa.types.is_nested(field.type)):
                with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                    names = features.get(field.name, {}).get("names")
                    columns[field.name] = _as_text(file.read([field.name]).column(0), names)
    return columns, [field.name for field in beside if field.name not in columns]


def _as_text(values: pa.ChunkedArray, names: list[str] | None) -> Column:
    """Convert a column to text. `names` are Hugging Face's class names for its integers."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if names and pa.types.is_integer(values.type):
        keys = list(range(len(names)))
    else:
        distinct = values.unique().drop_null().sort()
        keys, names = distinct.to_pylist(), distinct.cast(pa.string()).to_pylist()
    meaning = {key: class_name(str(name)) for key, name in zip(keys, names or (), strict=True)}
    cells = [meaning.get(value, "") for value in values.to_pylist()]
    return Column(cells, [name for name in meaning.values() if name])


def _label_error(column: str, images: ImageSet, index: int) -> str:
    """The error message for the image at `index`, which has no valid label."""
    path, row = Path(images.files[images.sources[index]]), int(images.rows[index])
    if column not in (columns := read_schema(path).names):
        return (
            f"{path} needs a column named label, with one class for each image. "
            f"Its columns are: {list_names(columns)}."
        )
    value = pq.read_table(path, columns=[column]).column(0)[row].as_py()
    unknown = f"{column} {value}, which is none of the file's classes"
    problem = f"no {column}" if value in (None, "") else unknown
    return f"{path}: row {row} has {problem}. Label it or remove it."
