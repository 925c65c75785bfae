"""The one-class sweep: MOOD's Algorithm 1 with each class in turn as the normal one."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from prefect import flow

from mood.flows.entry import entry_flow
from mood.flows.parallel import LIGHT_SUBFLOWS_AT_ONCE, in_parallel
from mood.infra.cluster.hardware import hardware
from mood.infra.tracking.mlflow_runs import Run, tracked
from mood.tasks.data import SweepInputs, download, hold_out_class, prepare_sweep
from mood.tasks.detection import detect_each, score_on_cluster
from mood.tasks.features import extract_features
from mood.tasks.results import aggregate_sweep, mlflow_metrics, provenance
from mood.tasks.training import Trainer, train_stage
from ood_models.errors import PartialFailure
from ood_models.evaluation.fitting import ID, FeatureSet, Fitting
from ood_models.networks.network import Network
from ood_models.reports.records import ClassScores, Summary, split_failures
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
    frozen: list[FeatureSet]  # of the training and test images; none if each class has its own

    def fittings(
        self, name: str, seed: int, train: FeatureSet, held_out: FeatureSet | None = None
    ) -> list[Fitting]:
        tpr = self.settings.tpr
        return [
            Fitting(spec, train, seed, tpr, name, held_out, trim=self.settings.trim)
            for spec in self.settings.detector
        ]


@flow(name="one-class", flow_run_name="{name}", validate_parameters=False)
def one_class(name: str, seed: int, shared: Shared) -> ClassScores:
    """Fine-tune if asked, then fit, calibrate and score with `name` as the normal class."""
    settings, inputs, trainer = shared.settings, shared.inputs, shared.trainer
    title = settings.title(name, seed)
    with tracked(title, shared.parent) as run:
        run.log(shared.params | {"normal_class": name, "seed": seed})
        sets, extracted = shared.frozen, 0
        if inputs.holds_out:
            network = inputs.network
            images = hold_out_class(inputs.train, name, seed, settings.tpr, network)
            if inputs.recipe:
                job = trainer.job(inputs.recipe, network, images, seed)
                network = Network.load(train_stage(title, job, run, shared.at_once))
            sets, extracted = extract_features([*images, inputs.test], (network,), trainer.hardware)
        *normal, test = sets
        fittings = {each.detector: each for each in shared.fittings(name, seed, *normal)}
        scores, failed = detect_each(fittings, lambda spec: (fittings[spec], {ID: test}))
        run.log(
            metrics=mlflow_metrics({d: s.measured()[name].figures() for d, s in scores.items()})
        )
    return ClassScores(name, seed, scores, extracted, failed)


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
        at_once = (
            trainer.at_once(len(runs), [(inputs.recipe, inputs.network)])
            if inputs.recipe
            else LIGHT_SUBFLOWS_AT_ONCE
        )
        frozen: list[FeatureSet] = []
        extracted = 0
        if not inputs.holds_out:
            sets = [inputs.train, inputs.test]
            frozen, extracted = extract_features(sets, (inputs.network,), machine)
        shared = Shared(settings, inputs, trainer, at_once, run, params, frozen)
        if frozen and not machine.local:
            fittings = [f for each in runs for f in shared.fittings(*each, frozen[0])]
            score_on_cluster(fittings, {ID: frozen[1]})
        subflows = [(name, partial(one_class, name, seed, shared)) for name, seed in runs]
        outcomes = in_parallel("Fitting and scoring classes", subflows, at_once)
        results, failed = split_failures([(n, o) for (n, _), o in zip(runs, outcomes, strict=True)])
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
