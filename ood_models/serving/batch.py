"""Score many files into one table, a chunk at a time, so that an interrupted run continues."""

import heapq
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, repeat, tee
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors.numpy import load, save

from ood_models.batching import batched_indices, evenly_spaced
from ood_models.data.datasets import read_path
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError, list_names
from ood_models.evaluation.drift import MOST_ROWS
from ood_models.patches.heatmap import BOX, Heatmap, heatmaps_bytes, read_heatmaps
from ood_models.progress import Progress, silent
from ood_models.reports.table_files import check_table, write_table
from ood_models.serving.maps import MapFolder
from ood_models.serving.saved_detector import Row, SavedDetector
from ood_models.settings import ScoreSettings
from ood_models.storage.artifact import FORMAT, Artifact, json_bytes, make_key
from ood_models.storage.destination import explain_write_errors, staging

CHUNK, GALLERY_SIZE, MAX_UNREADABLE_NOTES = 256, 24, 20
COLUMNS = ["path", "score", "p_value", "is_ood", "error"]  # then any class, and any box
HEATMAPS, SAMPLE = "heatmaps.parquet", "sample.safetensors"
DRIFT_NOTED = 0.01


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
    if precision != detector.precision:  # Its features would all seem to have drifted.
        detector = replace(detector, precision=precision, images=None)
    detector = replace(detector, tpr=settings.tpr or detector.tpr, device=settings.device)
    threshold = detector.calibration.threshold(detector.tpr)
    out = check_table(settings.out, "scores", COLUMNS, optional=("class", *BOX))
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
        key = FORMAT, detector.key, maps, keeps_heatmaps
        chunks = [
            Chunk(images, rows, Artifact.at(work) / make_key(key, _file_state(images.take(rows))))
            for images in sets
            for rows in batched_indices(len(images), CHUNK)
        ]
        todo = [chunk for chunk in chunks if not chunk.artifact.exists()]
        with explain_write_errors(out, *[maps.folder] if maps else []):
            share = MOST_ROWS / sum(map(len, sets))
            _score_all(detector, todo, schema, maps, keeps_heatmaps, share, progress)
        write_table(map(Chunk.scored, chunks), schema, work, out)

        summary = _summary(chunks, [note for images in sets for note in images.notes])
        summary |= _drift(detector, chunks, summary["notes"])
        summary |= {"threshold": threshold, "tpr": detector.tpr, "output": str(out)}
        summary |= {"maps": maps.folder} if maps else {}
        summary["scored_now"] = sum(len(chunk.rows) for chunk in todo)
        if settings.gallery:
            with explain_write_errors(gallery.file, store):
                unusual = _most_unusual(chunks)
                summary["report"] = gallery.write(summary["headline"], unusual, store, progress)
    return summary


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
    share: float,
    progress: Progress,
) -> None:
    """Score the chunks in one pass, saving each one's rows as soon as it is complete.

    A `share` of its embeddings is saved with them, for the test of drift.
    """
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
            rows, kept, embeddings = [], [], []
            for number, result, data in zip(chunk.rows, results, again, strict=False):
                row, heatmap, embedding = result
                embeddings += [] if embedding is None else [embedding]
                rows.append(dict.fromkeys(schema.names) | row | {"path": chunk.images.ids[number]})
                if maps and heatmap and data:
                    maps.write(chunk.images, number, data, heatmap, pixel_range)
                if keeps_heatmaps and heatmap:
                    kept.append(heatmap)
                advance(1)
            more = {HEATMAPS: heatmaps_bytes(kept)} if kept else {}
            sample = evenly_spaced(len(embeddings), math.ceil(share * len(embeddings)))
            more[SAMPLE] = save({"embeddings": np.array(embeddings)[sample]})
            chunk.artifact.write({"scored.json": json_bytes(rows)} | more)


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


def _drift(detector: SavedDetector, chunks: list[Chunk], notes: list[str]) -> dict[str, Any]:
    """`drift_p`, which is None if no image was readable, and `notes` with one if it is low."""
    scores = [row["score"] for row, _, _ in _scored_rows(chunks) if row["error"] is None]
    if not scores:
        return {"drift_p": None}
    samples = (load(chunk.artifact.read(SAMPLE))["embeddings"] for chunk in chunks)
    p = detector.drift(np.array(scores), np.vstack([each for each in samples if len(each)]))
    note = f"Drift: the batch as a whole differs from the normal images (p = {p:.2g})."
    return {"drift_p": p, "notes": notes + [note] * (p <= DRIFT_NOTED)}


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
