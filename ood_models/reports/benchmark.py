"""A benchmark's summary, and the tables and files made from it."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ood_models.evaluation.measured import Measurement, mean_over_seeds
from ood_models.features.references import ID
from ood_models.plans.benchmark import MEANS
from ood_models.reports import closeup, figures, methods
from ood_models.reports.page import render_page
from ood_models.reports.published import beside_benchmark
from ood_models.reports.records import ArmScores, Summary, setup
from ood_models.reports.tables import (
    HEADINGS,
    Table,
    csv_bytes,
    metric_table,
    percent,
    table_files,
)

LISTED_UNDETECTED = 12
DIAGNOSTICS = {
    "accuracy": "ID accuracy",
    "ece": "ECE",
    "ece_scaled": "ECE after scaling",
    "temperature": "Temperature",
    "wfc": "WFC",
    "wfc_unit": "WFC at length 1",
    "cfc": "CFC",
}
PLAIN_NUMBERS = ("temperature", "wfc", "wfc_unit", "cfc")  # The others are percentages.


def summarise(about: Summary, results: Sequence[ArmScores]) -> Summary:
    """What `--json` prints. `about["distance"]` says whether each OOD set is near or far."""
    distance = about["distance"]
    arms: dict[str, list[ArmScores]] = {}
    for result in results:
        arms.setdefault(result.name, []).append(result)
    groups = {kind: [name for name in distance if distance[name] == kind] for kind in MEANS[:2]}
    groups = {kind: names for kind, names in groups.items() if names} | {"mean": list(distance)}
    rows, means = [], []
    for arm, seeds in arms.items():
        for detector in seeds[0].by_detector:
            runs = [seed.by_detector[detector].measured() for seed in seeds]
            named = {"network": arm, "detector": detector}
            for ood in distance:
                rows.append(named | {"ood": ood} | mean_over_seeds([run[ood] for run in runs]))
            for kind, names in groups.items():
                each_seed = [Measurement.mean([run[name] for name in names]) for run in runs]
                means.append(named | {"ood": kind} | mean_over_seeds(each_seed))
    networks = {arm: _network(seeds) for arm, seeds in arms.items()}
    first = next(row for row in means if row["ood"] == "mean")
    summary = {
        "id_accuracy": networks[results[0].name]["accuracy"],
        "results": rows,
        "means": means,
        "headline": f"{about['dataset']}: mean AUROC {percent(first, 'auroc')}% over "
        f"{len(distance)} OOD set{'s' if len(distance) > 1 else ''} with {first['detector']}",
        "answer": _answer(about["dataset"], first, rows),
        "networks": networks,
        "training": {arm: methods.training_cost([s.first for s in arms[arm]]) for arm in arms},
        "undetected": _undetected(results[0]),
        **about,
    }
    return summary | ({"next_step": _next_step(summary)} if "mlflow_run_id" in about else {})


def _answer(dataset: str, first: Summary, rows: Sequence[Summary]) -> str:
    """The first detector's result in plain words, with the OOD set that it finds hardest."""
    own = [
        r for r in rows if (r["network"], r["detector"]) == (first["network"], first["detector"])
    ]
    hardest = min(own, key=lambda row: row["auroc"])
    text = (
        f"{first['detector']} keeps {first['tpr']:.0%} of the images of {dataset}, and rejects "
        f"{first['ood_rejected']:.0%} of the others"
    )
    return f"{text}; {hardest['ood']} is the hardest to reject." if len(own) > 1 else f"{text}."


def _next_step(summary: Summary) -> str:
    best = max((row for row in summary["means"] if row["ood"] == "mean"), key=lambda r: r["auroc"])
    words = "--network", best["network"], "--detector", best["detector"], "--out", "detector"
    return (
        f"Look at the mistakes. To use {best['detector']}, which has the highest AUROC, run: "
        + shlex.join(["mood", "export", summary["mlflow_run_id"], *words])
    )


