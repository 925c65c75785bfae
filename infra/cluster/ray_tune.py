"""Ray Tune over Ray Train. This runs inside the cluster."""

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
        trials = _Trials(report, {})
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
                scheduler=_Halving(scratch, rungs(job.recipe)),
            ),
            run_config=tune.RunConfig("search", path, filesystem, verbose=0, callbacks=[trials]),
        ).fit()
        for row, result in zip(
            rows := sorted(trials.rows.values(), key=itemgetter("trial")), results, strict=True
        ):
            row["error"] = result.error and str(result.error).strip().rpartition("\n")[2]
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
    points, stop = job.points(), scratch / tune.get_context().get_trial_id()
    for count, point in enumerate(points, 1):
        if "auroc" in point and not stop.exists():
            tune.report(point | {"points": points[:count]})
    if not (job.result.exists() or stop.exists()):
        run_trainer(job, at_once, wait, partial(_report_rung, TuneReportCallback(), stop), stop)


def _report_rung(to_tune: Any, stop: Artifact, metrics: dict[str, Any]) -> None:
    """Pass a Train report on if it has an AUROC. Tune wants one in every result."""
    if "auroc" in metrics and not stop.exists():
        to_tune.after_report(None, [metrics], None)


class _Halving(ASHAScheduler):
    """ASHA that tells a trial to end, where Tune would kill it.

    A Train run that is killed keeps its CPUs and GPUs, unless Ray's dashboard is running.
    """

    def __init__(self, scratch: Artifact, epochs: list[int]) -> None:
        super().__init__("epoch", "auroc", "max", epochs[-1], epochs[0], reduction_factor=2)
        self.scratch = scratch

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if super().on_trial_result(tune_controller, trial, result) == self.STOP:
            (self.scratch / trial.trial_id).write({})
        return self.CONTINUE


@dataclass
class _Trials(tune.Callback):
    """A row for each trial that has started, sent to the flow whenever one changes."""

    send: Report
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
