"""Fit, calibrate and score a detector; and see what a network makes of the classes."""

from collections.abc import Iterable
from dataclasses import replace

from mood.infra.cluster import remote
from mood.infra.workspace.terminal import notify, progress
from mood.tasks.step import step, step_once
from ood_models.evaluation import classes
from ood_models.evaluation.fitting import Fitting
from ood_models.evaluation.patch_fitting import PatchFitting, PatchPlan
from ood_models.features.references import FeatureSets
from ood_models.plans.sweep import Category, SweepPlan
from ood_models.reports.records import Scored
from ood_models.settings import Settings
from ood_models.settings.specs import UserCode
from ood_models.storage.artifact import Artifact

classify = step(classes.classify)


@step
def fit(
    spec: str,
    features: FeatureSets,
    settings: Settings,
    seed: int,
    normal: str | None = None,
    pools: bool = False,
) -> Fitting:
    """Fit a detector on the training features, or on those of the class `normal`."""
    fitting = replace(Fitting.of(spec, features, settings, seed, normal), pools=pools)
    fitting.fit()
    return fitting


@step
def learn_bad(fitting: Fitting) -> Fitting:
    """Fit the detector again with the known bad images, if they help it."""
    fitting = fitting.with_known_bad()
    fitting.fit()
    return fitting


@step
def fit_patches(fitting: Fitting, plan: PatchPlan) -> Fitting:
    """Join a patch detector to the fitted one, and make the test images' heatmaps."""
    joined = PatchFitting.upon(fitting, plan)
    joined.fit_patches(progress)
    for each in joined.sets.tests.values():
        joined.heatmaps(each, progress)
    return joined


@step
def calibrate(fitting: Fitting) -> Artifact:
    """Store the scores of held-out normal images, which give the threshold."""
    return fitting.calibrate()


@step
def score(fitting: Fitting, calibration: Artifact) -> Scored:
    """Score the test sets, and measure the result at the calibrated threshold."""
    fitting.score(calibration)
    return Scored(fitting)


def run_detectors(
    specs: Iterable[str],
    features: FeatureSets,
    settings: Settings,
    seed: int,
    normal: str | None = None,
    category: Category | None = None,
) -> dict[str, Scored | Exception]:
    """Fit, calibrate and score each detector. One's error does not stop the others."""
    outcomes: dict[str, Scored | Exception] = {}
    for spec in specs:
        try:
            fitting = fit(spec, features, settings, seed, normal, pools=bool(category))
            if category and category.patches:
                fitting = fit_patches(fitting, category.patches)
            outcomes[spec] = score(fitting, calibrate(fitting))
        except Exception as error:
            outcomes[spec] = error
    return outcomes


@step_once
def score_on_cluster(plan: SweepPlan, features: FeatureSets) -> FeatureSets:
    """Run every class's detectors as Ray tasks, so that its subflow finds the results stored.

    A detector from the user's own file is left out, since only this machine has the file.
    """
    fittings = [
        Fitting.of(spec, features, plan.settings, seed, name)
        for spec in plan.arms[0].detectors
        for name in plan.classes
        for seed in plan.settings.seed
    ]
    if todo := [f for f in fittings if not (UserCode.parse(f.detector) or f.scores.exists())]:
        remote.counted("mood.infra.cluster.ray_tasks:score", todo, "Scoring on Ray", len(todo))
    return replace(features)


@step
def check_classifier(features: FeatureSets) -> FeatureSets:
    """Show the accuracy of the user's classifier, and stop if it is near chance."""
    steps = features.train.networks[0].preprocessing
    if (accuracy := classes.classifier_accuracy(features)) is not None:
        notify(
            f"ID accuracy {100 * accuracy:.2f}% ({steps.sides} px, {steps.interpolation}, "
            f"{'centre crop' if steps.crop else 'whole image'}, mean {steps.mean}, std {steps.std})"
        )
    return replace(features)