def _network(seeds: Sequence[ArmScores]) -> dict[str, Any]:
    """An arm's accuracy and diagnostics, as means over the seeds; the first's reliability curve."""
    found = [seed.classes.read_json("about.json") for seed in seeds]
    about = found[0] | {"accuracy": float(np.mean([each["accuracy"] for each in found]))}
    if len(found) > 1:
        about["accuracy_sd"] = float(np.std([each["accuracy"] for each in found], ddof=1))
    for name, values in about["classifiers"].items():
        for key in values.keys() & DIAGNOSTICS.keys():
            values[key] = float(np.mean([each["classifiers"][name][key] for each in found]))
    return about


def _predicted(result: ArmScores, detector: str) -> pa.Table:
    """The detector's scores, with each image's predicted class."""
    predictions = result.classes.read_table("predicted.parquet")["predicted"]
    return result.by_detector[detector].table().append_column("predicted", predictions)


def _undetected(result: ArmScores) -> list[dict[str, Any]]:
    """The paper's Table A5: OOD images that the first detector lets through, commonest first."""
    rows = _predicted(result, next(iter(result.by_detector))).to_pylist()
    totals = Counter((row["set"], row["label"]) for row in rows)
    missed = Counter(
        (row["set"], row["label"], row["predicted"])
        for row in rows
        if row["set"] != ID and not row["is_ood"]
    )
    return [
        {"ood": ood, "class": true, "predicted": seen_as, "images": n, "of": totals[ood, true]}
        for (ood, true, seen_as), n in missed.most_common()
    ]


def metrics(summary: Summary, detector: str | None = None) -> dict[str, float]:
    """For MLflow: the first arm's means with this detector or its first, then each OOD set's."""
    arm, network = next(iter(summary["networks"].items()))
    found = {"id_accuracy": network["accuracy"]}
    wanted = arm, detector or summary["results"][0]["detector"]
    rows = summary["results"] + summary["means"]
    rows = [row for row in rows if (row["network"], row["detector"]) == wanted]
    first = next(row for row in rows if row["ood"] == "mean")
    found |= {key: value for key, value in first.items() if isinstance(value, float)}
    for row in (row for row in rows if row is not first):
        found |= {f"{row['ood']}/{k}": row[k] for k in ("auroc", "fpr95")}
    for name, values in network["classifiers"].items():
        prefix = f"{name}/" if len(network["classifiers"]) > 1 else ""
        found |= {prefix + key: values[key] for key in DIAGNOSTICS if key in values}
    return found


def tables(summary: Summary, brief: bool = False) -> list[Table]:
    """The result tables. `brief` is for the terminal."""
    main = [_by_detector(summary, "auroc"), _by_detector(summary, "fpr95"), _networks(summary)]
    if brief:
        return main
    rows = [(row["detector"], row) for row in summary["means"] if row["ood"] == "mean"]
    if len(summary["networks"]) > 1:
        rows = [(f"{row['network']}: {name}", row) for name, row in rows]
    means = metric_table("Means over the OOD sets", "Detector", rows, tuple(HEADINGS), 0)
    return [
        *main,
        means,
        *methods.benchmark_tables(summary),
        *beside_benchmark(summary),
        _undetected_table(summary),
    ]


def _by_detector(summary: Summary, key: str) -> Table:
    """One metric, with a row for each detector and a column for each OOD set."""
    sizes = Counter(summary["distance"].values())
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for row in summary["results"] + summary["means"]:
        # The mean of one set would only repeat its column.
        if sizes.get(row["ood"], len(summary["distance"])) > 1 or row["ood"] not in MEANS:
            cells.setdefault((row["network"], row["detector"]), {})[row["ood"]] = percent(row, key)
    columns = [name.title() if name in MEANS else name for name in next(iter(cells.values()))]
    rows = [[*names, *values.values()] for names, values in cells.items()]
    note = "Near OOD sets are like the ID data in kind, and far ones are not." * (
        "Near" in columns or "Far" in columns
    )
    return Table(HEADINGS[key], ["Network", "Detector", *columns], rows, labels=2, note=note)


