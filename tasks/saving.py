"""The tasks of a detector that is made to be used: planned, saved, logged and run over files."""

from functools import partial
from pathlib import Path

from prefect import task

from mood.infra import workspace
from mood.infra.cluster.hardware import hardware
from mood.infra.tracking.mlflow_runs import Run
from mood.infra.tracking.model_logging import log_model, serving_command
from mood.infra.workspace.terminal import progress
from mood.tasks.data import download
from mood.tasks.options import ONCE, RETRIED
from mood.tasks.results import completed, publish
from ood_models.evaluation.fitting import Fitting
from ood_models.plans.fit import FitPlan, plan_saved_fit
from ood_models.reports import fit
from ood_models.reports.records import Summary
from ood_models.serving.batch import score_files
from ood_models.serving.export import from_record, record
from ood_models.settings import FitSettings, ScoreSettings


@task(**RETRIED)
def prepare_fit(settings: FitSettings) -> FitPlan:
    find = partial(download, settings=settings)
    return plan_saved_fit(settings, find, hardware(settings), workspace.storage(), progress)


@task(**ONCE)
def save_detector(fitting: Fitting, settings: FitSettings, run: Run) -> Summary:
    bundle, folder = (
        from_record(record(fitting), workspace.storage(), trust_code=True),
        Path(settings.out).expanduser().absolute(),
    )
    with progress("Saving the detector", None):
        bundle.save(folder, settings.overwrite)
        uri = run.attempt(partial(log_model, run, bundle, folder))
    return {"output": str(folder)} | (
        {"model_uri": uri, "serve": serving_command(uri)} if uri else {}
    )


@task(**RETRIED)
def report_fit(run: Run, about: Summary, plan: FitPlan) -> Summary:
    summary, files = fit.report(plan, completed(run, about, plan.sets))
    return publish(run, summary, files, fit.metrics(summary), fit.tables(summary))


@task(**RETRIED)
def score_batch(settings: ScoreSettings) -> Summary:
    return score_files(settings, workspace.storage(), progress)
