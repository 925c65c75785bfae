"""A training stage: found in the store, or run by Ray Train while its curves go to MLflow."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

from prefect import task
from rich.filesize import decimal

from mood.infra import workspace
from mood.infra.cluster import remote
from mood.infra.cluster.hardware import autoscaler_wait, free_memory
from mood.infra.tracking.mlflow_runs import Run
from mood.infra.workspace.terminal import notify, progress
from mood.tasks.options import ONCE
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import pack
from ood_models.inference.runtime import Hardware
from ood_models.networks.network import Network
from ood_models.progress import Advance
from ood_models.settings import TrainingSettings
from ood_models.settings.recipes import Recipe
from ood_models.storage.artifact import Artifact
from ood_models.training.footprint import worker_bytes
from ood_models.training.job import Job

CPU_JOBS_ON_ONE_MACHINE = 4
RAY_BYTES_A_JOB = 1200 << 20  # Its driver and its controller each load PyTorch too.


@dataclass(frozen=True)
class Trainer:
    """How this run's networks are trained."""

    hardware: Hardware
    workers: int
    save_every: float

    @classmethod
    def of(cls, settings: TrainingSettings, hardware: Hardware) -> Self:
        return cls(hardware, hardware.workers(settings.workers), settings.save_every)

    def at_once(self, jobs: int, kinds: Sequence[tuple[Recipe, Network]] = ()) -> int:
        """How many of `jobs` train side by side, as the devices and the memory allow.

        `kinds` are the recipes and networks among them. Any may meet, so the largest counts.
        """
        fits = min(jobs, self.hardware.devices // self.workers)
        device = self.hardware.runtime.device
        if self.hardware.local and device == "cpu":
            fits = min(fits, CPU_JOBS_ON_ONE_MACHINE)
        if fits > 1 and kinds:
            distinct = [kind for at, kind in enumerate(kinds) if kind not in kinds[:at]]
            worker = max(worker_bytes(*kind, self.workers, device) for kind in distinct)
            need = worker + RAY_BYTES_A_JOB // self.workers
            room = sum(free // need for free in free_memory(self.hardware)) // self.workers
            if room < fits:
                size = decimal(need * self.workers)
                notify(f"Training {max(room, 1)} at a time, as each needs about {size} of memory")
                fits = room
        return max(1, fits)

    def job(
        self,
        recipe: Recipe,
        network: Network,
        images: tuple[Artifact, Artifact],
        seed: int,
        tokenizer: Artifact | None = None,
    ) -> Job:
        store, (train, held_out) = workspace.storage(), map(ImageSet.load, images)
        if not self.hardware.local:
            network, train, held_out = (
                network.copied_to(store),
                pack(train, store),
                pack(held_out, store),
            )
        runtime = self.hardware.runtime
        job = Job.of(
            recipe, network, train, held_out, store, runtime, seed, self.workers, tokenizer
        )
        return replace(job, save_every=self.save_every)


@task(task_run_name="{name}", **ONCE)
def train_stage(name: str, job: Job, run: Run, at_once: int = 1) -> Artifact:
    """Returns the trained network or tokenizer. `at_once` jobs share the hardware."""
    with workspace.lock(job.key), ExitStack() as stack:
        follower = Follower(name, job, run, stack)
        if cached := job.result.exists():
            notify(f"{name} was already trained")
        else:
            remote.call(
                "mood.infra.cluster.ray_train:fit", (job, at_once, autoscaler_wait()), follower.look
            )
        follower.look(None, quiet=cached)
    return job.result


class Follower:
    """Passes a job's new history on to MLflow and the progress bar."""

    def __init__(self, name: str, job: Job, run: Run, stack: ExitStack) -> None:
        self.name, self.job, self.run, self.stack = name, job, run, stack
        self.step = 0
        self._advance: Advance | None = None

    def look(self, status: Any, quiet: bool = False) -> None:
        history = self.job.history()
        points = [p for p in history["points"] if p["step"] > self.step] if history else []
        if not history or not points:
            return
        self.run.log_curves(points)
        if not quiet and not self._advance:
            if start := history["continued_from"]:
                notify(f"{self.name} continues from step {start:,} of {history['steps']:,}")
            self.step = max(self.step, start)
            bar = progress(f"Training {self.name}", history["steps"] - self.step)
            self._advance = self.stack.enter_context(bar)
        if self._advance:
            self._advance(points[-1]["step"] - self.step)
        self.step = points[-1]["step"]
