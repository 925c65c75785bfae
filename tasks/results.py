"""Gather the classes' results into a run's folder, and into MLflow."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import pyarrow as pa
from prefect import task

from mood.infra import workspace
from mood.infra.tracking import Run
from mood.tasks.data import SweepInputs
from mood.tasks.detection import read_measured
from mood.tasks.features import FeatureSet
from ood_models.errors import some
from ood_models.reports import sweep as report
from ood_models.settings import SweepSettings
from ood_models.store import Artifact, json_bytes, parquet_bytes

PACKAGES = ("mood-ood", "torch", "timm", "numpy", "pillow", "prefect", "mlflow", "ray")


@dataclass(frozen=True)
class ClassScores:
    name: str
    seed: int
    by_detector: dict[str, Artifact]


def provenance(settings: SweepSettings, inputs: SweepInputs) -> dict[str, Any]:
    """The settings as they were resolved, and all else that it takes to repeat the run."""
    return {
        **asdict(settings),
        "image_size": inputs.network.preprocessing.size,
        **asdict(inputs.runtime),
        **inputs.facts,
        "weights_fingerprint": inputs.network.fingerprint,
        "version.python": platform.python_version(),
        **{f"version.{package}": version(package) for package in PACKAGES},
    }


def mlflow_metrics(by_detector: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """The first detector's figures under plain keys and, given several, each under its name."""
    metrics = dict(next(iter(by_detector.values())))
    if len(by_detector) > 1:
        for detector, figures in by_detector.items():
            metrics |= {f"{detector}/{key}": value for key, value in figures.items()}
    return metrics


@task
def aggregate(
    run: Run,
    about: dict[str, Any],
    results: list[ClassScores],
    train: FeatureSet,
    test: FeatureSet,
) -> report.Summary:
    """Write the run's folder first, so that a tracking failure cannot cost the results."""
    detectors = []
    for detector in results[0].by_detector:
        classes: dict[str, list[Any]] = {}
        for result in results:
            classes.setdefault(result.name, []).append(read_measured(result.by_detector[detector]))
        detectors.append(report.summarise_detector(detector, classes))
    unreadable = train.load().unreadable | test.load().unreadable
    folder = Artifact(workspace.storage(), f"runs/{run.run_id}")
    summary = {
        "mean_auroc": detectors[0]["mean"]["auroc"],
        "classes": detectors[0]["classes"],
        "report": folder.location("report.html"),
        "scores": folder.location("scores.parquet"),
        "mlflow_run_id": run.run_id,
        "detectors": detectors,
        "unreadable": unreadable,
        **about,
    }
    if unreadable:
        named = some((f"{name} ({reason})" for name, reason in unreadable.items()), 5)
        summary["notes"] = [*about["notes"], f"Left out as unreadable: {named}."]
    files = report.files(summary) | {"summary.json": json_bytes(summary)}
    folder.write(files | {"scores.parquet": parquet_bytes(_all_scores(results, test))})

    means = mlflow_metrics({result["detector"]: result["mean"] for result in detectors})
    # A mean over fewer classes than were asked for must not pass for the sweep's result.
    run.log(metrics=None if about["failed"] else means, tags={"results": folder.location()})
    run.log_files(files)
    return summary


def _all_scores(results: Sequence[ClassScores], test: FeatureSet) -> pa.Table:
    unreadable = test.load().unreadable
    errors = pa.table(
        {"id": list(unreadable), "error": list(unreadable.values())},
        pa.schema({"id": pa.string(), "error": pa.string()}),
    )
    parts = []
    for result in results:
        for detector, scores in result.by_detector.items():
            table = pa.concat_tables(
                [scores.read_table("scores.parquet"), errors], promote_options="default"
            )
            constants = {"detector": detector, "seed": result.seed, "normal_class": result.name}
            for position, (name, value) in enumerate(constants.items()):
                table = table.add_column(position, name, pa.repeat(value, len(table)))
            parts.append(table)
    return pa.concat_tables(parts)
