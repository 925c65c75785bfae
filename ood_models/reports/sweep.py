"""A sweep's summary, and the tables and files made from it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from ood_models.detectors import make_detector
from ood_models.evaluation.defects import Judged, by_kind, by_pixel
from ood_models.evaluation.measured import Measurement, mean_over_seeds
from ood_models.evaluation.patch_fitting import PatchFitting
from ood_models.features.references import ID
from ood_models.reports import closeup, defects, figures, methods
from ood_models.reports.page import render_page
from ood_models.reports.published import beside_sweep
from ood_models.reports.records import ClassScores, Scored, Summary, setup
from ood_models.reports.tables import HEADINGS, Table, csv_bytes, metric_table, percent, table_files

BRIEF = ("auroc", "interval", "fpr95", "tpr", "ood_rejected")


def summarise(about: Summary, results: Sequence[ClassScores], firsts: Mapping[str, str]) -> Summary:
    """What `--json` prints: each detector's figures for each class, and their means.

    `firsts` has the label of each method's first detector.
    """
    detectors, runs = [], dict[str, list[Scored]]()
    for detector in dict.fromkeys(name for result in results for name in result.by_detector):
        classes: dict[str, list[Measurement]] = {}
        for result in results:
            if scored := result.by_detector.get(detector):
                classes.setdefault(result.name, []).append(scored.measured()[result.name])
                runs.setdefault(detector, []).append(scored)
        detectors.append(_summarise_detector(detector, classes))
        detectors[-1]["network"] = runs[detector][0].network
    means = {each["detector"]: each["mean"]["auroc"] for each in detectors}
    firsts = {method: label for method, label in firsts.items() if label in runs}
    mean, count = detectors[0]["mean"], len(detectors[0]["classes"])
    categories = [
        each for each in results if each.seed == results[0].seed and each.first.fitting.pools
    ]
    against = "its own defects" if categories else "the others"
    hardest = min(detectors[0]["classes"], key=lambda row: row["auroc"])["name"]
    export = ["mood", "export", about.get("mlflow_run_id", "RUN"), "--class", hardest]
    normal = f"each class of {about['dataset']} in turn" if count > 1 else hardest
    return {
        "answer": f"With {normal} as normal, "
        f"{detectors[0]['detector']} keeps {mean['tpr']:.0%} of normal images and rejects "
        f"{mean['ood_rejected']:.0%} of {against}.",
        "next_step": f"Look at the mistakes with {hardest}{', the hardest class' * (count > 1)}. "
        f"To use its detector, run: {shlex.join([*export, '--out', 'detector'])}",
        "mean_auroc": mean["auroc"],
        "methods": {method: means[label] for method, label in firsts.items()},
        "training": {
            m: {"detector": d} | methods.training_cost(runs[d]) for m, d in firsts.items()
        },
        "classes": detectors[0]["classes"],
        "headline": f"{about['dataset']}: mean one-class AUROC {percent(mean, 'auroc')}% "
        f"over {count} class{'es' if count > 1 else ''}"
        + f" with {detectors[0]['detector']}"
        * (len(firsts) > 1),
        "protocol": f"One-class protocol: each class in turn is normal, and {against} are OOD. "
        f"{setup(about)}",
        "detectors": detectors,
        **about,
        "notes": about["notes"] + _pseudo_inverse_note(results[0]) + _patch_notes(categories),
    } | ({"defects": list(map(_defects, categories))} if categories else {})


def _judged(category: ClassScores) -> Judged:
    """A category's test images, under its first detector."""
    return Judged.of(category.first.fitting, category.first.fitting.sets.tests[ID])


def _defects(category: ClassScores) -> Summary:
    """The figures for each kind of defect, and any for pixels."""
    judged = _judged(category)
    is_good = judged.images.labels == judged.images.classes.index(category.name)
    good, bad = (judged.take(np.flatnonzero(rows)) for rows in (is_good, ~is_good))
    return {"name": category.name, "kinds": by_kind(bad, good.scores)} | by_pixel(bad, [good])


def _patch_notes(categories: Sequence[ClassScores]) -> list[str]:
    fittings = {each.name: each.first.fitting for each in categories}
    return [f"{n}: {f.inspector()}" for n, f in fittings.items() if isinstance(f, PatchFitting)]


def _summarise_detector(detector: str, classes: Mapping[str, Sequence[Measurement]]) -> Summary:
    """`classes` holds each class's measurements, one for each seed."""
    each_seed = [Measurement.mean(runs) for runs in zip(*classes.values(), strict=True)]
    return {
        "detector": detector,
        "mean": mean_over_seeds(each_seed),
        "classes": [
            {"name": name, **mean_over_seeds(runs), "auroc_against": Measurement.mean(runs).against}
            for name, runs in classes.items()
        ],
    }


