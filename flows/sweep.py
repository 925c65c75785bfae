"""The one-class sweep: MOOD's Algorithm 1 with each class in turn as the normal one."""

from dataclasses import dataclass
from typing import Any

from prefect import flow, task
from prefect.futures import as_completed
from prefect.runtime import flow_run

from mood.flows.entry import entry_flow
from mood.infra.terminal import progress
from mood.infra.tracking import Run, tracked
from mood.tasks.data import download, prepare_sweep
from mood.tasks.detection import Fitting, calibrate, fit, read_measured, score
from mood.tasks.features import FeatureSet, extract_features
from mood.tasks.results import ClassScores, aggregate, mlflow_metrics, provenance
from ood_models.errors import PartialFailure
from ood_models.reports.sweep import Summary
from ood_models.settings import SweepSettings


@dataclass(frozen=True)
class Shared:
    """What every class's subflow is given."""

    settings: SweepSettings
    train: FeatureSet
    test: FeatureSet
    parent: Run
    params: dict[str, Any]


@flow(name="one-class", flow_run_name="{name}", validate_parameters=False)
def one_class(name: str, seed: int, shared: Shared) -> ClassScores:
    """Fit, calibrate and score with `name` as the normal class."""
    settings = shared.settings
    title = name if len(settings.seed) == 1 else f"{name} (seed {seed})"
    with tracked(title, shared.parent) as run:
        params = shared.params | {"normal_class": name, "seed": seed}
        run.log(params, tags={"prefect_flow_run": flow_run.id})
        scores = {}
        for spec in settings.detector:
            fitting = Fitting(spec, shared.train, name, seed, settings.tpr)
            detector = fit(fitting)
            scores[spec] = score(fitting, detector, calibrate(fitting, detector), shared.test)
        run.log(metrics=mlflow_metrics({d: read_measured(s).figures() for d, s in scores.items()}))
    return ClassScores(name, seed, scores)


@task(task_run_name="{name}")
def run_class(name: str, seed: int, shared: Shared) -> ClassScores:
    """Subflows run in parallel, and stay linked to their parent, only if a task calls them."""
    return one_class(name, seed, shared)


@entry_flow(SweepSettings)
def one_class_sweep(settings: SweepSettings) -> Summary:
    """Treat each class in turn as normal, and measure how well the others are rejected."""
    source = download(settings.dataset, settings.imagenet)
    inputs = prepare_sweep(settings, source)
    params = provenance(settings, inputs)
    with tracked(f"{source.name} ({settings.preset})", "one-class-sweep") as run:
        run.log(params | {"normal_class": "(each)"}, tags={"prefect_flow_run": flow_run.id})
        (train, test), extracted = extract_features(
            [inputs.train, inputs.test], inputs.network, inputs.runtime
        )
        shared = Shared(settings, train, test, run, params)
        futures = {
            (name, seed): run_class.submit(name, seed, shared)
            for name in inputs.classes
            for seed in settings.seed
        }
        with progress("Fitting and scoring classes", len(futures)) as advance:
            for _ in as_completed(list(futures.values())):
                advance(1)
        outcomes = {key: future.result(raise_on_failure=False) for key, future in futures.items()}
        failed = {n: str(o) for (n, _), o in outcomes.items() if not isinstance(o, ClassScores)}
        results = [outcome for (name, _), outcome in outcomes.items() if name not in failed]
        about = {
            "dataset": source.name,
            "extracted": extracted,
            "failed": failed,
            "notes": inputs.notes + [f"Class {n} failed and is left out." for n in failed],
            "provenance": params,
        }
        summary = aggregate(run, about, results, train, test) if results else None
        if failed or summary is None:
            raise PartialFailure(failed, summary)
    return summary
