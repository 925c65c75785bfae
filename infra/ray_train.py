"""The training loop under Ray Train's TorchTrainer. This runs inside the cluster."""

from collections.abc import Callable
from functools import partial

import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from mood.infra import calls
from mood.infra.ray_driver import Report
from mood.infra.ray_work import cpus_each, wait_for
from ood_models.errors import UserError
from ood_models.store import Artifact
from ood_models.training.job import Job
from ood_models.training.loop import train

RESTARTS = 3


class _Alone(TorchConfig):
    """No process group for a lone worker: its rendezvous would listen on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend


def fit(request: tuple[Job, int, float], report: Report) -> None:
    job, at_once, patience = request
    on_workers(train, job, at_once, patience)


def on_workers(work: Callable[[Job], None], job: Job, at_once: int, patience: float) -> None:
    """Run `work(job)` on the job's workers, sized so that `at_once` such jobs fit.

    The loop keeps its checkpoints in the store under the job's key, so Ray's own run has a new
    name each time, and can never hand back an old result.
    """
    gpu = job.runtime.device == "cuda"
    wait_for("GPU" if gpu else "CPU", job.workers, patience)
    cpus = cpus_each(gpu, job.workers * at_once)
    with calls.scratch(job.train.store) as scratch:
        filesystem, path = scratch.native()
        TorchTrainer(
            partial(_work, work, job, max(cpus, 1), scratch / "mistake"),
            torch_config=TorchConfig() if job.workers > 1 else _Alone(),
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
        if mistake := calls.received(scratch / "mistake"):
            raise UserError(mistake)


def _work(work: Callable[[Job], None], job: Job, threads: int, mistake: Artifact) -> None:
    torch.set_num_threads(threads)
    try:
        work(job)
    except UserError as error:  # If it were raised, Ray would try again.
        calls.send(mistake, str(error))
