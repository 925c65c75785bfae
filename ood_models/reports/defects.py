"""The parts of a report that are about defects: each kind's recall, pixel metrics and overlays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.data.decoding.depth import PixelRange
from ood_models.evaluation.defects import Judged
from ood_models.reports.page import ImageRow, pictures
from ood_models.reports.reading import HEATMAPS
from ood_models.reports.tables import Table, percent

SHOWN, MOST_KINDS = 8, 12
PIXEL_METRICS = ("pixel_auroc", "aupro")


def tables(sets: Iterable[Mapping[str, Any]]) -> list[Table]:
    """From each set's `name`, `kinds`, and any `masked`, `pixel_auroc` and `aupro`."""
    kinds, pixels = [], []
    for each in sets:
        listed = each.get("kinds", [])
        kinds += [
            [each["name"], k["name"], f"{k['images']:,}", percent(k, "caught"), percent(k, "auroc")]
            for k in listed
        ]
        if "aupro" in each:
            masked = f"{each['masked']:,} of {sum(k['images'] for k in listed):,}"
            pixels.append([each["name"], masked, *(percent(each, k) for k in PIXEL_METRICS)])
    header = ["Set", "Images with a mask", "Pixel AUROC", "AUPRO"]
    found = [
        Table("Each kind", ["Set", "Kind", "Images", "Caught %", "AUROC"], kinds, labels=2),
        Table("Where the defects are", header, pixels),
    ]
    return [table for table, least in zip(found, (2, 1), strict=True) if len(table.rows) >= least]


def overlays(judged: Judged, pixel_range: PixelRange | None) -> list[ImageRow]:
    """For each class, heatmaps from its highest score to its lowest; none without heatmaps."""
    groups = judged.images.group(np.arange(len(judged.images))) if judged.heatmaps else {}
    strips = []
    for name, rows in list(groups.items())[:MOST_KINDS]:
        rows = rows[np.argsort(judged.scores[rows])][evenly_spaced(len(rows), SHOWN)][::-1]
        captions = [
            f"{judged.images.ids[row]}: {'flagged' if judged.flagged[row] else 'passed'}"
            for row in rows
        ]
        heatmaps = [judged.heatmaps[row] for row in rows]
        strips.append(
            ImageRow(
                name,
                pictures(judged.images, rows, captions, pixel_range, heatmaps),
                reading=HEATMAPS,
            )
        )
    return strips
