"""A dataset's outliers, copies, wrong labels and leaks, as a table and a gallery."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ood_models.data.decoding.depth import PixelRange
from ood_models.data.imageset import ImageSet
from ood_models.data.lookalikes import thumbnails
from ood_models.errors import UserError
from ood_models.evaluation.audit import PROBLEMS, Audit
from ood_models.features.cache import Extracted
from ood_models.features.neighbours import FEWEST_TO_TRIM
from ood_models.reports.page import ImageRow, pictures, render_page
from ood_models.reports.records import Summary
from ood_models.reports.tables import Table

SHOWN = 24
SCHEMA = pa.schema(
    dict.fromkeys(("path", "split", "label"), "string")
    | {f"is_{name}": "bool" for name in PROBLEMS}
    | {"distance": "double", "duplicate_of": "string", "suggested_label": "string"}
    | {"label_probability": "double", "leaked_from": "string"}
)
TITLES = {
    "outlier": "Outliers",
    "duplicate": "Near-duplicates",
    "wrong_label": "Likely wrong labels",
    "leak": "Leaks between splits",
}
ADVICE = {
    "outlier": "Remove those that do not belong",
    "duplicate": "Keep one of each set",
    "wrong_label": "Check the suggested label",
    "leak": "Remove them from the later split",
}


def findings(found: Extracted, splits: Sequence[str]) -> tuple[Audit, list[dict[str, Any]]]:
    """The findings, and a row for each readable image. `splits` names each one's split."""
    images, order = found.images, list(dict.fromkeys(splits))
    if len(images) < FEWEST_TO_TRIM:
        raise UserError(f"An audit takes {FEWEST_TO_TRIM} readable images, not {len(images)}.")
    numbers = np.array([order.index(name) for name in splits])
    # A split of one class among several has no labels: that is only its folder's name.
    labelled = np.array([len(set(images.labels[numbers == n])) > 1 for n in range(len(order))])
    result, paths = (
        Audit.of(found.features, thumbnails(images), numbers, images.groups, labelled[numbers]),
        images.paths,
    )
    rows = [
        {
            "path": paths[row],
            "split": splits[row],
            "label": images.classes[images.labels[row]],
            **{f"is_{name}": bool(getattr(result, name)[row]) for name in PROBLEMS},
            "distance": float(result.distance[row]),
            "duplicate_of": paths[result.original[row]] if result.duplicate[row] else "",
            "suggested_label": images.classes[result.suggested[row]],
            "label_probability": float(result.confidence[row]),
            "leaked_from": paths[result.leaked_from[row]] if result.leak[row] else "",
        }
        for row in range(len(images))
    ]
    return result, rows


def summarise(result: Audit) -> Summary:
    """The count of images, and of each of PROBLEMS."""
    masks = [getattr(result, name) for name in PROBLEMS]
    count, affected = len(masks[0]), int(np.any(masks, axis=0).sum())
    return {
        "headline": f"{affected:,} of {count:,} images need a look.",
        "next_step": "Check each against its picture before you change the data: these are leads, "
        "and the table has them all."
        if affected
        else "Fit a detector on it with mood fit.",
        "images": count,
        "problems": {name: int(each.sum()) for name, each in zip(PROBLEMS, masks, strict=True)},
    }


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    """The counts as one table. `brief` has no effect."""
    rows = [[TITLES[name], ADVICE[name], f"{n:,}"] for name, n in summary["problems"].items()]
    return [Table("What was found", ["Problem", "What to do", "Images"], rows, labels=2)]


def page(summary: Summary, result: Audit, images: ImageSet, pixels: PixelRange | None) -> bytes:
    """The report, with the clearest cases of each problem."""

    def worst(name: str, by: np.ndarray) -> np.ndarray:
        order = np.argsort(by, kind="stable")
        return order[getattr(result, name)[order]][:SHOWN]

    def strip(rows: np.ndarray, captions: Sequence[str] | None = None) -> list[ImageRow]:
        shown = pictures(images, rows, captions or images.ids[rows], pixels)
        return [ImageRow("", shown)] if shown else []

    def pairs(name: str, partners: np.ndarray) -> list[ImageRow]:
        rows = worst(name, partners)
        return strip(np.stack([partners[rows], rows], axis=1).ravel())

    wrong = worst("wrong_label", result.confidence)
    suggestions = [
        f"{images.ids[row]}: {images.classes[result.suggested[row]]}, not "
        f"{images.classes[images.labels[row]]}?"
        for row in wrong
    ]
    galleries = {
        "Outliers, the farthest first": strip(worst("outlier", -result.distance)),
        "Near-duplicates, each after its original": pairs("duplicate", result.original),
        "Likely wrong labels, the surest first": strip(wrong, suggestions),
        "Leaks, each after its match in an earlier split": pairs("leak", result.leaked_from),
    }
    return render_page(summary, tables(summary), [], {k: v for k, v in galleries.items() if v})
