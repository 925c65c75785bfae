"""The one-class sweep: MOOD's Algorithm 1, with each class in turn as the normal one.

download → plan → extract ─┬→ class: [split → train → extract →] fit → calibrate → score ─┬→ …
                           └→ class: …                                                    ─┘
… → aggregate → report

Where each class has defects of its own, as in MVTec AD, it is tested against those, and also fits
a patch detector.
"""

from mood.flows.entry import entry_flow
from mood.flows.parallel import LIGHT_SUBFLOWS_AT_ONCE, in_parallel
from mood.infra.tracking.mlflow_runs import Run
from mood.tasks.data import download, plan_job, split_class
from mood.tasks.detection import run_detectors, score_on_cluster
from mood.tasks.features import extract
from mood.tasks.results import aggregate, mlflow_run, report, unless_failed
from mood.tasks.step import subflow
from mood.tasks.training import Stage, jobs_at_once, train_network
from ood_models.features.references import FeatureSets
from ood_models.plans.sweep import SweepPlan
from ood_models.reports import sweep as reports
from ood_models.reports.records import ClassScores, Scored, Summary
from ood_models.settings import SweepSettings


@entry_flow(SweepSettings)
def one_class_sweep(settings: SweepSettings) -> Summary:
    """Treat each class in turn as normal, and measure how well the others are rejected."""
    plan: SweepPlan = plan_job(settings, download(settings))
    title = f"{plan.dataset} ({settings.preset})"
    with mlflow_run(plan, title, "one-class-sweep", normal_class="(each)") as run:
        features = None  # unless every class reads the same network
        one_network = len({each.fingerprint for each in plan.starts.values()}) == 1
        if one_network and not (plan.holds_out or plan.categories):
            features = extract(plan, plan.images, [plan.network], plan.arms[0].detectors)
            if not plan.hardware.local:
                features = score_on_cluster(plan, features)
        runs = [(name, seed) for name in plan.classes for seed in settings.seed]
        at_once = 1 if plan.categories else LIGHT_SUBFLOWS_AT_ONCE  # A category fills every core.
        if plan.recipes:
            at_once = jobs_at_once(plan, len(runs), plan.recipes.values())
        calls = [(settings.title(*each), *each, plan, features, run, at_once) for each in runs]
        scores = in_parallel("Fitting and scoring classes", one_class, calls, at_once)
        named = [(name, each) for (name, _), each in zip(runs, scores, strict=True)]
        results = aggregate(plan, named, run, features.extracted if features else 0)
        return unless_failed(plan, report(plan, results, run))


@subflow
def one_class(
    title: str,
    name: str,
    seed: int,
    plan: SweepPlan,
    shared: FeatureSets | None,
    parent: Run,
    at_once: int,
) -> ClassScores:
    """Train each arm's networks on the class `name`, if it has any, and run its detectors."""
    with mlflow_run(plan, title, parent, normal_class=name, seed=seed) as run:
        images = split_class(plan, name, seed) if plan.holds_out else plan.images_of(name)
        outcomes, extracted, start = dict[str, Scored | Exception](), 0, plan.starts[seed]
        for arm in plan.arms:
            trained = [
                train_network(
                    f"{spec} on {title}",
                    plan,
                    Stage(plan.recipes[spec], start, images, seed),
                    run,
                    at_once,
                    f"{spec}/" * (len(plan.recipes) > 1),
                )
                for spec in arm.recipes
            ]
            features = shared or extract(plan, images, trained or [start], arm.detectors)
            extracted += 0 if shared else features.extracted
            category = plan.categories.get(name)
            found = run_detectors(arm.detectors, features, plan.settings, seed, name, category)
            outcomes |= {f"{arm.name}: {k}" if plan.arms[1:] else k: v for k, v in found.items()}
        scores = ClassScores.of(name, seed, outcomes, extracted)
        run.log(metrics=reports.class_metrics(scores))
    return scores
