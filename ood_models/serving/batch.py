"""Score many files into one table, a chunk at a time, so that an interrupted run continues."""

import csv
import heapq
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, repeat, tee
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ood_models.batching import batched_indices
from ood_models.data.datasets import read_path
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError, list_names
from ood_models.patches.heatmap import BOX, Heatmap, heatmaps_bytes, read_heatmaps
from ood_models.progress import Progress, silent
from ood_models.reports.tables import FORMULA_STARTS, escape_formula
from ood_models.serving.maps import MapFolder
from ood_models.serving.saved_detector import Row, SavedDetector
from ood_models.settings import ScoreSettings
from ood_models.storage.artifact import Artifact, json_bytes, make_key
from ood_models.storage.destination import explain_write_errors, staging

CHUNK, GALLERY_SIZE, MAX_UNREADABLE_NOTES = 256, 24, 20
COLUMNS = ["path", "score", "p_value", "is_ood", "error"]  # then any class, and any box
HEATMAPS = "heatmaps.parquet"


@dataclass(frozen=True)
class Chunk:
    """Up to CHUNK rows of one input, and the artifact in which their scores are saved."""

    images: ImageSet  # the whole input that it is part of
    rows: np.ndarray
    artifact: Artifact

    def scored(self) -> list[Row]:
        """Read the saved scores. They are JSON, as making an Arrow table would import pandas."""
        return self.artifact.read_json("scored.json")

    def heatmap(self, at: int) -> list[Heatmap]:
        """The heatmap of the readable row at this position, if heatmaps were saved."""
        if HEATMAPS not in self.artifact.names():
            return []
        before = sum(row["error"] is None for row in self.scored()[:at])
        return read_heatmaps(self.artifact.read_table(HEATMAPS).slice(before, 1))


def score_files(settings: ScoreSettings, store: str, progress: Progress = silent) -> dict[str, Any]:
    """Score the images at `settings.paths`, write the table `settings.out` and return a summary.

    `store` caches the features that a gallery needs.
    """
    detector = SavedDetector.load(settings.detector, settings.trust_code)
    precision = settings.precision or detector.precision
    detector = replace(
        detector, tpr=settings.tpr or detector.tpr, device=settings.device, precision=precision
    )
    threshold, out = detector.calibration.threshold(detector.tpr), _check_output(settings.out)
    if absent := [path for path in settings.paths if not os.path.lexists(Path(path).expanduser())]:
        raise UserError(f"There is no file or folder at: {list_names(absent)}.")
    sets = [read_path(Path(path)) for path in settings.paths]
    maps = None
    if settings.maps:
        detector.require_inspector()
        maps = MapFolder.of(settings.maps, settings.paths, sets)
    if settings.gallery:
        from ood_models.serving.gallery import Gallery

        gallery = Gallery.of(detector, settings.gallery, settings.normal)

    schema = pa.schema({"path": "string"} | detector.columns)
    with staging(out) as work:
        keeps_heatmaps = bool(settings.gallery and detector.inspector)
        key = detector.key, maps, keeps_heatmaps
        chunks = [
            Chunk(images, rows, Artifact.at(work) / make_key(key, _file_state(images.take(rows))))
            for images in sets
            for rows in batched_indices(len(images), CHUNK)
        ]
        todo = [chunk for chunk in chunks if not chunk.artifact.exists()]
        with explain_write_errors(out, *[maps.folder] if maps else []):
            _score_all(detector, todo, schema, maps, keeps_heatmaps, progress)
            _write_out(map(Chunk.scored, chunks), schema, work / "whole", out)

        summary = _summary(chunks, [note for images in sets for note in images.notes])
        summary |= {"threshold": threshold, "tpr": detector.tpr, "output": str(out)}
        summary |= {"maps": maps.folder} if maps else {}
        summary["scored_now"] = sum(len(chunk.rows) for chunk in todo)
        if settings.gallery:
            with explain_write_errors(gallery.file, store):
                unusual = _most_unusual(chunks)
                summary["report"] = gallery.write(summary["headline"], unusual, store, progress)
    return summary


