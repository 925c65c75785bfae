"""What Ray drivers are asked to do, but for training. Each runs inside the cluster."""

import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import ray
import torch
from ray.autoscaler.sdk import request_resources
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from threadpoolctl import threadpool_limits

from mood.infra.cluster.ray_driver import Report, unseen
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError
from ood_models.evaluation.fitting import FeatureSet, Fitting
from ood_models.features.extraction import feature_cache
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Hardware, choose_runtime
from ood_models.storage.artifact import Artifact

SHARD_ROWS = {"cpu": 256, "cuda": 8192}
CPUS_FOR_A_GPU = 8  # for decoding


def wait_for(kind: str, count: int, seconds: float) -> None:
    """Until the cluster has `count` of `kind`, which an autoscaler gets `seconds` to add."""
    if ray.cluster_resources().get(kind, 0) >= count:
        return
    deadline = time.monotonic() + seconds
    request_resources(bundles=[{kind: 1}] * count)
    try:
        while (has := ray.cluster_resources().get(kind, 0)) < count:
            if time.monotonic() > deadline:
                raise UserError(
                    f"This needs {count} {kind}s, and after {seconds:g} s the cluster has "
                    f"{has:g}. Ask for fewer, or raise MOOD_RAY_WAIT."
                )
            time.sleep(1)
    finally:
        request_resources(bundles=[])


def cpus_per_worker(gpu: bool, at_once: int) -> int:
    """An even share of the CPUs for one of `at_once` workers, which still fits on a node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpu:
        shares = [node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")]
        return int(min([*shares, CPUS_FOR_A_GPU]))
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU")]
    fits = (n for n in range(max(sizes), 0, -1) if sum(size // n for size in sizes) >= at_once)
    return next(fits, 1)


def probe(request: tuple[Artifact, str, str, float], report: Report) -> Hardware:
    """Make sure that every node sees the marker, and let a worker choose device and precision."""
    marker, device, precision, autoscaler_wait = request
    wait_for("GPU" if device == "cuda" else "CPU", 1, autoscaler_wait)
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        exists = ray.remote(_sees).options(num_cpus=0, scheduling_strategy=there)
        if not ray.get(exists.remote(marker)):
            raise unseen(f"Ray node {node['NodeManagerAddress']}", marker.store)
    has = ray.cluster_resources()
    gpus = int(has.get("GPU", 0)) if device in ("auto", "cuda") else 0
    choose: Any = ray.remote(num_cpus=0 if gpus else 1, num_gpus=min(gpus, 1))(choose_runtime)
    runtime = ray.get(choose.remote(device, precision))
    return Hardware(runtime, int(has.get("CPU", 0)), gpus, local=False)


def memory(request: str, report: Report) -> list[int]:
    """The bytes that Ray offers on each node that has the resource `request`."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [int(node.get("memory", 0)) for node in nodes if node.get(request)]


def _sees(marker: Artifact) -> bool:
    try:
        return marker.exists()
    except OSError:
        return False


def extract(request: list[FeatureSet], report: Report) -> None:
    """One task writes one shard, named by its images, so a repeated task writes the same one."""
    device = request[0].runtime.device
    gpu = device == "cuda"
    cpus = cpus_per_worker(gpu, 1) if gpu else 1
    # max_calls=0 keeps a GPU's worker, and so its model, from one task to the next.
    shard = ray.remote(num_cpus=cpus, num_gpus=int(gpu), max_calls=0, max_retries=5)(_extract_shard)
    tasks = []
    for each in request:
        count, size = len(ImageSet.load(each.images)), SHARD_ROWS.get(device, 256)
        tasks += [shard.remote(each, start, size, max(cpus, 1)) for start in range(0, count, size)]
    done = 0
    for finished in _as_finished(tasks):
        report(done := done + ray.get(finished))


def _extract_shard(wanted: FeatureSet, start: int, size: int, threads: int) -> int:
    torch.set_num_threads(threads)
    images, encoder = _prepared(wanted)
    images = images.take(np.arange(start, min(start + size, len(images))))
    cache = feature_cache(wanted.images.store, wanted.networks[0], wanted.runtime)
    cache.add(images.digests.tolist(), list(encoder.embed(images.verified())))
    return len(images)


@lru_cache(maxsize=1)
def _prepared(wanted: FeatureSet) -> tuple[ImageSet, Encoder]:
    return ImageSet.load(wanted.images), Encoder(wanted.networks[0], wanted.runtime)


def score(request: tuple[list[Fitting], dict[str, FeatureSet]], report: Report) -> None:
    """A fitting that fails here is left to its own subflow, which names the cause."""
    fittings, tests = request
    one = ray.remote(num_cpus=1, max_retries=5)(_score)
    for done, _ in enumerate(_as_finished([one.remote(each, tests) for each in fittings]), 1):
        report(done)


def _score(fitting: Fitting, tests: dict[str, FeatureSet]) -> None:
    with threadpool_limits(1):
        fitting.score(tests)


def _as_finished(tasks: list[Any]) -> Iterator[Any]:
    while tasks:
        finished, tasks = ray.wait(tasks)
        yield from finished
