"""The one-class sweep: MOOD's Algorithm 1, with each class in turn as the normal one.

download → plan → extract ─┬→ class: [split → train → extract →] fit → calibrate → score ─┬→ …
                           └→ class: …                                                    ─┘
… → aggregate → report

Each class has a subflow for each method. Where it has defects of its own, as in MVTec AD, it is
tested against those, and also fits a patch detector.
"""

from itertools import product

from mood.flows.entry import entry_flow
from mood.flows.parallel import LIGHT_SUBFLOWS_AT_ONCE, in_parallel
from mood.infra.tracking.mlflow_runs import Run
from mood.tasks.data import download, plan_job, split_class
from mood.tasks.detection import run_detectors, score_on_cluster
from mood.tasks.features import extract
from mood.tasks.results import aggregate, report, unless_failed
from mood.tasks.runs import child_run, main_run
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
    with main_run(plan, "one-class-sweep", normal_class="(each)") as run:
        features = None  # unless every class reads the same network
        one_network = len({each.fingerprint for each in plan.starts.values()}) == 1
        if one_network and not (plan.holds_out or plan.categories):
            features = extract(plan, plan.images, [plan.network], plan.arms[0].detectors)
            if not plan.hardware.local:
                features = score_on_cluster(plan, features)
        runs = list(product(plan.classes, plan.methods, settings.seed))
        parts = [
            f"{name} with {method}" if len(plan.methods) > 1 else name for name, method, _ in runs
        ]
        at_once = 1 if plan.categories else LIGHT_SUBFLOWS_AT_ONCE  # A category fills every core.
        if plan.recipes:
            at_once = jobs_at_once(plan, len(runs), plan.recipes)
        calls = [
            (settings.title(part, each[-1]), *each, plan, features, run, at_once)
            for part, each in zip(parts, runs, strict=True)
        ]
        scores = in_parallel("Fitting and scoring classes", one_class, calls, at_once)
        named = list(zip(parts, scores, strict=True))
        results = aggregate(plan, named, run, features.extracted if features else 0)
        return unless_failed(plan, report(plan, results, run))


@subflow("class")
def one_class(
    title: str,
    name: str,
    method: str,
    seed: int,
    plan: SweepPlan,
    shared: FeatureSets | None,
    parent: Run,
    at_once: int,
) -> ClassScores:
    """Train the method's networks on the class `name`, if it has any, and run its detectors."""
    arms = [arm for arm in plan.arms if arm.method == method]
    own = {"method": method, "detector": [spec for arm in arms for spec in arm.detectors]}
    with child_run(plan, title, parent, normal_class=name, seed=seed, **own) as run:
        images = split_class(plan, name, seed) if plan.holds_out else plan.images_of(name)
        outcomes, extracted, start = dict[str, Scored | Exception](), 0, plan.starts[seed]
        several = sum(len(arm.recipes) for arm in arms) > 1
        for arm in arms:
            trained = [
                train_network(
                    f"{spec} on {plan.settings.title(name, seed)}",
                    plan,
                    Stage(plan.recipes[spec], plan.own.get((spec, seed), start), images, seed),
                    run,
                    at_once,
                    f"{spec}/" * several,
                )
                for spec in arm.recipes
            ]
            features = shared or extract(plan, images, trained or [start], arm.detectors)
            extracted += 0 if shared else features.extracted
            category = plan.categories.get(name)
            found = run_detectors(arm.detectors, features, plan.settings, seed, name, category)
            outcomes |= {plan.label(arm, spec): each for spec, each in found.items()}
        scores = ClassScores.of(name, seed, outcomes, extracted)
        run.log(metrics=reports.class_metrics(scores))
    return scores