def _check_output(name: str) -> Path:
    """The absolute output path. Refuses to replace all but an empty file or a table of scores."""
    out = Path(name).expanduser().absolute()
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise UserError(f"--out must name a .csv or .parquet file, not {name!r}.")
    if out.exists() and not (out.is_file() and not out.stat().st_size):
        columns: list[str] = []
        with suppress(OSError, ValueError), out.open("rb") as file:
            if out.suffix.lower() == ".csv":
                columns = file.readline(200).decode().strip().split(",")
            else:
                columns = pq.read_schema(file).names
        if [name for name in columns if name not in ("class", *BOX)] != COLUMNS:
            raise UserError(f"{out} exists and is not a table of scores. Name another file.")
    return out


def _file_state(images: ImageSet) -> list[Any]:
    """A cache key that changes if any file does: the ids, and the files' sizes and change times."""
    state: list[Any] = [images.ids.tolist()]
    for source in np.unique(images.sources):
        with suppress(OSError):
            status = Path(images.files[source]).stat()
            state.append((images.files[source], status.st_size, status.st_ctime_ns))
    return state


def _score_all(
    detector: SavedDetector,
    todo: list[Chunk],
    schema: pa.Schema,
    maps: MapFolder | None,
    keeps_heatmaps: bool,
    progress: Progress,
) -> None:
    """Score the chunks in one pass, saving each one's rows as soon as it is complete."""
    wanted: dict[ImageSet, list[int]] = {}
    for chunk in todo:
        wanted.setdefault(chunk.images, []).extend(chunk.rows.tolist())
    encoded: Iterator[Any] = chain.from_iterable(
        each.take(np.array(rows)).encoded() for each, rows in wanted.items()
    )
    total = sum(map(len, wanted.values()))
    encoded, again = tee(encoded) if maps else (encoded, repeat(None))
    pixel_range = detector.networks[0].preprocessing.pixel_range
    with progress("Scoring", total) as advance, closing(detector.results(encoded)) as results:
        for chunk in todo:
            rows, kept = [], []
            for number, (row, heatmap), data in zip(chunk.rows, results, again, strict=False):
                rows.append(dict.fromkeys(schema.names) | row | {"path": chunk.images.ids[number]})
                if maps and heatmap and data:
                    maps.write(chunk.images, number, data, heatmap, pixel_range)
                if keeps_heatmaps and heatmap:
                    kept.append(heatmap)
                advance(1)
            more = {HEATMAPS: heatmaps_bytes(kept)} if kept else {}
            chunk.artifact.write({"scored.json": json_bytes(rows)} | more)


def _write_out(parts: Iterable[list[Row]], schema: pa.Schema, unfinished: Path, out: Path) -> None:
    """Write the rows to `unfinished` as Parquet or CSV, then move that file to `out`."""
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


def _scored_rows(chunks: Iterable[Chunk]) -> Iterator[tuple[Row, Chunk, int]]:
    """Yield each scored row with its chunk and its position there."""
    for chunk in chunks:
        for at, row in enumerate(chunk.scored()):
            yield row, chunk, at


def _most_unusual(chunks: list[Chunk]) -> list[tuple[Row, ImageSet, list[Heatmap]]]:
    """The highest-scoring readable images: each one's row, a set of it alone, and any heatmap."""
    scored = (each for each in _scored_rows(chunks) if each[0]["error"] is None)
    top = heapq.nlargest(GALLERY_SIZE, scored, key=lambda each: each[0]["score"])
    return [(row, chunk.images.take(chunk.rows[[at]]), chunk.heatmap(at)) for row, chunk, at in top]


def _summary(chunks: list[Chunk], input_notes: list[str]) -> dict[str, Any]:
    """Counts of all, flagged and unreadable images, with a headline and notes for the user."""
    count, flagged, unreadable, notes = 0, 0, 0, list(dict.fromkeys(input_notes))
    for row, _, _ in _scored_rows(chunks):
        count, flagged = count + 1, flagged + bool(row["is_ood"])
        if row["error"] is not None and (unreadable := unreadable + 1) <= MAX_UNREADABLE_NOTES:
            notes.append(f"Unreadable: {row['path']} ({row['error']})")
    headline = f"{flagged:,} of {count:,} images are OOD ({100 * flagged / count:.1f}%)"
    return {
        "headline": headline + (f", and {unreadable:,} could not be read" if unreadable else ""),
        "images": count,
        "flagged": flagged,
        "unreadable": unreadable,
        "rate": (flagged + unreadable) / count,  # An unreadable image never counts as normal.
        "notes": notes,
    }
