"""A detector from the user's own images, and scoring, evaluating and updating with it.

download → plan → extract → fit → [learn bad →] [fit patches →] calibrate → save → report
"""

from mood.flows.entry import entry_flow
from mood.infra.workspace.terminal import record
from mood.tasks import detection
from mood.tasks.data import download, plan_job
from mood.tasks.features import extract
from mood.tasks.runs import main_run
from mood.tasks.saving import (
    evaluate_detectors,
    report_fit,
    save_detector,
    score_images,
    update_detector,
)
from ood_models.plans.fit import FitPlan
from ood_models.plans.saved import SavedPlan
from ood_models.reports.records import Summary
from ood_models.settings import EvaluateSettings, FitSettings, ScoreSettings, UpdateSettings


@entry_flow(FitSettings)
def fit(settings: FitSettings) -> Summary:
    """Make a calibrated detector from your own images."""
    plan: FitPlan = plan_job(settings, download(settings))
    with main_run(plan, "fit") as run:
        features = extract(plan, plan.images, [plan.network], [plan.detector])
        if settings.arch:
            features = detection.check_classifier(features)
        fitting = detection.fit(plan.detector, features, settings, settings.seed[0])
        if settings.bad:
            fitting = detection.learn_bad(fitting)
        if plan.patches:
            fitting = detection.fit_patches(fitting, plan.patches)
        saved = save_detector(fitting, detection.calibrate(fitting), settings, run)
        return report_fit(plan, fitting, saved, run)


@entry_flow(ScoreSettings)
def score(settings: ScoreSettings) -> Summary:
    """Score images with a saved detector."""
    summary = score_images(settings)
    record("\n".join([summary["headline"], *summary["notes"]]))
    settings.gate(summary)
    return summary


@entry_flow(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> Summary:
    """Measure saved detectors on labelled images."""
    plan: SavedPlan = plan_job(settings)
    with main_run(plan, "evaluate") as run:
        return evaluate_detectors(plan, run)


@entry_flow(UpdateSettings)
def update(settings: UpdateSettings) -> Summary:
    """Add normal images to a saved detector, or take some out."""
    plan: SavedPlan = plan_job(settings)
    with main_run(plan, "fit") as run:
        return update_detector(plan, run)
