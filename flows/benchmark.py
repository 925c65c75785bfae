"""The multi-class benchmark: train what the methods ask for, then score each OOD set.

download → plan → [stage → …] ─┬→ [train] → arm: extract → fit → calibrate → score ─┬→ …
                               └→ [train] → arm: …                                 ─┘
… → aggregate → report
"""

from contextlib import ExitStack

from mood.flows.entry import entry_flow
from mood.flows.parallel import in_parallel
from mood.flows.training import run_stages, training
from mood.infra.tracking.mlflow_runs import Run
from mood.tasks.data import download, plan_job
from mood.tasks.detection import check_classifier, classify, run_detectors
from mood.tasks.features import extract
from mood.tasks.results import aggregate, report, unless_failed
from mood.tasks.runs import child_run, main_run
from mood.tasks.step import subflow
from mood.tasks.training import Stage, jobs_at_once
from ood_models.features.references import ID, ImageLists
from ood_models.networks.network import Network
from ood_models.plans.benchmark import START, BenchmarkPlan
from ood_models.reports import benchmark as reports
from ood_models.reports.records import ArmScores, Summary
from ood_models.settings import BenchmarkSettings
from ood_models.settings.methods import Arm
from ood_models.storage.artifact import Artifact

Outcome = Network | Artifact | BaseException


@entry_flow(BenchmarkSettings)
def benchmark(settings: BenchmarkSettings) -> Summary:
    """Treat a whole dataset as normal, and measure how well other datasets are rejected."""
    plan: BenchmarkPlan = plan_job(settings, download(settings))
    with main_run(plan, "benchmark", network=plan.arms[0].name) as run:
        networks = train_networks(plan, run)
        runs = [(arm, seed) for arm in plan.arms for seed in settings.seed]
        calls = [
            (
                settings.title(arm.name, seed),
                plan,
                arm,
                seed,
                [networks[key, seed] for key in arm.recipes or [arm.after]],
                run,
            )
            for arm, seed in runs
        ]
        scores = in_parallel("Evaluating networks", evaluation, calls, 1)
        named = [(arm.name, each) for (arm, _), each in zip(runs, scores, strict=True)]
        return unless_failed(plan, report(plan, aggregate(plan, named, run), run))


def train_networks(plan: BenchmarkPlan, run: Run) -> dict[tuple[str | None, int], Outcome]:
    """For each seed: the network after each stage, after them all (None), and from each recipe."""
    networks: dict[tuple[str | None, int], Outcome] = {}
    stages: dict[tuple[str, int], Stage] = {}
    for seed, start in plan.starts.items():
        steps: dict[str, Network | Artifact] = {START: start.network}
        steps |= run_stages(plan, start.network, start.pretrain or start.images, seed, run)
        steps.pop("tokenizer", None)
        last = networks[None, seed] = [*steps.values()][-1]
        networks |= {(name, seed): network for name, network in steps.items()}
        stages |= {
            (spec, seed): Stage(recipe, plan.own.get((spec, seed), last), start.images, seed)
            for spec, recipe in plan.recipes.items()
        }
    if stages:
        at_once = jobs_at_once(plan, len(stages), plan.recipes)
        calls = [
            (plan.settings.title(*key), plan, each, run, at_once) for key, each in stages.items()
        ]
        networks.update(
            zip(stages, in_parallel("Networks trained", training, calls, at_once), strict=True)
        )
    return networks


@subflow("network")
def evaluation(
    title: str, plan: BenchmarkPlan, arm: Arm, seed: int, networks: list[Outcome], parent: Run
) -> ArmScores:
    """Extract features from the arm's networks, then fit, calibrate and score its detectors.

    Each detector has an MLflow child run.
    """
    with ExitStack() as stack:
        own = {"network": arm.name, "seed": seed}
        runs = {
            spec: stack.enter_context(
                child_run(plan, f"{title} · {spec}", parent, detector=spec, **own)
            )
            for spec in arm.detectors
        }
        images, trained, extracted = plan.starts[seed].images, [], 0
        for network in networks:
            if isinstance(network, BaseException):
                raise network
            trained.append(network)
        if plan.settings.own_classifier:  # Before the longer extraction of the training images.
            extracted = check_classifier(
                extract(plan, ImageLists(images.tests[ID]), trained)
            ).extracted
        features = extract(plan, images, trained, arm.detectors)
        classes = classify(arm.recipes or (arm.name,), features)
        outcomes = run_detectors(arm.detectors, features, plan.settings, seed)
        scores = ArmScores.of(arm.name, seed, outcomes, extracted + features.extracted, classes)
        about = {"dataset": plan.dataset, "distance": plan.distance}
        summary = reports.summarise(about, [scores])
        for spec, run in runs.items():
            if spec in scores.failed:
                run.fail(scores.failed[spec])
            else:
                run.log(metrics=reports.metrics(summary, spec))
    return scores
