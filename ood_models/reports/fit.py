"""How a detector fitted on the user's images behaves, and which of those images look wrong."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from ood_models.evaluation.calibration import Calibration, conformal_rank
from ood_models.evaluation.defects import Judged, by_kind, by_pixel
from ood_models.evaluation.fitting import Fitting
from ood_models.evaluation.metrics import auroc
from ood_models.evaluation.patch_fitting import PatchFitting
from ood_models.reports import defects, reading
from ood_models.reports.page import ImageRow, pictures, render_page
from ood_models.reports.records import Summary
from ood_models.reports.tables import Table, csv_bytes, percent

UNUSUAL, UNUSUAL_IN_BRIEF = 24, 5
BY_CONSTRUCTION = (
    "These images set the threshold, so the share flagged shows where false alarms fall, and does "
    "not test the rate. A class with few images can promise only what its count allows."
)


def report(fitting: Fitting, about: Summary) -> tuple[Summary, dict[str, bytes]]:
    """The summary, and the files `report.html` and `training_scores.csv`."""
    train, sets = fitting.features.load().images, fitting.sets
    detector, calibration = fitting.fitted(), Calibration.load(fitting.calibrate())
    normal, tpr = fitting.normal_set(), fitting.tpr
    split, strays = normal.split(detector, fitting.seed), fitting.strays()
    own = calibration.decide(fitting.training_scores(), normal.features, tpr)
    order = np.lexsort((-own["score"], ~strays))
    rows = [
        {
            "path": train.ids[row],
            "class": train.classes[train.labels[row]],
            "score": own["score"][row].item(),
            "is_ood": own["is_ood"][row].item(),
            "stray": strays[row].item(),
        }
        for row in order
    ]
    flagged = train.group(own["is_ood"])
    if sets.held_out:  # The network knows its training images, so they would flatter it.
        flagged = sets.held_out.load().images.group(Judged.of(fitting, sets.held_out).flagged)
    fresh, ood = (
        {
            n.removeprefix(kind): Judged.of(fitting, s)
            for n, s in sets.tests.items()
            if n.startswith(kind) and len(s.load().images)
        }
        for kind in ("normal ", "ood ")
    )
    unseen = np.concatenate([each.scores for each in fresh.values()] or [calibration.scores])
    classes = [
        _rate(name, each, "false_alarms")
        | {"expected": _expected(calibration, train.classes, name, tpr)}
        for name, each in flagged.items()
    ]
    fitted = len(split.fit) - int(np.sum(strays & ~normal.strays))  # Patches find more strays.
    how = "cross-fitted" if split.cross_fitted else "held-out"
    summary = about | {
        "headline": f"Fitted {fitting.detector} on {fitted:,} of {len(train):,} images, "
        f"and set its threshold on {len(calibration.scores):,} {how} scores. On average it keeps "
        f"{100 * tpr:g}% of fresh images, if they are drawn as these were.",
        "notes": [*about["notes"], *_notes(fitting, classes)],
        "threshold": calibration.threshold(tpr),
        "fitted_images": fitted,
        "calibration_images": len(calibration.scores),
        "classes": classes,
        "known_bad": {part: asdict(lift) for part, lift in fitting.lifts().items()},
        "normal": [_rate(name, each.flagged, "false_alarms") for name, each in fresh.items()],
        "ood": [
            _rate(name, each.flagged, "caught")
            | {"auroc": auroc(unseen, each.scores), "kinds": by_kind(each, unseen)}
            | by_pixel(each, list(fresh.values()))
            for name, each in ood.items()
        ],
        "unusual": rows[: max(UNUSUAL, strays.sum())],
    }
    summary |= _lead(summary, tpr)
    top, pixel_range = order[:UNUSUAL], fitting.features.pixel_range
    maps = fitting.training_heatmaps() if isinstance(fitting, PatchFitting) else {}
    shown = pictures(train, top, train.ids[top], pixel_range, map(maps.get, top.tolist()))
    galleries = {"The most unusual training images": [ImageRow("", shown, reading=reading.UNUSUAL)]}
    tested = [*ood.values(), *fresh.values()]
    if strips := [row for each in tested for row in defects.overlays(each, pixel_range)]:
        galleries["Heatmaps of test images, from the highest score to the lowest"] = strips
    return summary, {
        "report.html": render_page(summary, tables(summary)[:-1], [], galleries),
        "training_scores.csv": csv_bytes(rows[0], (row.values() for row in rows)),
    }


def _lead(summary: Summary, tpr: float) -> Summary:
    """The `answer` in plain words, and the `next_step`."""
    answer = f"The detector is ready, and flags at most about {100 * (1 - tpr):g}% of normal images"
    if rows := summary["ood"]:
        caught = sum(round(row["caught"] * row["images"]) for row in rows)
        answer += f"; it caught {caught:,} of your {sum(row['images'] for row in rows):,} OOD ones"
    score = ["mood", "score", summary.get("output", "DETECTOR"), "IMAGES", "--out", "scores.csv"]
    return {
        "answer": f"{answer}.",
        "next_step": "Look at the most unusual training images, and fit again without any that are "
        f"not normal. Then run: {shlex.join(score)}",
    }


def _rate(name: str, flagged: np.ndarray, key: str) -> dict[str, Any]:
    """A class's or a set's name, its size and, under `key`, the share of its images `flagged`."""
    return {"name": name, "images": len(flagged), key: float(flagged.mean())}


def _expected(
    calibration: Calibration, classes: tuple[str, ...], name: str, tpr: float
) -> float | None:
    """The most false alarms to expect in a class, if it has a threshold of its own or is alone."""
    own = calibration.by_class.get(classes.index(name)) if name in classes else None
    if not own and len(classes) > 1:
        return None
    count = len((own or calibration).scores)
    return 1 - min(conformal_rank(count, tpr), count) / (count + 1)


def _notes(fitting: Fitting, classes: list[dict[str, Any]]) -> Iterator[str]:
    """What was chosen for patches, and done about bad images, copies, strays and rare classes."""
    normal = fitting.normal_set()
    if isinstance(fitting, PatchFitting):
        yield f"{fitting.inspector()} --patches none turns that off."
    yield from (lift.note(part) for part, lift in fitting.lifts().items())
    if copies := len(normal.groups) - len(set(normal.groups)):
        yield (
            f"{copies:,} images are very like another, or in its group. A group stays on one side "
            "of the split, and calibrates once."
        )
    if strays := fitting.strays().sum():
        yield (
            f"{strays:,} stray images lie far from the rest, and are listed first among the "
            "unusual. They calibrate but are not fitted on, unless you pass --no-trim."
        )
    for row in classes:
        if (row["expected"] or 0) > 1 - fitting.tpr + 1e-9:
            yield (
                f"Class {row['name']} has too few images for --tpr {fitting.tpr:g}: expect up to "
                f"{100 * row['expected']:.0f}% false alarms in it."
            )


def metrics(summary: Summary) -> dict[str, float]:
    """For MLflow. There is a `false_alarms` only if fresh normal images measured it."""
    keys = ("caught", "auroc", *defects.PIXEL_METRICS)
    found = {f"{row['name']}/{k}": row[k] for row in summary["ood"] for k in keys if k in row}
    for key, part in ("calibration_flagged", "classes"), ("false_alarms", "normal"):
        if rows := summary[part]:
            rates, counts = ([row[k] for row in rows] for k in ("false_alarms", "images"))
            found[key] = float(np.average(rates, weights=counts))
    # Under the keys that sweeps and benchmarks have too.
    for key, own in ("auroc", "auroc"), ("ood_rejected", "caught"):
        found |= {key: float(np.mean([r[own] for r in summary["ood"]]))} if summary["ood"] else {}
    kept = {"tpr": 1 - found["false_alarms"]} if summary["normal"] else {}
    return found | kept | {"threshold": summary["threshold"]}


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    """The result tables. `brief` is for the terminal."""

    def rows(key: str, *shares: str) -> list[list[str]]:
        return [
            [row["name"], f"{row['images']:,}", *(_percent(row, share) for share in shares)]
            for row in summary[key]
        ]

    unusual = [
        [
            row["path"],
            f"{row['score']:.4g}",
            *("yes" if row[k] else "no" for k in ("is_ood", "stray")),
        ]
        for row in summary["unusual"][: UNUSUAL_IN_BRIEF if brief else None]
    ]
    against = "fresh normal images" if summary["normal"] else "the calibration scores"
    found = [
        Table(
            "The images that set the threshold, each scored as if unseen",
            ["Class", "Images", "Flagged %", "Expected % of fresh ones, at most"],
            rows("classes", "false_alarms", "expected"),
            note=BY_CONSTRUCTION,
        ),
        Table(
            "Fresh normal images",
            ["Set", "Images", "False alarms %"],
            rows("normal", "false_alarms"),
        ),
        Table(
            f"OOD images, against {against}",
            ["Set", "Images", "Caught %", "AUROC"],
            rows("ood", "caught", "auroc"),
        ),
        *defects.tables(summary["ood"]),
        Table("The most unusual training images", ["Image", "Score", "Flagged", "Stray"], unusual),
    ]
    return [table for table in found if table.rows]


def _percent(row: dict[str, Any], key: str) -> str:
    return "" if row[key] is None else percent(row, key)
