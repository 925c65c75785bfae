"""A run's results: its folder in the store, and their copy in MLflow and Prefect."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import pyarrow as pa
from prefect import task
from prefect.artifacts import create_markdown_artifact

from mood.infra.tracking.mlflow_runs import Run
from mood.infra.workspace.locations import run_folder
from mood.tasks.options import RETRIED
from ood_models.errors import list_with_reasons
from ood_models.evaluation.fitting import FeatureSet
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.reports import benchmark, compare, sweep
from ood_models.reports.records import ArmScores, ClassScores, Summary
from ood_models.reports.tables import Table, markdown
from ood_models.serving.export import FITTED, record
from ood_models.settings import Settings
from ood_models.storage.artifact import json_bytes, parquet_bytes

SCORES = "scores.parquet"
PACKAGES = ("mood-ood", "torch", "timm", "numpy", "pillow", "prefect", "mlflow", "ray")


def provenance(
    settings: Settings, network: Network, runtime: Runtime, facts: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings as they were resolved, and all else that it takes to repeat the run."""
    return {
        **{name: value for name, value in asdict(settings).items() if value is not None},
        "backbone": network.name,
        "image_size": network.preprocessing.sides,
        "pixel_range": network.preprocessing.pixel_range,
        "crop": network.preprocessing.crop,
        "interpolation": network.preprocessing.interpolation,
        "device": runtime.device,
        "precision": runtime.precision,
        "frozen_precision": runtime.effective_precision(
            network
        ),  # of the backbone, before any training
        **facts,
        "weights_fingerprint": network.fingerprint,
        "version.python": platform.python_version(),
        **{f"version.{package}": version(package) for package in PACKAGES},
    }


def mlflow_metrics(by_name: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """The first one's figures under plain keys and, given several, each under its name."""
    metrics = dict(next(iter(by_name.values())))
    if len(by_name) > 1:
        for name, figures in by_name.items():
            metrics |= {f"{name}/{key}": value for key, value in figures.items()}
    return metrics


def unreadable_note(unreadable: Mapping[str, str]) -> list[str]:
    return [f"Left out as unreadable: {list_with_reasons(unreadable)}."] if unreadable else []


def publish(
    run: Run,
    summary: Summary,
    files: Mapping[str, bytes],
    metrics: Mapping[str, float] | None,
    tables: Sequence[Table],
    bulk: Mapping[str, bytes] | None = None,
) -> Summary:
    """Write the run's folder first, so that a tracking failure cannot cost the results."""
    folder = run_folder(run.run_id)
    summary = summary | ({"scores": folder.location(SCORES)} if bulk else {})
    files = {**files, "summary.json": json_bytes(summary)}
    folder.write(files | dict(bulk or {}))
    notes = {"notes": " ".join(summary["notes"])} if summary["notes"] else {}
    run.log(metrics=metrics, tags={"results": folder.location()} | notes)
    run.log_files(files)
    create_markdown_artifact(
        markdown(tables, summary["headline"], summary["notes"]), description="Results"
    )
    return summary


def completed(run: Run, summary: Summary, sets: Iterable[FeatureSet]) -> Summary:
    unreadable = {name: why for each in sets for name, why in each.load().unreadable.items()}
    return summary | {
        "report": run_folder(run.run_id).location("report.html"),
        "mlflow_run_id": run.run_id,
        "unreadable": unreadable,
        "notes": summary["notes"] + unreadable_note(unreadable),
    }


def _bulk(results: Sequence[ClassScores], scores: Iterable[pa.Table]) -> dict[str, bytes]:
    """The files that stay out of MLflow: all scores, and what `export` and `compare` read."""
    fitted = [
        {"name": result.name} | record(scored.fitting)
        for result in results
        for scored in result.by_detector.values()
    ]
    return {
        SCORES: parquet_bytes(scores),
        FITTED: json_bytes(fitted),
        compare.REPLICATES: compare.replicates(results),
    }


@task(**RETRIED)
def aggregate_sweep(run: Run, about: Summary, results: list[ClassScores]) -> Summary:
    sets = dict.fromkeys(each for result in results for each in result.sets)
    summary = completed(run, sweep.summarise(about, results), sets)
    means = mlflow_metrics({each["detector"]: each["mean"] for each in summary["detectors"]})
    # A mean over fewer classes than were asked for must not pass for the sweep's result.
    metrics = None if about["failed"] else means
    files, tables = sweep.files(summary, results), sweep.tables(summary)
    return publish(
        run, summary, files, metrics, tables, _bulk(results, sweep.score_tables(results))
    )


@task(**RETRIED)
def aggregate_benchmark(run: Run, about: Summary, results: list[ArmScores]) -> Summary:
    sets = [each for result in results for each in result.sets]
    summary = completed(run, benchmark.summarise(about, results), sets)
    files, tables = benchmark.files(summary, results), benchmark.tables(summary)
    metrics = None if about["failed"] else benchmark.metrics(summary, results[0].name)
    return publish(
        run, summary, files, metrics, tables, _bulk(results, benchmark.score_tables(results))
    )
