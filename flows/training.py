"""Training stages: the subflow that runs one, and the flow behind `mood train`."""

from dataclasses import asdict

from prefect import flow

from mood.flows.entry import entry_flow
from mood.infra.cluster.hardware import hardware
from mood.infra.tracking.mlflow_runs import Run, tracked
from mood.tasks.classes import diagnose_trained
from mood.tasks.data import Start, download, prepare_training
from mood.tasks.features import extract_features
from mood.tasks.results import provenance, publish, unreadable_note
from mood.tasks.training import Trainer, train_stage
from ood_models.networks.network import Network
from ood_models.reports import training as report
from ood_models.reports.records import Summary
from ood_models.settings import TrainSettings
from ood_models.training.job import Job


@flow(name="training", flow_run_name="{name}", validate_parameters=False)
def training(name: str, job: Job, parent: Run, at_once: int = 1) -> Job:
    """Train one network, as a child run with its curves."""
    with tracked(f"train {name}", parent) as run:
        params = asdict(job.recipe) | {"seed": job.seed, "workers": job.workers}
        run.log(params, tags={"result": job.result.location()})
        train_stage(name, job, run, at_once)
    return job


def run_stages(start: Start, seed: int, trainer: Trainer, parent: Run) -> dict[str, Job]:
    """Each stage starts from the last one's network, and pre-training from the tokenizer too."""
    network, tokenizer, jobs = start.network, start.tokenizer, {}
    for stage in start.stages:
        assert start.images
        targets = tokenizer if stage.recipe.loss == "masked-tokens" else None
        job = trainer.job(stage.recipe, network, start.images, seed, targets)
        jobs[stage.name] = training(stage.name, job, parent)
        if stage.recipe.loss == "vae":
            tokenizer = job.result
        else:
            network = Network.load(job.result)
    return jobs


@entry_flow(TrainSettings)
def train(settings: TrainSettings) -> Summary:
    """Run one training stage on Ray Train."""
    source, machine = download(settings.dataset, settings), hardware(settings)
    start, facts, notes = prepare_training(settings, source)
    stage = start.stages[-1]
    params = provenance(settings, start.network, machine.runtime, facts | asdict(stage.recipe))
    with tracked(f"{stage.name} on {source.name}", "train") as run:
        run.log(params)
        trainer = Trainer.of(settings, machine)
        job = run_stages(start, settings.seed[0], trainer, run)[stage.name]
        summary = report.summarise(stage.name, source.name, job)
        notes += unreadable_note(summary["unreadable"])
        summary |= {"mlflow_run_id": run.run_id, "notes": notes, "provenance": params}
        if stage.recipe.supervised:
            sets, _ = extract_features(
                [job.train, job.held_out], (Network.load(job.result),), machine
            )
            summary["diagnostics"] = diagnose_trained(*sets)
        return publish(
            run,
            summary,
            {},
            summary["metrics"] | summary.get("diagnostics", {}),
            report.tables(summary),
        )
