"""Opening a job's MLflow runs, with the values and the images that it really uses."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any

from prefect.artifacts import create_link_artifact

from mood.infra.tracking.mlflow_runs import Input, Run, tracked
from mood.infra.workspace.terminal import record
from ood_models.data.imageset import ImageSet
from ood_models.plans.base import Plan
from ood_models.settings.names import run_name
from ood_models.storage.artifact import Artifact

PACKAGES = ("mood-ood", "torch", "timm", "numpy", "pillow", "prefect", "mlflow", "ray")
_version = cache(version)


def provenance(plan: Plan) -> dict[str, Any]:
    """The settings as they were resolved, and all else that it takes to repeat the run."""
    network, runtime, steps = plan.network, plan.hardware.runtime, plan.network.preprocessing
    own = list(dict.fromkeys(f"{spec}: {each.name}" for (spec, _), each in plan.own.items()))
    return {
        **{name: value for name, value in asdict(plan.settings).items() if value is not None},
        "backbone": network.name,
        "image_size": steps.sides,
        "pixel_range": steps.pixel_range if steps.has_own_range else (),
        "crop": steps.crop,
        "interpolation": steps.interpolation,
        "device": runtime.device,
        "precision": runtime.precision,
        "frozen_precision": runtime.effective_precision(network),  # before any training
        **({"own_networks": own} if own else {}),
        **plan.facts,
        "weights_fingerprint": network.fingerprint,
        "version.python": platform.python_version(),
        **{f"version.{package}": _version(package) for package in PACKAGES},
    }


@contextmanager
def main_run(plan: Plan, experiment: str, **params: Any) -> Iterator[Run]:
    """The job's own run. It has the flow run's name, and each links to the other."""
    with child_run(plan, run_name(plan.settings), experiment, **params) as run:
        create_link_artifact(run.url(), "MLflow run", description="MLflow run")
        record(f"MLflow run: {run.url()}")
        yield run


@contextmanager
def child_run(plan: Plan, title: str, under: Run | str, **params: Any) -> Iterator[Run]:
    """A run with the plan's values, then `params`, and its images as inputs."""
    with tracked(title, under) as run:
        values = provenance(plan) | plan.chosen | params
        run.log({name: value for name, value in values.items() if value not in ((), [], "", None)})
        inputs = (_input(*each) for each in plan.inputs())
        run.log_inputs(each for each in inputs if each.images)
        yield run


@lru_cache(maxsize=32)
def _input(name: str, purpose: str, listed: Artifact) -> Input:
    images = ImageSet.load(listed)
    folders = {os.path.dirname(images.files[n]) for n in set(images.sources)}  # noqa: PTH120
    folder = os.path.commonpath(folders) if folders else ""
    return Input(name, purpose, images.fingerprint, len(images), folder)
