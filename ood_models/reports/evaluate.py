"""How saved detectors do on labelled images, with their mistakes as pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ood_models.data.decoding.depth import PixelRange
from ood_models.evaluation.defects import Judged
from ood_models.reports import defects
from ood_models.reports.page import ImageRow, pictures, render_page
from ood_models.reports.records import Summary
from ood_models.reports.tables import Table, csv_bytes, percent
from ood_models.serving.evaluate import NORMAL, OOD, Evaluation

MOST_MISTAKES = 48  # of each kind, for each detector
METRICS = (
    "auroc",
    "auroc_low",
    "auroc_high",
    "caught",
    "false_alarms",
    "fpr95",
    *defects.PIXEL_METRICS,
)


def metrics(summary: Summary) -> dict[str, float]:
    """The first detector's, for MLflow, also under the keys that sweeps and benchmarks have."""
    shared = {"tpr": 1 - summary["false_alarms"], "ood_rejected": summary["caught"]}
    return {key: summary[key] for key in METRICS if key in summary} | shared


def _rates(row: Mapping[str, Any]) -> list[str]:
    return [
        "{} ({}–{})".format(*(percent(row, key + end) for end in ("", "_low", "_high")))
        for key in ("caught", "false_alarms")
    ]


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    """The result tables. `brief` has no effect."""
    found, rates = summary["detectors"], ["Caught %", "False alarms %"]
    main = [[r["name"], percent(r, "auroc"), percent(r, "interval"), *_rates(r)] for r in found]
    listed = [
        Table(
            "At the fitted threshold",
            ["Detector", "AUROC", "95% interval", *rates],
            main,
            note="Brackets hold 95% intervals.",
        ),
        Table(
            f"AUROC less that of {found[0]['name']}, on the same images",
            ["Detector", "Difference", "95% interval"],
            [
                [row["name"], difference, f"{low} to {high}"]
                for row in found[1:]
                for difference, low, high in [
                    [f"{100 * row['difference' + end]:+.2f}" for end in ("", "_low", "_high")]
                ]
            ],
            note="Where an interval excludes 0, the choice of images does not explain it.",
        ),
        *defects.tables(found),
        Table(
            "What each threshold catches and costs",
            ["Detector", "--tpr", "Threshold", *rates],
            [
                [row["name"], f"{each['tpr']:g}", f"{each['threshold']:.4g}", *_rates(each)]
                for row in found
                for each in row["thresholds"]
            ],
            note="Pass --tpr to mood score to use one. A higher one takes more training images.",
        ),
    ]
    return [table for table in listed if table.rows]


def files(
    summary: Summary, done: Sequence[Evaluation], ranges: Sequence[PixelRange | None]
) -> dict[str, bytes]:
    """`report.html`, and `scores.csv` with a row for each detector and image."""
    galleries, rows = {}, []
    for about, each, pixel_range in zip(summary["detectors"], done, ranges, strict=True):
        strips = [
            _mistakes("False alarms, the highest score first", each.normal, True, pixel_range),
            _mistakes("Missed, the lowest score first", each.ood, False, pixel_range),
        ]
        if strips := [strip for strip in strips if strip.pictures]:
            galleries[f"The mistakes of {about['name']}"] = strips
        for truth, judged in (NORMAL, each.normal), (OOD, each.ood):
            images = judged.images
            columns = images.paths, images.labels, judged.scores.tolist(), judged.flagged.tolist()
            rows += [
                [about["name"], path, truth, images.classes[label], score, flagged]
                for path, label, score, flagged in zip(*columns, strict=True)
            ]
    return {
        "report.html": render_page(summary, tables(summary), [], galleries),
        "scores.csv": csv_bytes(["detector", "path", "truth", "kind", "score", "is_ood"], rows),
    }


def _mistakes(title: str, judged: Judged, flagged: bool, pixels: PixelRange | None) -> ImageRow:
    """The images with this wrong decision, the worst first."""
    order = np.argsort(-judged.scores if flagged else judged.scores)
    rows = order[judged.flagged[order] == flagged][:MOST_MISTAKES]
    captions = [f"{judged.images.ids[row]}: {judged.scores[row]:.3g}" for row in rows]
    heatmaps = [judged.heatmaps[row] for row in rows] if judged.heatmaps else []
    return ImageRow(title, pictures(judged.images, rows, captions, pixels, heatmaps))
