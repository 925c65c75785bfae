"""A training stage: found in the store, or run by Ray Train while its curves go to MLflow."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from rich.filesize import decimal

from mood.infra import workspace
from mood.infra.cluster import remote
from mood.infra.cluster.hardware import autoscaler_wait, free_memory
from mood.infra.tracking.mlflow_runs import Run
from mood.infra.workspace.terminal import notify, progress
from mood.tasks.step import step_once
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import pack
from ood_models.features.references import ImageLists
from ood_models.networks.network import Network
from ood_models.networks.resolve import random_network
from ood_models.plans.base import Plan
from ood_models.progress import Advance
from ood_models.settings import TrainingSettings
from ood_models.settings.recipes import Recipe
from ood_models.storage.artifact import Artifact
from ood_models.training.footprint import worker_bytes
from ood_models.training.job import Job

CPU_JOBS_ON_ONE_MACHINE = 4
RAY_BYTES_A_JOB = 1200 << 20  # Its driver and its controller each load PyTorch too.


def jobs_at_once(plan: Plan, jobs: int, recipes: Mapping[str, Recipe]) -> int:
    """How many of `jobs` train at once, as the devices and the largest recipe's memory allow."""
    hardware, workers, device = plan.hardware, plan.workers, plan.hardware.runtime.device
    fits = min(jobs, hardware.devices // workers)
    if hardware.local and device == "cpu":
        fits = min(fits, CPU_JOBS_ON_ONE_MACHINE)
    if fits > 1:
        own = {spec: network for (spec, _), network in plan.own.items()}
        worker = max(
            worker_bytes(recipe, own.get(spec, plan.network), workers, device)
            for spec, recipe in recipes.items()
        )
        need = worker + RAY_BYTES_A_JOB // workers
        room = sum(free // need for free in free_memory(hardware)) // workers
        if room < fits:
            size, fits = decimal(need * workers), room
            notify(f"Training {max(room, 1)} at a time, as each needs about {size} of memory")
    return max(1, fits)


@dataclass(frozen=True)
class Stage:
    """What to train. The `start` and the `tokenizer` may be earlier stages' results."""

    recipe: Recipe
    start: Network | Artifact
    images: ImageLists
    seed: int
    tokenizer: Artifact | None = None

    def job(self, plan: Plan[TrainingSettings]) -> Job:
        """The job, with its weights and images copied to where any cluster can read them."""
        store, start, lists = (
            workspace.storage(),
            self.start,
            (self.images.train, self.images.held_out),
        )
        network = start if isinstance(start, Network) else Network.load(start)
        if self.recipe.replica and network is start and getattr(plan.settings, "arch", None):
            network = random_network(network, self.recipe.seed(self.seed), store)
        train, held_out = (ImageSet.load(each) for each in lists if each)
        if not plan.hardware.local:
            network, train, held_out = (
                network.copied_to(store),
                pack(train, store),
                pack(held_out, store),
            )
        where = store, plan.hardware.runtime, self.seed, plan.workers
        job = Job.of(self.recipe, network, train, held_out, *where, self.tokenizer)
        return replace(job, save_every=plan.settings.save_every)


@step_once
def train_network(
    title: str, plan: Plan[TrainingSettings], stage: Stage, run: Run, at_once: int, prefix: str = ""
) -> Artifact:
    """Train a stage as one of `at_once`, and return where its result is.

    Its curves go to `run`, with `prefix` before their names.
    """
    job = stage.job(plan)
    logged = shown = 0
    advance: Advance | None = None

    def log(points: list[dict[str, Any]]) -> None:
        nonlocal logged
        new = [point for point in points if point["step"] > logged]
        run.log_curves([{k if k == "step" else prefix + k: p[k] for k in p} for p in new])
        logged = new[-1]["step"] if new else logged

    def follow(status: dict[str, Any] | None) -> None:
        nonlocal shown, advance
        if not status or status["step"] <= shown:
            return
        if not advance:
            if shown := status["start"]:
                notify(f"{title} continues from step {shown:,} of {status['steps']:,}")
            advance = stack.enter_context(progress(f"Training {title}", status["steps"] - shown))
        advance(status["step"] - shown)
        shown = status["step"]
        log(status["points"])

    with workspace.lock(job.key), ExitStack() as stack:
        if job.result.exists():
            notify(f"{title} was already trained")
        else:
            remote.call(
                "mood.infra.cluster.ray_train:fit", (job, at_once, autoscaler_wait()), follow
            )
    log(job.points())
    run.log(tags={f"{prefix}result": job.result.location()})
    return job.result
