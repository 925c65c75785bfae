"""The multi-class benchmark: train what the method asks for, then score each OOD set."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from prefect import flow

from mood.flows.entry import entry_flow
from mood.flows.parallel import in_parallel
from mood.flows.training import run_stages, training
from mood.infra.cluster.hardware import hardware
from mood.infra.tracking.mlflow_runs import Run, tracked
from mood.tasks.classes import check_classifier, classify
from mood.tasks.data import BenchmarkInputs, make_noise, prepare_benchmark
from mood.tasks.detection import detect_each
from mood.tasks.features import extract_features
from mood.tasks.results import aggregate_benchmark, provenance
from mood.tasks.training import Trainer
from ood_models.detectors import make_detector
from ood_models.errors import PartialFailure
from ood_models.evaluation.fitting import ID, FeatureSet, Fitting
from ood_models.networks.network import Network
from ood_models.plans.benchmark import START
from ood_models.reports import benchmark as report
from ood_models.reports.records import ArmScores, Summary, split_failures
from ood_models.settings import BenchmarkSettings
from ood_models.settings.methods import Arm
from ood_models.storage.artifact import Artifact


@dataclass(frozen=True)
class Shared:
    settings: BenchmarkSettings
    inputs: BenchmarkInputs
    trainer: Trainer
    parent: Run
    params: dict[str, Any]


@flow(name="evaluation", flow_run_name="{arm.name}", validate_parameters=False)
def evaluation(arm: Arm, seed: int, networks: tuple[Network, ...], shared: Shared) -> ArmScores:
    """Extract once, then fit, calibrate and score each of the arm's detectors."""
    inputs, images, extracted = shared.inputs, shared.inputs.seeds[seed], 0

    def features(sets: list[Artifact], through: tuple[Network, ...] = networks) -> list[FeatureSet]:
        nonlocal extracted
        found, count = extract_features(sets, through, shared.trainer.hardware)
        extracted += count
        return found

    with tracked(shared.settings.title(arm.name, seed), shared.parent) as run:
        run.log(shared.params | {"network": arm.name, "seed": seed})
        if inputs.own_classifier:
            check_classifier(features([inputs.tests[ID]])[0])
        unseen = [*inputs.tests.values(), *filter(None, [images.held_out])]
        train, *rest = features([images.train, *unseen])
        held_out = rest.pop() if images.held_out else None
        tests = dict(zip(inputs.tests, rest, strict=True))
        classes = classify(arm.recipes or (arm.name,), train, held_out, tests)

        def prepare(spec: str) -> tuple[Fitting, dict[str, FeatureSet]]:
            detector, settings = make_detector(spec), shared.settings
            fitting = Fitting(spec, train, seed, settings.tpr, None, held_out, trim=settings.trim)
            if "noise" in detector.needs:
                noise = features([make_noise(images.train, networks[0])])[0]
                fitting = replace(fitting, noise=noise)
            if not detector.perturbation:
                return fitting, tests
            # It learns nothing from the training images, so they are spared the extra passes.
            *rest, moved = features(
                unseen, (replace(networks[0], perturbation=detector.perturbation),)
            )
            return replace(fitting, features=moved, held_out=moved), dict(
                zip(tests, rest, strict=True)
            )

        scores, failed = detect_each(arm.detectors, prepare)
        result = ArmScores(arm.name, seed, scores, extracted, failed, classes)
        summary = report.summarise({"dataset": inputs.name, "distance": inputs.distance}, [result])
        run.log(metrics=report.metrics(summary, arm.name))
    return result


def train_networks(shared: Shared) -> dict[tuple[str | None, int], Network]:
    """For each seed: the network after each stage, after them all (None), and from each recipe."""
    inputs, trainer = shared.inputs, shared.trainer
    networks: dict[tuple[str | None, int], Network] = {}
    jobs = {}
    for seed, each in inputs.seeds.items():
        last = networks[START, seed] = each.start.network
        for name, job in run_stages(each.start, seed, trainer, shared.parent).items():
            if name != "tokenizer":
                last = networks[name, seed] = replace(Network.load(job.result), classes=())
        networks[None, seed] = last
        for spec, recipe in inputs.recipes.items():
            assert each.held_out
            jobs[spec, seed] = trainer.job(recipe, last, (each.train, each.held_out), seed)
    at_once = trainer.at_once(len(jobs), [(job.recipe, job.network) for job in jobs.values()])
    titled = [(shared.settings.title(*key), job) for key, job in jobs.items()]
    subflows = [(t, partial(training, t, job, shared.parent, at_once)) for t, job in titled]
    outcomes = in_parallel("Networks trained", subflows, at_once) if jobs else []
    for key, outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, Exception):
            raise outcome
        networks[key] = Network.load(outcome.result)
    return networks


@entry_flow(BenchmarkSettings)
def benchmark(settings: BenchmarkSettings) -> Summary:
    """Treat a whole dataset as normal, and measure how well other datasets are rejected."""
    inputs, machine = prepare_benchmark(settings), hardware(settings)
    start = inputs.seeds[settings.seed[0]].start.network
    params = provenance(settings, start, machine.runtime, inputs.facts)
    with tracked(f"{inputs.name} ({', '.join(settings.method)})", "benchmark") as run:
        run.log(params | {"network": inputs.arms[0].name})
        shared = Shared(settings, inputs, Trainer.of(settings, machine), run, params)
        networks, outcomes = train_networks(shared), []
        for arm in inputs.arms:
            for seed in settings.seed:
                used = tuple(networks[key, seed] for key in arm.recipes or (arm.after,))
                state = evaluation(arm, seed, used, shared, return_state=True)
                outcomes.append((arm.name, state.result(raise_on_failure=False)))
        results, failed = split_failures(outcomes)
        if not results and isinstance(error := outcomes[0][1], Exception):
            raise error
        about = {
            "dataset": inputs.name,
            "distance": inputs.distance,
            "extracted": sum(result.extracted for result in results),
            "failed": failed,
            "notes": inputs.notes + [f"Network {n} failed and is left out." for n in failed],
            "provenance": params,
        }
        summary = aggregate_benchmark(run, about, results) if results else None
        if failed or summary is None:
            raise PartialFailure(failed, summary, "Network")
    return summary