def _pseudo_inverse_note(result: ClassScores) -> list[str]:
    """A note if the paper's detector has fewer images than dimensions."""
    specs = (scored.fitting.detector for scored in result.by_detector.values())
    if all(getattr(make_detector(spec), "shrinkage", None) != 0 for spec in specs):
        return []
    count, width = result.first.fitting.normal_set().features.embeddings.shape
    note = (
        f"With {count} images for {width} dimensions, the paper's pseudo-inverse ignores most "
        "directions and can do worse than chance. --detector mahalanobis has no such limit."
    )
    return [note] if count <= width else []


def metrics(summary: Summary) -> dict[str, float]:
    """The sweep's means, for MLflow."""
    return _keyed({each["detector"]: each["mean"] for each in summary["detectors"]})


def class_metrics(result: ClassScores) -> dict[str, float]:
    """One class's figures, under the same keys."""
    return _keyed({d: s.measured()[result.name].figures() for d, s in result.by_detector.items()})


def _keyed(figures: Mapping[str, dict[str, float]]) -> dict[str, float]:
    """The first detector's figures under plain keys and, given several, each under its name."""
    named = {f"{name}/{key}": value for name in figures for key, value in figures[name].items()}
    return next(iter(figures.values())) | (named if len(figures) > 1 else {})


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    """The methods side by side, and a table for each detector. `brief` is for the terminal."""
    compared = [] if set(summary["methods"]) <= {"mood"} else methods.sweep_tables(summary, brief)
    each = [
        metric_table(
            result["detector"],
            "Normal class",
            [*((row["name"], row) for row in result["classes"]), ("Mean", result["mean"])],
            BRIEF if brief else tuple(HEADINGS),
            totals=1,
        )
        for result in summary["detectors"]
    ] + defects.tables(summary.get("defects", []))
    return each + compared if brief else compared + each + beside_sweep(summary)


def score_tables(results: Sequence[ClassScores]) -> Iterator[pa.Table]:
    """The parts of `scores.parquet`."""
    for result in results:
        for detector, scored in result.by_detector.items():
            constants = {"detector": detector, "seed": result.seed, "normal_class": result.name}
            yield scored.with_errors(scored.table(), constants).drop_columns("set")


def files(summary: Summary, results: Sequence[ClassScores]) -> dict[str, bytes]:
    """The report page, its tables and its figures, which show the first detector."""
    keys = list(summary["detectors"][0]["mean"])
    rows = [
        [result["detector"], row["name"], *(row[key] for key in keys), " ".join(summary["notes"])]
        for result in summary["detectors"]
        for row in result["classes"]
    ]
    names = [row["name"] for row in summary["classes"]]
    others = [name for row in summary["classes"] for name in row["auroc_against"]]
    columns = list(dict.fromkeys(names + others))
    matrix = [[row["auroc_against"].get(name) for name in columns] for row in summary["classes"]]
    ranked = [row["name"] for row in sorted(summary["classes"], key=lambda row: row["auroc"])]
    hardest, detector = ranked[0], summary["detectors"][0]["detector"]
    first_seed = {result.name: result.first for result in results if result.seed == results[0].seed}

    def draw() -> dict[str, bytes]:
        shown = ranked[: figures.MOST_ANNOTATED]
        parts = {name: closeup.groups(first_seed[name]).values() for name in shown}
        pairs = {name: (normal.scores, ood.scores) for name, (normal, ood) in parts.items()}
        drawn = closeup.draw(first_seed[hardest]) | {"roc.png": figures.roc_curves(pairs)}
        if "defects" not in summary:
            drawn["auroc_matrix.png"] = figures.auroc_matrix(detector, names, columns, matrix)
        return drawn

    drawn, listed = closeup.cached([result.first for result in results], draw), tables(summary)
    captions = {
        "auroc_matrix.png": "AUROC of each pair of classes",
        "roc.png": "ROC curves, hardest class first",
        "scores.png": f"Scores with {hardest}, the hardest class, as normal",
        "features.png": f"t-SNE of the features, with {hardest} as normal",
    }
    pictures = figures.shown(captions, drawn)
    worst_mistakes = {
        f"The worst mistakes with {hardest} as normal": closeup.worst_mistakes(first_seed[hardest])
    }
    for result in results if "defects" in summary else ():
        if strips := defects.overlays(_judged(result), result.first.fitting.features.pixel_range):
            worst_mistakes.setdefault(f"Heatmaps of {result.name}", strips)
    named_matrix = ([name, *row] for name, row in zip(names, matrix, strict=True))
    made = {
        "report.html": render_page(summary, listed, pictures, worst_mistakes),
        "results.csv": csv_bytes(["detector", "class", *keys, "notes"], rows),
        "auroc_matrix.csv": csv_bytes(["class", *columns], named_matrix),
    }
    return drawn | table_files(listed, summary) | made