def _networks(summary: Summary) -> Table:
    rows = []
    for arm, about in summary["networks"].items():
        for name, values in about["classifiers"].items():
            cells = [_diagnostic(values, key) for key in DIAGNOSTICS]
            rows.append([arm if len(about["classifiers"]) == 1 else name, *cells])
        if not about["classifiers"]:
            rows.append([f"{arm} ({about['predicted_by']})", percent(about, "accuracy")])
    width = max(map(len, rows))
    header = ["Network", *DIAGNOSTICS.values()][:width]
    return Table("Classification", header, [row + [""] * (width - len(row)) for row in rows])


def _diagnostic(values: dict[str, Any], key: str) -> str:
    if key not in values:
        return ""
    return f"{values[key]:.3g}" if key in PLAIN_NUMBERS else percent(values, key)


def _undetected_table(summary: Summary) -> Table:
    rows = [
        [row["ood"], row["class"], row["predicted"], f"{row['images']} of {row['of']}"]
        for row in summary["undetected"][:LISTED_UNDETECTED]
    ]
    title = f"OOD images that {summary['results'][0]['detector']} lets through"
    return Table(title, ["OOD set", "True class", "Taken for", "Images"], rows, labels=3)


def score_tables(results: Sequence[ArmScores]) -> Iterator[pa.Table]:
    """The parts of `scores.parquet`."""
    for result in results:
        for detector, scored in result.by_detector.items():
            constants = {"network": result.name, "detector": detector, "seed": result.seed}
            yield scored.with_errors(_predicted(result, detector), constants)


def files(summary: Summary, results: Sequence[ArmScores]) -> dict[str, bytes]:
    """The report page, its tables and its figures, which show the first detector."""
    notes = {"notes": " ".join(summary["notes"])}
    rows = [row | notes for row in summary["results"] + summary["means"]]
    undetected = (row.values() for row in summary["undetected"])
    made = {
        "results.csv": csv_bytes(rows[0], (row.values() for row in rows)),
        "undetected.csv": csv_bytes(("ood", "class", "predicted", "images", "of"), undetected),
    }
    first, listed = results[0].first, tables(summary)

    def draw() -> dict[str, bytes]:
        normal, *others = closeup.groups(first).items()
        pairs = {name: (normal[1].scores, group.scores) for name, group in others}
        drawn = closeup.draw(first) | {"roc.png": figures.roc_curves(pairs)}
        curves = {
            name: each["reliability"]
            for about in summary["networks"].values()
            for name, each in about["classifiers"].items()
            if "wfc" in each
        }
        if curves:
            drawn["reliability.png"] = figures.reliability(curves)
        if len(points := _collapse_points(summary)) > 2:
            drawn["collapse.png"] = figures.collapse_against_auroc(points)
        return drawn

    drawn = closeup.cached([each for r in results for each in r.by_detector.values()], draw)
    name = first.fitting.detector
    captions = {
        "roc.png": f"ROC curves of {name}",
        "scores.png": f"Scores of {name}",
        "features.png": "t-SNE of the features",
        "reliability.png": "Reliability, before temperature scaling",
        "collapse.png": "AUROC against feature collapse",
    }
    shown = figures.shown(captions, drawn)
    protocol = f"Multi-class protocol: the whole ID set is normal. {setup(summary)}"
    mistakes = {f"The worst mistakes of {name}": closeup.worst_mistakes(first)}
    page = render_page(summary | {"protocol": protocol}, listed, shown, mistakes)
    return made | drawn | table_files(listed, summary) | {"report.html": page}


def _collapse_points(summary: Summary) -> dict[str, dict[str, float]]:
    """For each single classifier read by both halves of DML: its WFC, CFC and their AUROCs."""
    points = {}
    for arm, about in summary["networks"].items():
        means = [row for row in summary["means"] if (row["network"], row["ood"]) == (arm, "mean")]
        aurocs = {row["detector"]: row["auroc"] for row in means}
        if len(about["classifiers"]) == 1 and {"max-cosine", "max-norm"} <= aurocs.keys():
            points[arm] = next(iter(about["classifiers"].values())) | aurocs
    return points
