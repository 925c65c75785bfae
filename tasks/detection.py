"""Fit, calibrate and score."""

from prefect import task

from mood.infra import remote
from mood.tasks.options import ONCE, RETRIED
from ood_models.fitting import FeatureSet, Fitting
from ood_models.reports.records import Scored
from ood_models.specs import code_file
from ood_models.store import Artifact


@task(**RETRIED)
def fit(fitting: Fitting) -> Artifact:
    return fitting.fit()


@task(**RETRIED)
def calibrate(fitting: Fitting) -> Artifact:
    return fitting.calibrate()


@task(**RETRIED)
def score(fitting: Fitting, tests: dict[str, FeatureSet]) -> Artifact:
    return fitting.score(tests)


def detect(fitting: Fitting, tests: dict[str, FeatureSet]) -> Scored:
    """The three tasks in turn."""
    fit(fitting)
    calibrate(fitting)
    score(fitting, tests)
    return Scored(fitting, tests)


@task(**ONCE)
def score_on_cluster(fittings: list[Fitting], tests: dict[str, FeatureSet]) -> None:
    """Do the three tasks above for many fittings at once, so that they find their results cached.

    A detector from the user's own file is left out, since only this machine has the file.
    """
    todo = [f for f in fittings if not code_file(f.detector) and not f.scores(tests).exists()]
    if todo:
        remote.counted("mood.infra.ray_work:score", (todo, tests), "Scoring on Ray", len(todo))
