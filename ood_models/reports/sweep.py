"""A sweep's summary, and the tables and files made from it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ood_models.evaluation import Measured, over_seeds
from ood_models.reports.figures import auroc_matrix
from ood_models.reports.page import render_page
from ood_models.reports.tables import HEADINGS, Table, csv_bytes, metric_table, percent

Summary = dict[str, Any]


def summarise_detector(detector: str, classes: Mapping[str, Sequence[Measured]]) -> Summary:
    """`classes` holds each class's measurements, one for each seed."""
    each_seed = [Measured.mean(runs) for runs in zip(*classes.values(), strict=True)]
    return {
        "detector": detector,
        "mean": over_seeds(each_seed),
        "classes": [
            {"name": name, **over_seeds(runs), "auroc_against": Measured.mean(runs).against}
            for name, runs in classes.items()
        ],
    }


def headline(summary: Summary) -> str:
    mean, count = summary["detectors"][0]["mean"], len(summary["classes"])
    return (
        f"{summary['dataset']}: mean one-class AUROC {percent(mean, 'auroc')}% "
        f"over {count} class{'es' if count > 1 else ''}"
    )


def tables(summary: Summary, keys: Sequence[str] = tuple(HEADINGS)) -> list[Table]:
    return [
        metric_table(
            result["detector"],
            "Normal class",
            [*((row["name"], row) for row in result["classes"]), ("Mean", result["mean"])],
            keys,
            totals=1,
        )
        for result in summary["detectors"]
    ]


def files(summary: Summary) -> dict[str, bytes]:
    """The report page, results.csv, and the first detector's matrix as CSV and as a figure."""
    keys = list(summary["detectors"][0]["mean"])
    results = [
        [result["detector"], row["name"], *(row[key] for key in keys)]
        for result in summary["detectors"]
        for row in result["classes"]
    ]
    names = [row["name"] for row in summary["classes"]]
    others = [name for row in summary["classes"] for name in row["auroc_against"]]
    columns = list(dict.fromkeys(names + others))
    matrix = [[row["auroc_against"].get(name) for name in columns] for row in summary["classes"]]
    title = f"{summary['dataset']}, {summary['detectors'][0]['detector']}"
    figure = auroc_matrix(title, names, columns, matrix)
    return {
        "report.html": render_page(
            headline(summary), summary, tables(summary), {"AUROC of each pair of classes": figure}
        ),
        "results.csv": csv_bytes([["detector", "class", *keys], *results]),
        "auroc_matrix.csv": csv_bytes(
            [["class", *columns], *([name, *row] for name, row in zip(names, matrix, strict=True))]
        ),
        "auroc_matrix.png": figure,
    }
