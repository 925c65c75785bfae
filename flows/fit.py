"""A detector from the user's own images, and scoring files with it."""

from pathlib import Path

from mood.flows.entry import entry_flow
from mood.infra.cluster.hardware import hardware
from mood.infra.tracking.mlflow_runs import tracked
from mood.infra.workspace.terminal import record
from mood.tasks import detection
from mood.tasks.features import extract_features
from mood.tasks.results import provenance
from mood.tasks.saving import prepare_fit, report_fit, save_detector, score_batch
from ood_models.reports.records import Summary
from ood_models.settings import FitSettings, ScoreSettings


@entry_flow(FitSettings)
def fit(settings: FitSettings) -> Summary:
    """Make a calibrated detector from your own images."""
    plan = prepare_fit(settings)
    fitting = plan.fitting
    networks, machine = fitting.features.networks, hardware(settings)
    facts = {
        "detector": fitting.detector,
        "train_fingerprint": fitting.features.load_images().fingerprint,
    }
    params = provenance(settings, networks[0], machine.runtime, facts)
    with tracked(Path(settings.out).name, "fit") as run:
        run.log(params)
        lists = [each.images for each in plan.sets]
        _, extracted = extract_features(lists, networks, machine)
        accuracy = {"id_accuracy": fitting.accuracy()} if settings.arch else {}
        detection.fit(fitting)
        detection.calibrate(fitting)
        about = {"extracted": extracted, "notes": plan.notes, "provenance": params} | accuracy
        return report_fit(run, about | save_detector(fitting, settings, run), plan)


@entry_flow(ScoreSettings)
def score(settings: ScoreSettings) -> Summary:
    """Score images with a saved detector."""
    summary = score_batch(settings)
    record("\n".join([summary["headline"], *summary["notes"]]))
    settings.gate(summary["rate"])
    return summary
