"""What a saved detector is, what it was fitted on, and where it came from."""

import os

from ood_models.errors import list_names
from ood_models.reports.records import Summary
from ood_models.reports.tables import Table
from ood_models.serving.saved_detector import SavedDetector

LINES = {
    "id": "Id",
    "created": "Made",
    "parent": "Updated from",
    "added": "Images added",
    "removed": "Images removed",
    "detector": "Detector",
    "patches": "Patches",
    "backbone": "Backbone",
    "image_size": "Image size",
    "precision": "Precision",
    "images": "Normal images",
    "classes": "Classes",
    "data": "They were in",
    "known_bad": "Known bad images",
    "calibration_images": "Calibration scores",
    "tpr": "Share of normal images kept",
    "threshold": "Threshold",
    "updatable": "Can be updated",
}


def describe(saved: SavedDetector) -> Summary:
    """A value for each of LINES. It is None where the detector does not say."""
    origin, network, inspector = saved.origin, saved.networks[0], saved.inspector
    folders = {os.path.dirname(file) for file, _ in saved.normal}  # noqa: PTH120
    found = {
        "id": saved.id,
        "detector": saved.spec,
        "patches": inspector and f"{inspector.spec}, at {inspector.view}",
        "backbone": network.name,
        "image_size": network.preprocessing.sides,
        "precision": saved.precision,
        "images": sum(origin["classes"].values()) if origin else None,
        "data": os.path.commonpath(folders) if folders else None,
        "known_bad": len(origin.get("known_bad", ())),
        "calibration_images": len(saved.calibration.scores),
        "tpr": saved.tpr,
        "threshold": saved.calibration.threshold(saved.tpr),
        "updatable": bool(saved.images),
    }
    headline = f"Detector {saved.id} keeps {100 * saved.tpr:g}% of normal images, on average."
    return {key: (origin | found).get(key) for key in LINES} | {"headline": headline, "notes": []}


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    """The description as one table. `brief` has no effect."""

    def text(value: object) -> str:
        if isinstance(value, dict):
            return list_names(f"{name or 'unnamed'} ({count:,})" for name, count in value.items())
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [[name, text(summary[key])] for key, name in LINES.items() if summary[key] is not None]
    return [Table("The detector", ["", ""], rows, labels=2)]
