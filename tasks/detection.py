"""Fit, calibrate and score."""

from collections.abc import Callable, Iterable

from prefect import task

from mood.infra.cluster import remote
from mood.tasks.options import ONCE, RETRIED
from ood_models.evaluation.fitting import FeatureSet, Fitting
from ood_models.reports.records import Scored
from ood_models.settings.specs import UserCode
from ood_models.storage.artifact import Artifact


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


def detect_each(
    specs: Iterable[str], prepare: Callable[[str], tuple[Fitting, dict[str, FeatureSet]]]
) -> tuple[dict[str, Scored], dict[str, str]]:
    """Each detector's scores, and why any has none. If all fail, the first error is raised."""
    scores, errors = {}, {}
    for spec in specs:
        try:
            scores[spec] = detect(*prepare(spec))
        except Exception as error:
            errors[spec] = error
    if not scores:
        raise next(iter(errors.values()))
    return scores, {spec: str(error) for spec, error in errors.items()}


@task(**ONCE)
def score_on_cluster(fittings: list[Fitting], tests: dict[str, FeatureSet]) -> None:
    """Do the three tasks above for many fittings at once, so that they find their results cached.

    A detector from the user's own file is left out, since only this machine has the file.
    """
    built_in = [each for each in fittings if not UserCode.parse(each.detector)]
    if todo := [each for each in built_in if not each.scores(tests).exists()]:
        remote.counted(
            "mood.infra.cluster.ray_tasks:score", (todo, tests), "Scoring on Ray", len(todo)
        )
