"""The training loop under Ray Train's TorchTrainer. This runs inside the cluster."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Any

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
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
    """PyTorch removes it when the last worker leaves."""
    with NamedTemporaryFile(prefix="mood-rendezvous-", delete=False) as file:
        return file.name


def _join(backend: str, file: str, rank: int, count: int, timeout: float) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE, NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    distributed.init_process_group(
        backend,
        store=distributed.FileStore(file, count),
        rank=rank,
        world_size=count,
        timeout=timedelta(seconds=timeout),
    )


def fit(request: tuple[Job, int, float], report: Report) -> None:
    job, at_once, autoscaler_wait = request
    on_workers(train, job, at_once, autoscaler_wait)


def on_workers(work: Callable[[Job], None], job: Job, at_once: int, autoscaler_wait: float) -> None:
    """Run `work(job)` on the job's workers, sized so that `at_once` such jobs fit.

    The loop keeps its checkpoints in the store under the job's key, so Ray's own run has a new
    name each time, and can never hand back an old result.
    """
    gpu = job.runtime.device == "cuda"
    wait_for("GPU" if gpu else "CPU", job.workers, autoscaler_wait)
    cpus = cpus_per_worker(gpu, job.workers * at_once)
    with messages.scratch(job.train.store) as scratch:
        filesystem, path = scratch.native()
        TorchTrainer(
            partial(_work, work, job, max(cpus, 1), scratch / "mistake"),
            torch_config=_Config(),
            scaling_config=ScalingConfig(
                num_workers=job.workers,
                use_gpu=gpu,
                resources_per_worker={"CPU": cpus} | ({"GPU": 1} if gpu else {}),
            ),
            run_config=RunConfig(
                name=f"mood-{job.key}",
                storage_path=path,
                storage_filesystem=filesystem,
                failure_config=FailureConfig(RESTARTS),
            ),
        ).fit()
        if mistake := messages.received(scratch / "mistake"):
            raise UserError(mistake)


def _work(work: Callable[[Job], None], job: Job, threads: int, mistake: Artifact) -> None:
    torch.set_num_threads(threads)
    try:
        work(job)
    except UserError as error:  # If it were raised, Ray would try again.
        messages.send(mistake, str(error))
