"""The tasks of a detector that is made to be used: saved, logged, reported and run over files."""

from functools import partial
from pathlib import Path

from mood.infra import workspace
from mood.infra.tracking.mlflow_runs import Run
from mood.infra.tracking.model_logging import log_model, serving_command
from mood.infra.workspace.terminal import progress
from mood.tasks.results import about, publish
from mood.tasks.step import step, step_once
from ood_models.evaluation.fitting import Fitting
from ood_models.plans.fit import FitPlan
from ood_models.reports import fit as reports
from ood_models.reports.records import Results, Summary
from ood_models.serving.batch import score_files
from ood_models.serving.export import from_record, record
from ood_models.settings import FitSettings, ScoreSettings
from ood_models.storage.artifact import Artifact


@step_once
def save_detector(
    fitting: Fitting, calibration: Artifact, settings: FitSettings, run: Run
) -> Results:
    """Save the detector in --out, and log it as an MLflow model. The summary says where.

    `calibration` is taken so that Prefect's graph shows it.
    """
    detector = from_record(record(fitting), workspace.storage(), trust_code=True)
    folder = Path(settings.out).expanduser().absolute()
    with progress("Saving the detector", None):
        detector.save(folder, settings.overwrite)
        uri = run.attempt(partial(log_model, run, detector, folder))
    served = {"model_uri": uri, "serve": serving_command(uri)} if uri else {}
    return Results({"output": str(folder)} | served, [])


@step
def report_fit(plan: FitPlan, fitting: Fitting, saved: Results, run: Run) -> Summary:
    """Publish the false alarms, the OOD images caught and the most unusual training images."""
    known = about(plan, run, fitting.sets) | saved.summary | {"extracted": fitting.sets.extracted}
    summary, files = reports.report(fitting, known)
    return publish(plan, run, summary, reports.tables, reports.metrics(summary), files)


@step
def score_images(settings: ScoreSettings) -> Summary:
    """Write the table of scores."""
    return score_files(settings, workspace.storage(), progress)
