"""The search for a recipe's best settings."""

from pathlib import Path

from mood.flows.entry import entry_flow
from mood.infra.cluster.hardware import hardware
from mood.infra.tracking.mlflow_runs import tracked
from mood.infra.workspace.locations import run_folder
from mood.tasks.results import provenance, publish
from mood.tasks.training import Trainer
from mood.tasks.tuning import prepare_search, run_search
from ood_models.plans.tune import config_file
from ood_models.reports import tune as report
from ood_models.reports.records import Summary
from ood_models.settings import TuneSettings


@entry_flow(TuneSettings)
def tune(settings: TuneSettings) -> Summary:
    """Search a recipe's settings with Ray Tune, on validation data."""
    trainer = Trainer(hardware(settings), settings.workers or 1, settings.save_every)
    search = prepare_search(settings, trainer)
    first = search.jobs[0]
    facts = {"detector": search.validation.detector, "against": search.against}
    params = provenance(settings, first.network, first.runtime, facts)
    with tracked(f"{settings.recipe} on {Path(settings.dataset).name}", "tune") as run:
        run.log(params)
        trials = run_search(
            search, trainer.at_once(len(search.jobs), [(first.recipe, first.network)]), run
        )
        summary = report.summarise(trials, first.recipe.epochs)
        config = config_file(settings, summary["best"]["settings"]).encode()
        output = run_folder(run.run_id).location("best.toml")
        summary |= {"output": output, "mlflow_run_id": run.run_id, "provenance": params}
        metrics = {"auroc": summary["best"]["auroc"]}
        publish(run, summary, {"best.toml": config}, metrics, report.tables(summary))
        if settings.out:
            Path(settings.out).expanduser().write_bytes(config)
        return summary | {"output": settings.out or output}
