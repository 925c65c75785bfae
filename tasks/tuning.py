"""A search: its trials, run by Ray Tune, each followed into an MLflow child run."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from prefect import task

from mood.infra import workspace
from mood.infra.cluster import remote
from mood.infra.cluster.hardware import autoscaler_wait
from mood.infra.tracking.mlflow_runs import Run, tracked
from mood.infra.workspace.terminal import notify, progress
from mood.tasks.data import download
from mood.tasks.options import ONCE, RETRIED
from mood.tasks.training import Trainer
from ood_models.data.packs import pack
from ood_models.plans.tune import plan_tune
from ood_models.settings import TuneSettings
from ood_models.training.job import Job
from ood_models.training.validation import Validation, rungs


@dataclass(frozen=True)
class Search:
    trials: list[dict[str, Any]]
    jobs: list[Job]
    validation: Validation
    against: str


@task(**RETRIED)
def prepare_search(settings: TuneSettings, trainer: Trainer) -> Search:
    store, find = workspace.storage(), partial(download, settings=settings)
    plan = plan_tune(settings, find, trainer.hardware, store, progress)
    base, seed = plan.training, settings.seed[0]
    images = base.train.save(store), base.held_out.save(store)
    recipes = [replace(base.stages[-1].recipe, **values) for values in plan.trials]
    jobs = [trainer.job(recipe, base.network, images, seed) for recipe in recipes]
    fit, ood = (pack(each, store).save(store) for each in (plan.fit, plan.ood))
    return Search(plan.trials, jobs, Validation(plan.detector, fit, ood), plan.against)


@task(**ONCE)
def run_search(search: Search, at_once: int, parent: Run) -> list[dict[str, Any]]:
    """For each trial: its settings, the epochs that it got, and its validation AUROC there."""
    rows: list[dict[str, Any]] = [
        {"trial": number, "settings": values, "epochs": 0, "auroc": None, "error": None}
        for number, values in enumerate(search.trials, 1)
    ]
    with ExitStack() as stack:
        runs = [stack.enter_context(tracked(f"trial {row['trial']}", parent)) for row in rows]
        for run, job in zip(runs, search.jobs, strict=True):
            run.log(asdict(job.recipe))

        def follow(status: Any) -> None:
            for row, run, job in zip(rows, runs, search.jobs, strict=True):
                for rung in rungs(job):
                    if (rung.stop_after or 0) > row["epochs"]:
                        if (found := search.validation.found(rung)) is None:
                            break
                        row |= {"epochs": rung.stop_after, "auroc": found}
                        run.log_curves(
                            [{"step": row["epochs"], "auroc": found, "epochs": row["epochs"]}]
                        )
                        notify(
                            f"Trial {row['trial']}, epoch {row['epochs']}: AUROC {100 * found:.2f}"
                        )

        with progress(f"Searching {len(rows)} trials against {search.against}", None):
            request = search.jobs, search.validation, at_once, autoscaler_wait()
            failed = remote.call("mood.infra.cluster.ray_tune:search", request, follow)
        for number, (row, run, job) in enumerate(zip(rows, runs, search.jobs, strict=True)):
            row["error"] = failed.get(str(number))
            stopped = "stopped early" if row["epochs"] < job.recipe.epochs else "finished"
            run.log(tags={"outcome": row["error"] or stopped})
            if row["error"]:
                run.fail(row["error"])
            run.log_curves((job.history() or {}).get("points", []))
    return rows
