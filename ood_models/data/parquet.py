"""Parquet files in the Hugging Face image layout."""

import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ood_models.data.folders import text
from ood_models.data.imageset import ImageSet, image_column
from ood_models.errors import UserError, some

LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


def read_schema(path: Path) -> pa.Schema:
    try:
        return pq.read_schema(path)
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error


def read_parquet(
    root: Path, paths: Sequence[Path], label_column: str | None = None, labelled: bool = True
) -> ImageSet:
    """List the files' rows, reading only their labels. Ids are `<path from root>#<row>`.

    Unless they must be `labelled`, files without usable labels are one class.
    """
    try:
        parts = [_read_labels(path, label_column) for path in paths]
    except UserError:
        if labelled or not all(image_column(read_schema(path)) for path in paths):
            raise
        parts = [(np.zeros(pq.read_metadata(p).num_rows, int), [text(root.name)]) for p in paths]
    sizes = [len(labels) for labels, _ in parts]
    if not sum(sizes):
        raise UserError(f"{paths[0]} holds no images.")
    # Classes match by name, since each file numbers its own.
    classes = dict.fromkeys(name for _, names in parts for name in names)
    index = {name: number for number, name in enumerate(classes)}
    prefixes = [text(path.relative_to(root).as_posix()) for path in paths]
    return ImageSet(
        ids=np.array(
            [f"{p}#{row}" for p, size in zip(prefixes, sizes, strict=True) for row in range(size)],
            dtype=object,
        ),
        labels=np.concatenate(
            [np.array([index[n] for n in names], dtype=int)[labels] for labels, names in parts]
        ),
        classes=tuple(classes),
        files=tuple(map(str, paths)),
        sources=np.repeat(np.arange(len(paths)), sizes),
        rows=np.concatenate([np.arange(size) for size in sizes]),
    )


def _read_labels(path: Path, column: str | None) -> tuple[np.ndarray, list[str]]:
    schema = read_schema(path)
    column = column or next((name for name in schema.names if name.lower() in LABEL_COLUMNS), None)
    if image_column(schema) is None or column not in schema.names:
        raise UserError(
            f"{path} needs a column of encoded images and one named 'label'. "
            f"Its columns are: {some(schema.names)}."
        )
    with pq.ParquetFile(path) as file:
        values = file.read([column]).column(0)
    if pa.types.is_nested(values.type):
        raise UserError(f"{path}: column {column!r} must hold one class per image.")
    if values.null_count:
        row = values.is_null().index(True)
        raise UserError(f"{path}: row {row} has no {column}. Label it or remove it.")

    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    names = about.get("info", {}).get("features", {}).get(column, {}).get("names")
    if names and pa.types.is_integer(values.type):
        labels = values.to_numpy()
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= len(names)))):
            raise UserError(
                f"{path}: row {wrong[0]} has {column} {labels[wrong[0]]}, which is none of the "
                f"file's {len(names)} classes. Label it or remove it."
            )
    else:
        distinct, labels = np.unique(values.to_numpy(), return_inverse=True)
        names = pa.array(distinct).cast(pa.string()).to_pylist()
    return labels, [unicodedata.normalize("NFC", str(name)) for name in names]
