"""The training loop under Ray Train's TorchTrainer. This runs inside the cluster."""

import os
import uuid
from concurrent.futures import CancelledError
from datetime import timedelta
from functools import partial
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import ray
import torch
from ray.train import (
    Checkpoint,
    CheckpointConfig,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    UserCallback,
)
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend
from torch import distributed

from mood.infra.cluster import messages
from mood.infra.cluster.ray_driver import Report
from mood.infra.cluster.ray_tasks import cpus_per_worker, wait_for
from mood.infra.services.process import LOOPBACK_INTERFACE
from ood_models.errors import UserError
from ood_models.storage.artifact import Artifact
from ood_models.training.job import Job
from ood_models.training.loop import train

RESTARTS = 3


class _Config(TorchConfig):
    """Selects `_Backend`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(_TorchBackend):
    """Workers on one machine meet through a file. Ray's TCP store listens on every interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        count = len(worker_group)
        if count == 1:
            return
        if len(set(worker_group.execute(lambda: ray.get_runtime_context().get_node_id()))) > 1:
            super().on_start(worker_group, backend_config)
            return
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        file, timeout = worker_group.execute_single(0, _private_file), backend_config.timeout_s
        ray.get(
            [
                worker_group.execute_single_async(rank, _join, backend, file, rank, count, timeout)
                for rank in range(count)
            ]
        )


def _private_file() -> str:
    """A file for the workers to meet through. PyTorch removes it when the last one leaves."""
    with NamedTemporaryFile(prefix="mood-rendezvous-", delete=False) as file:
        return file.name


def _join(backend: str, file: str, rank: int, count: int, timeout: float) -> None:
    """Join the process group, on loopback."""
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE, NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    distributed.init_process_group(
        backend,
        store=distributed.FileStore(file, count),
        rank=rank,
        world_size=count,
        timeout=timedelta(seconds=timeout),
    )


class _SendProgress(UserCallback):
    """Passes on what the workers report, with all the curves' points so far."""

    def __init__(self, send: Report) -> None:
        self.send = send
        self.points: dict[int, Any] = {}

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any
    ) -> None:
        self.points |= {point["step"]: point for point in metrics[0]["points"]}
        self.send(metrics[0] | {"points": list(self.points.values())})


def fit(request: tuple[Job, int, float], report: Report) -> None:
    """Train one job. The request also has `run_trainer`'s `at_once` and `wait`."""
    run_trainer(*request, report)


def run_trainer(
    job: Job, at_once: int, wait: float, report: Report, stop: Artifact | None = None
) -> None:
    """Run the job on workers that leave room for `at_once` such jobs, once there are enough.

    They end early if `stop` is written. Ray keeps the checkpoints in the job's folder. Each attempt
    has its own name, since Ray's record of an earlier one may be cut short, or another release's.
    """
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")  # Reports wait for this poll.
    gpu = job.runtime.device == "cuda"
    wait_for("GPU" if gpu else "CPU", job.workers, wait)
    cpus, (filesystem, path) = (
        cpus_per_worker(gpu, job.workers * at_once),
        job.work.filesystem_and_path(),
    )
    with messages.scratch(job.train.store) as mistake:
        TorchTrainer(
            partial(_train_on_worker, job, max(cpus, 1), mistake, stop),
            torch_config=_Config(),
            scaling_config=ScalingConfig(
                num_workers=job.workers,
                use_gpu=gpu,
                resources_per_worker={"CPU": cpus} | ({"GPU": 1} if gpu else {}),
            ),
            run_config=RunConfig(
                name=f"mood-{job.key}-{uuid.uuid4().hex[:8]}",
                storage_path=path,
                storage_filesystem=filesystem,
                failure_config=FailureConfig(RESTARTS),
                checkpoint_config=CheckpointConfig(num_to_keep=1),
                callbacks=[_SendProgress(report)],  # type: ignore[list-item]
            ),
        ).fit()
        if message := messages.received(mistake):
            raise UserError(message)
    if job.result.exists():
        job.work.delete()


def _train_on_worker(job: Job, threads: int, mistake: Artifact, stop: Artifact | None) -> None:
    """The function that Ray Train runs on each worker, and runs again after a failure."""
    torch.set_num_threads(threads)
    last = ray.train.get_checkpoint()
    try:
        train(job, partial(_report, stop), last and job.work / "/".join(last.path.split("/")[-2:]))
    except CancelledError:
        return
    except UserError as error:  # If it were raised, Ray would try again.
        messages.send(mistake, str(error))


def _report(stop: Artifact | None, metrics: dict[str, Any], files: dict[str, bytes] | None) -> None:
    """The loop's `Report`: hand the metrics and any checkpoint to Ray Train."""
    with TemporaryDirectory() as folder:
        Artifact.at(folder).write(files or {})
        checkpoint = Checkpoint.from_directory(folder) if files else None
        ray.train.report(metrics, checkpoint, checkpoint_dir_name=f"{metrics['step']:012}")
    if stop and broadcast_from_rank_zero(stop.exists()):
        raise CancelledError
