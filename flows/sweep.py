"""The one-class sweep: MOOD's Algorithm 1 with each class in turn as the normal one."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from prefect import flow

from mood.flows.entry import entry_flow
from mood.flows.parallel import LIGHT_SUBFLOWS_AT_ONCE, in_parallel
from mood.infra.hardware import hardware
from mood.infra.tracking import Run, tracked
from mood.tasks.data import SweepInputs, download, hold_out_class, prepare_sweep
from mood.tasks.detection import detect, score_on_cluster
from mood.tasks.features import extract_features
from mood.tasks.results import aggregate_sweep, mlflow_metrics, provenance
from mood.tasks.training import Trainer, train_stage
from ood_models.errors import PartialFailure
from ood_models.fitting import ID, FeatureSet, Fitting
from ood_models.networks.network import Network
from ood_models.reports.records import ClassScores, Summary
from ood_models.settings import SweepSettings


@dataclass(frozen=True)
class Shared:
    """What every class's subflow is given."""

    settings: SweepSettings
    inputs: SweepInputs
    trainer: Trainer
    at_once: int
    parent: Run
    params: dict[str, Any]

    def frozen(self, name: str, seed: int, spec: str) -> tuple[Fitting, dict[str, FeatureSet]]:
        train, test = (
            FeatureSet(images, (self.inputs.network,), self.trainer.hardware.runtime)
            for images in (self.inputs.train, self.inputs.test)
        )
        return Fitting(spec, train, seed, self.settings.tpr, name), {ID: test}


@flow(name="one-class", flow_run_name="{name}", validate_parameters=False)
def one_class(name: str, seed: int, shared: Shared) -> ClassScores:
    """Fine-tune if asked, then fit, calibrate and score with `name` as the normal class."""
    settings, inputs, trainer = shared.settings, shared.inputs, shared.trainer
    title = name if len(settings.seed) == 1 else f"{name} (seed {seed})"
    with tracked(title, shared.parent) as run:
        run.log(shared.params | {"normal_class": name, "seed": seed})
        (fitting, tests), extracted = shared.frozen(name, seed, ""), 0
        if inputs.holds_out:
            network = inputs.network
            images = hold_out_class(inputs.train, name, seed, settings.tpr, network)
            if inputs.recipe:
                job = trainer.job(inputs.recipe, network, images, seed)
                network = Network.load(train_stage(title, job, run, shared.at_once))
            (train, held_out, test), extracted = extract_features(
                [*images, inputs.test], (network,), trainer.hardware
            )
            fitting, tests = replace(fitting, features=train, held_out=held_out), {ID: test}
        scores = {d: detect(replace(fitting, detector=d), tests) for d in settings.detector}
        run.log(
            metrics=mlflow_metrics({d: s.measured()[name].figures() for d, s in scores.items()})
        )
    return ClassScores(name, seed, scores, extracted)


@entry_flow(SweepSettings)
def one_class_sweep(settings: SweepSettings) -> Summary:
    """Treat each class in turn as normal, and measure how well the others are rejected."""
    source, machine = download(settings.dataset, settings), hardware(settings)
    inputs = prepare_sweep(settings, source)
    facts = inputs.facts | (asdict(inputs.recipe) if inputs.recipe else {})
    params = provenance(settings, inputs.network, machine.runtime, facts)
    with tracked(f"{source.name} ({settings.preset})", "one-class-sweep") as run:
        run.log(params | {"normal_class": "(each)"})
        runs = [(name, seed) for name in inputs.classes for seed in settings.seed]
        trainer = Trainer(machine, settings.workers or 1, settings.save_every)
        at_once = trainer.at_once(len(runs)) if inputs.recipe else LIGHT_SUBFLOWS_AT_ONCE
        shared, extracted = Shared(settings, inputs, trainer, at_once, run, params), 0
        if not inputs.holds_out:
            _, extracted = extract_features([inputs.train, inputs.test], (inputs.network,), machine)
            if not machine.local:
                frozen = [shared.frozen(*each, d) for each in runs for d in settings.detector]
                score_on_cluster([fitting for fitting, _ in frozen], frozen[0][1])
        subflows = [(name, partial(one_class, name, seed, shared)) for name, seed in runs]
        outcomes = in_parallel("Fitting and scoring classes", subflows, at_once)
        pairs = zip(runs, outcomes, strict=True)
        failed = {name: str(o) for (name, _), o in pairs if not isinstance(o, ClassScores)}
        results = [o for o in outcomes if isinstance(o, ClassScores) and o.name not in failed]
        about = {
            "dataset": source.name,
            "extracted": extracted + sum(result.extracted for result in results),
            "failed": failed,
            "notes": inputs.notes + [f"Class {n} failed and is left out." for n in failed],
            "provenance": params,
        }
        summary = aggregate_sweep(run, about, results) if results else None
        if failed or summary is None:
            raise PartialFailure(failed, summary)
    return summary
