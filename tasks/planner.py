"""Plan a job as its flow will, so that a mistake shows before any service starts."""

from functools import partial

from mood.infra import workspace
from mood.infra.cluster.hardware import hardware
from mood.infra.workspace.locations import find_data
from mood.infra.workspace.terminal import progress
from ood_models.data.datasets import Source
from ood_models.plans.benchmark import plan_benchmark
from ood_models.plans.fit import plan_saved_fit
from ood_models.plans.sweep import plan_sweep
from ood_models.plans.train import plan_train
from ood_models.plans.tune import plan_tune
from ood_models.settings import (
    BenchmarkSettings,
    FitSettings,
    Settings,
    SweepSettings,
    TrainSettings,
    TuneSettings,
)


def check(settings: Settings, source: Source) -> None:
    find = partial(find_data, settings=settings)
    machine, store = hardware(settings), workspace.storage()
    if isinstance(settings, SweepSettings):
        plan_sweep(settings, source, machine, progress)
    elif isinstance(settings, BenchmarkSettings):
        plan_benchmark(settings, find, machine, store, progress)
    elif isinstance(settings, FitSettings):
        plan_saved_fit(settings, find, machine, store, progress)
    elif isinstance(settings, TuneSettings):
        plan_tune(settings, find, machine, store, progress)
    elif isinstance(settings, TrainSettings):
        plan_train(settings, source, machine, store, progress)
