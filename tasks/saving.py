"""The tasks of a detector that is made to be used: saved, reported, updated, measured and run."""

from functools import partial
from pathlib import Path

from mood.infra import workspace
from mood.infra.tracking.mlflow_runs import Run
from mood.infra.tracking.model_logging import log_model, serving_command
from mood.infra.tracking.registry import register
from mood.infra.workspace.terminal import progress
from mood.tasks.results import about, publish
from mood.tasks.step import step, step_once
from ood_models.data.imageset import ImageSet
from ood_models.errors import ServiceError
from ood_models.evaluation.fitting import Fitting
from ood_models.plans.fit import FitPlan
from ood_models.plans.saved import SavedPlan
from ood_models.reports import evaluate as evaluate_report
from ood_models.reports import fit as reports
from ood_models.reports import info
from ood_models.reports.records import Results, Summary
from ood_models.serving.batch import score_files
from ood_models.serving.evaluate import evaluate
from ood_models.serving.export import from_fitting
from ood_models.serving.saved_detector import SavedDetector
from ood_models.serving.update import to_remove, update
from ood_models.settings import FitSettings, SavingSettings, ScoreSettings
from ood_models.storage.artifact import Artifact


@step_once
def save_detector(
    fitting: Fitting, calibration: Artifact, settings: FitSettings, run: Run
) -> Results:
    """Save the detector in --out, and log it as an MLflow model. The summary says where.

    `calibration` is taken so that Prefect's graph shows it.
    """
    return Results(_save(from_fitting(fitting), settings, run), [])


def _save(detector: SavedDetector, settings: SavingSettings, run: Run) -> Summary:
    """Write the folder, log the model, and register it if that is asked. Says where each is."""
    folder = Path(settings.out).expanduser().absolute()
    with progress("Saving the detector", None):
        detector.save(folder, settings.overwrite)
        uri = run.attempt(partial(log_model, run, detector, folder))
    run.log(tags={"detector_id": detector.id})
    found = {"output": str(folder), "id": detector.id}
    found |= {"model_uri": uri, "serve": serving_command(uri)} if uri else {}
    if settings.register:
        if not uri:
            raise ServiceError(f"The detector is in {folder}, but MLflow failed to register it.")
        found["registered"] = register(run, detector, uri, settings.register)
    return found


@step
def report_fit(plan: FitPlan, fitting: Fitting, saved: Results, run: Run) -> Summary:
    """Publish the false alarms, the OOD images caught and the most unusual training images."""
    known = about(plan, run, fitting.sets) | saved.summary | {"extracted": fitting.sets.extracted}
    summary, files = reports.report(fitting, known)
    return publish(plan, run, summary, reports.tables, reports.metrics(summary), files)


@step_once
def update_detector(plan: SavedPlan, run: Run) -> Summary:
    """Add and remove images, save the new detector, and publish what it is."""
    (parent,), settings = plan.detectors().values(), plan.settings
    add, removed = ImageSet.load(plan.images.train), to_remove(parent, settings.remove)
    detector, notes = update(parent, add, removed, settings.label, progress)
    summary = info.describe(detector) | _save(detector, settings, run)
    summary["notes"] = plan.notes + notes
    summary["headline"] = (
        f"Added {summary['added']:,} images and removed {summary['removed']:,}. "
        + summary["headline"]
    )
    run.log(tags={"parent_detector_id": parent.id})
    metrics = {key: summary[key] for key in ("images", "threshold")}
    return publish(plan, run, summary, info.tables, metrics, {})


@step
def evaluate_detectors(plan: SavedPlan, run: Run) -> Summary:
    """Score the labelled images with each detector, and publish the figures and the mistakes."""
    detectors = plan.detectors()
    found, done = evaluate(detectors, plan.examples(), progress)
    summary = about(plan, run, []) | found | {"notes": plan.notes + found["notes"]}
    ranges = [each.networks[0].preprocessing.pixel_range for each in detectors.values()]
    files, metrics = evaluate_report.files(summary, done, ranges), evaluate_report.metrics(summary)
    return publish(plan, run, summary, evaluate_report.tables, metrics, files)


@step
def score_images(settings: ScoreSettings) -> Summary:
    """Write the table of scores."""
    return score_files(settings, workspace.storage(), progress)
