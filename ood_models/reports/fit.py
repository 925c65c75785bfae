"""How a detector fitted on the user's images behaves, and which of those images look wrong."""

from collections.abc import Mapping

import numpy as np

from ood_models.calibration import Calibration
from ood_models.data.split import fold_numbers
from ood_models.detectors import make_detector
from ood_models.fitting import FeatureSet, Fitting
from ood_models.metrics import auroc
from ood_models.reports.page import Strip, pictures, render_page
from ood_models.reports.records import Summary
from ood_models.reports.tables import Table, csv_bytes

UNUSUAL, UNUSUAL_IN_BRIEF = 24, 5


def _out_of_fold(fitting: Fitting) -> np.ndarray:
    """Each training image's score from a detector that was fitted without it or its group."""
    features, images = fitting.normal_images()
    folds, scores = fold_numbers(images.groups, images.labels, fitting.seed), np.empty(len(images))
    for fold in np.unique(folds):
        inside = folds == fold
        detector = make_detector(fitting.detector).fit(features.take(~inside))
        scores[inside] = detector.score(features.take(inside))
    return scores


def report(
    fitting: Fitting, ood: Mapping[str, FeatureSet], about: Summary
) -> tuple[Summary, dict[str, bytes]]:
    detector, calibration = fitting.fitted(), Calibration.load(fitting.calibrate())
    threshold, train = calibration.threshold(fitting.tpr), fitting.features.load().images
    scores = _out_of_fold(fitting)
    fresh = train.group(scores)
    if fitting.held_out:  # The network knows its training images, so they would flatter it.
        held_out = fitting.held_out.load()
        fresh = held_out.images.group(detector.score(held_out.features))
    others = {name: detector.score(each.load().features) for name, each in ood.items()}
    order = np.argsort(-scores)
    rows = [
        {
            "path": train.ids[row],
            "class": train.classes[train.labels[row]],
            "score": scores[row].item(),
            "is_ood": bool(scores[row] > threshold),
        }
        for row in order
    ]
    summary = about | {
        "headline": f"Fitted {fitting.detector} on {len(train):,} images. It keeps at least "
        f"{100 * fitting.tpr:g}% of fresh normal images, on average.",
        "threshold": threshold,
        "calibration_images": len(calibration.scores),
        "classes": [
            {"name": name, "images": len(each), "false_alarms": float(np.mean(each > threshold))}
            for name, each in fresh.items()
        ],
        "ood": [
            {
                "name": name,
                "images": len(each),
                "caught": float(np.mean(each > threshold)),
                "auroc": auroc(calibration.scores, each),
            }
            for name, each in others.items()
            if len(each)
        ],
        "unusual": rows[:UNUSUAL],
    }
    shown = Strip("", pictures(train, order[:UNUSUAL], train.ids[order[:UNUSUAL]]))
    page = render_page(
        summary, tables(summary)[:-1], {}, {"The most unusual training images": [shown]}
    )
    return summary, {
        "report.html": page,
        "training_scores.csv": csv_bytes([rows[0], *(r.values() for r in rows)]),
    }


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    alarms = [
        [r["name"], f"{r['images']:,}", f"{100 * r['false_alarms']:.1f}"]
        for r in summary["classes"]
    ]
    caught = [
        [r["name"], f"{r['images']:,}", f"{100 * r['caught']:.1f}", f"{100 * r['auroc']:.2f}"]
        for r in summary["ood"]
    ]
    unusual = [
        [row["path"], f"{row['score']:.4g}", "yes" if row["is_ood"] else "no"]
        for row in summary["unusual"][: UNUSUAL_IN_BRIEF if brief else None]
    ]
    found = [
        Table(
            "Normal images, each scored as if unseen", ["Class", "Images", "False alarms %"], alarms
        ),
        Table("OOD images", ["Set", "Images", "Caught %", "AUROC"], caught),
        Table("The most unusual training images", ["Image", "Score", "Flagged"], unusual),
    ]
    return [table for table in found if table.rows]
