"""Ray Tune over Ray Train. This runs inside the cluster."""

from functools import partial
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from mood.infra.cluster import messages
from mood.infra.cluster.ray_driver import Report
from mood.infra.cluster.ray_train import on_workers
from ood_models.training.job import Job
from ood_models.training.validation import Validation, rungs


def search(request: tuple[list[Job], Validation, int, float], report: Report) -> dict[int, str]:
    """Successive halving over the jobs. Returns why any of them failed.

    Every rung's result is in the store, so a search that starts again replays them at once.
    """
    jobs, validation, at_once, autoscaler_wait = request
    stops = [rung.stop_after or 1 for rung in rungs(jobs[0])]
    with messages.scratch(jobs[0].train.store) as scratch:
        filesystem, path = scratch.native()
        results: Any = tune.Tuner(
            # A trial's driver only waits. If it held a CPU, two cores could not run two trials.
            tune.with_resources(
                partial(_trial, jobs, validation, at_once, autoscaler_wait), {"memory": 1}
            ),
            param_space={"trial": tune.grid_search(list(range(len(jobs))))},
            tune_config=tune.TuneConfig(
                metric="auroc",
                mode="max",
                scheduler=ASHAScheduler(
                    "epoch", max_t=stops[-1], grace_period=stops[0], reduction_factor=2
                ),
                max_concurrent_trials=at_once,
            ),
            run_config=tune.RunConfig("search", path, filesystem, verbose=0),
        ).fit()
        return {
            (result.config or {})["trial"]: str(result.error).strip().rpartition("\n")[2]
            for result in results
            if result.error
        }


def _trial(
    jobs: list[Job],
    validation: Validation,
    at_once: int,
    autoscaler_wait: float,
    config: dict[str, int],
) -> None:
    for job in rungs(jobs[config["trial"]]):
        if validation.found(job) is None:
            on_workers(validation.train_and_measure, job, at_once, autoscaler_wait)
        tune.report({"auroc": validation.found(job), "epoch": job.stop_after})
