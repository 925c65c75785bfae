"""Tables with a row for each image, in a file that the user named."""

import csv
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ood_models.errors import UserError
from ood_models.reports.tables import FORMULA_STARTS, escape_formula
from ood_models.storage.destination import explain_write_errors


def check_table(
    name: str,
    kind: str,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    suffixes: Sequence[str] = (".csv", ".parquet"),
) -> Path:
    """The full path for --out. A file there must be empty, or an earlier table of this `kind`."""
    out = Path(name).expanduser().absolute()
    if out.suffix.lower() not in suffixes:
        raise UserError(f"--out must name a {' or '.join(suffixes)} file, not {name!r}.")
    if out.exists() and not (out.is_file() and not out.stat().st_size):
        found: list[str] = []
        with suppress(OSError, ValueError), out.open("rb") as file:
            if out.suffix.lower() == ".csv":
                found = file.readline(1000).decode().strip().split(",")
            else:
                found = pq.read_schema(file).names
        if [each for each in found if each not in optional] != list(columns):
            raise UserError(f"{out} exists and is not a table of {kind}. Name another file.")
    return out


def write_table(parts: Iterable[list[dict]], schema: pa.Schema, work: Path, out: Path) -> None:
    """Write lists of rows as Parquet or CSV in the `staging` folder `work`, then move it to `out`.

    The first column holds paths.
    """
    unfinished = work / "whole"
    with explain_write_errors(out):
        if out.suffix.lower() == ".parquet":
            with pq.ParquetWriter(unfinished, schema) as parquet:
                for rows in parts:
                    parquet.write_table(pa.Table.from_pylist(rows, schema))
        else:
            with unfinished.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(schema.names)
                for path, *rest in (row.values() for rows in parts for row in rows):
                    # A spreadsheet would run =x.png as a formula; ./=x.png is the same file.
                    formula = path.lstrip().startswith(FORMULA_STARTS)
                    writer.writerow([f"./{path}" if formula else path, *map(escape_formula, rest)])
        unfinished.replace(out)
