"""Planning a job, once: in its flow or, from the command line, before any service has started."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mood.infra import workspace
from mood.infra.cluster.hardware import hardware
from mood.infra.workspace.locations import find_data
from mood.infra.workspace.terminal import progress
from ood_models import settings as kinds
from ood_models.data.datasets import Source
from ood_models.inference.runtime import Hardware
from ood_models.plans.base import Environment
from ood_models.plans.benchmark import plan_benchmark
from ood_models.plans.fit import plan_fit
from ood_models.plans.saved import plan_evaluate, plan_update
from ood_models.plans.survey import plan_survey
from ood_models.plans.sweep import plan_sweep
from ood_models.plans.train import plan_train
from ood_models.plans.tune import plan_tune

PLANNERS: dict[type, Callable[..., Any]] = {
    kinds.SweepSettings: plan_sweep,
    kinds.BenchmarkSettings: plan_benchmark,
    kinds.TrainSettings: plan_train,
    kinds.TuneSettings: plan_tune,
    kinds.FitSettings: plan_fit,
    kinds.EmbedSettings: plan_survey,
    kinds.AuditSettings: plan_survey,
    kinds.EvaluateSettings: plan_evaluate,
    kinds.UpdateSettings: plan_update,
}
planned_ahead: dict[kinds.Options, Any] = {}
"""What the command line has planned. Its flow's `plan` task takes the plan from here."""


def make_plan(settings: kinds.Options, source: Source | None) -> Any:
    """The `Plan` for this kind of settings, on this workspace's storage and hardware.

    A job with no dataset starts from saved detectors, which run on this machine.
    """
    if not isinstance(settings, kinds.NetworkSettings):
        here = Environment(Hardware.here(settings.device), workspace.storage(), progress=progress)
        return PLANNERS[type(settings)](settings, here)
    find = partial(find_data, settings=settings)
    here = Environment(hardware(settings), workspace.storage(), find, progress)
    return PLANNERS[type(settings)](settings, source, here)
