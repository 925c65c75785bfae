"""Get the data, check the job against it, and list its images in the store."""

from dataclasses import dataclass
from typing import Any

from prefect import task

from mood.infra import workspace
from mood.infra.terminal import progress
from ood_models.data.datasets import Source, locate
from ood_models.networks.network import Network
from ood_models.networks.runtime import Runtime
from ood_models.plans import plan_sweep
from ood_models.settings import SweepSettings
from ood_models.store import Artifact

LABEL_LEAK = (
    "Label leak: this backbone was trained with ImageNet's labels, which include these classes. "
    "The result overstates what it can do on unseen ones."
)


@dataclass(frozen=True)
class SweepInputs:
    train: Artifact
    test: Artifact
    classes: tuple[str, ...]
    network: Network
    runtime: Runtime
    facts: dict[str, Any]
    notes: list[str]


@task
def download(dataset: str, imagenet: str | None) -> Source:
    return locate(dataset, workspace.folder("datasets"), imagenet, progress)


@task
def prepare_sweep(settings: SweepSettings, source: Source) -> SweepInputs:
    plan = plan_sweep(settings, source, progress)
    train, test, store = plan.data.train, plan.data.test, workspace.storage()
    with progress(f"Reading {len(train):,} training and {len(test):,} test images", None):
        seen = len(set(test.digests) & set(train.digests))
    notes = [LABEL_LEAK] if plan.label_leak else []
    if seen:
        notes.append(f"{seen:,} test images are also training images, which flatters the result.")
    facts = {
        "superclasses": plan.data.superclasses,
        "label_leak": plan.label_leak,
        "train_images": len(train),
        "test_images": len(test),
        "train_fingerprint": train.fingerprint,
        "test_fingerprint": test.fingerprint,
    }
    return SweepInputs(
        train.save(store), test.save(store), plan.classes, plan.network, plan.runtime, facts, notes
    )
