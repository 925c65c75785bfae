"""Ray Tune over Ray Train. This runs inside the cluster."""

import os
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator

from mood.infra.cluster import messages
from mood.infra.cluster.ray_driver import Report
from mood.infra.cluster.ray_train import run_trainer
from ood_models.plans.tune import Ranges
from ood_models.storage.artifact import Artifact
from ood_models.training.job import Job
from ood_models.training.validation import Validation, rungs


def search(
    request: tuple[Job, Ranges, Validation, int, int, float], report: Report
) -> list[dict[str, Any]]:
    """Try `count` variants of the job, stopping the weaker half at each rung.

    The searcher is seeded, so a search that starts again draws the same trials, and each goes on
    from its checkpoint.
    """
    job, ranges, validation, count, at_once, wait = request
    usual = {name: job.recipe.values()[name] for name in ranges}
    with messages.scratch(job.train.store) as scratch:
        epochs, trials = rungs(job.recipe.epochs), _Trials(report, scratch, {})
        filesystem, path = scratch.filesystem_and_path()
        results: Any = tune.Tuner(
            # A trial's driver only waits. If it held a CPU, two cores could not run two trials.
            tune.with_resources(
                partial(_trial, job, validation, scratch, at_once, wait), {"memory": 1}
            ),
            param_space={name: tune.loguniform(*ends) for name, ends in ranges.items()},
            tune_config=tune.TuneConfig(
                num_samples=count,
                search_alg=BasicVariantGenerator([usual], at_once, random_state=job.seed),
                scheduler=ASHAScheduler("epoch", "auroc", "max", epochs[-1], epochs[0], 2),
            ),
            run_config=tune.RunConfig("search", path, filesystem, verbose=0, callbacks=[trials]),
        ).fit()
        for row, result in zip(
            rows := sorted(trials.rows.values(), key=itemgetter("trial")), results, strict=True
        ):
            row["error"] = result.error and str(result.error).strip().rpartition("\n")[2]
    for row in (row for row in rows if row["epochs"] == epochs[-1]):
        job.trial(row["settings"], validation).work.delete()
    return rows


def _trial(
    job: Job,
    validation: Validation,
    scratch: Artifact,
    at_once: int,
    wait: float,
    config: dict[str, float],
) -> None:
    """Report the rungs that an earlier search reached, then train on in one Train run."""
    job = job.trial(config, validation)
    points = job.points()
    for count, point in enumerate(points, 1):
        if "auroc" in point:
            tune.report(point | {"points": points[:count]})
    if not job.result.exists():
        # A Train run that is killed keeps its CPUs unless Ray's dashboard runs. So Tune waits for a
        # trial that it stops, whose workers end when they see `stop`.
        os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "300"
        stop = scratch / tune.get_context().get_trial_id()
        run_trainer(job, at_once, wait, partial(_report_rung, TuneReportCallback(), stop), stop)


def _report_rung(to_tune: Any, stop: Artifact, metrics: dict[str, Any]) -> None:
    """Pass a Train report on if it has an AUROC. Tune wants one in every result."""
    if "auroc" in metrics and not stop.exists():
        to_tune.after_report(None, [metrics], None)


@dataclass
class _Trials(tune.Callback):
    """A row for each trial that has started, sent to the flow whenever one changes."""

    send: Report
    scratch: Artifact
    rows: dict[str, dict[str, Any]]

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        row = {"trial": trials.index(trial) + 1, "settings": trial.config, "points": []}
        self.rows[trial.trial_id] = row | {"epochs": 0, "auroc": None}

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any
    ) -> None:
        row = self.rows[trial.trial_id]
        row |= {"epochs": result["epoch"], "auroc": result["auroc"], "points": result["points"]}
        self.send(list(self.rows.values()))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        (self.scratch / trial.trial_id).write({})
