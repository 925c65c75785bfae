"""Get the data, plan the job against it, and split a class's images."""

from dataclasses import replace
from typing import Any

from mood.infra.workspace.locations import find_data
from mood.tasks.planner import make_plan, planned_ahead
from mood.tasks.step import step
from ood_models.data.datasets import Source
from ood_models.data.imageset import ImageSet
from ood_models.data.split import hold_out
from ood_models.features.references import ImageLists
from ood_models.plans.sweep import SweepPlan
from ood_models.settings import NetworkSettings, Options


@step
def download(settings: NetworkSettings) -> Source:
    """Find the dataset's files, downloading a built-in one that is not there yet."""
    return find_data(settings.dataset, settings)


@step
def plan_job(settings: Options, source: Source | None = None) -> Any:
    """The `Plan` for these settings: the job checked against its data, with its images listed."""
    return planned_ahead.pop(settings, None) or make_plan(settings, source)


@step
def split_class(plan: SweepPlan, name: str, seed: int) -> ImageLists:
    """The sweep's images, with one class's to train on and a tenth of them held out."""
    lists = plan.images_of(name)
    images, store = ImageSet.load(lists.train).only([name]), lists.train.store
    train, held_out = hold_out(images, seed, plan.settings.tpr, plan.starts[seed].seen())
    return replace(lists, train=train.save(store), held_out=held_out.save(store))
