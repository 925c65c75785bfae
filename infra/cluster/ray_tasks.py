"""Probing, extraction and scoring as Ray tasks. This runs inside the cluster."""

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
from ood_models.batching import batched_indices
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError
from ood_models.evaluation.fitting import Fitting
from ood_models.features.extraction import feature_cache, write_shards
from ood_models.features.references import FeatureSet
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Hardware, choose_runtime
from ood_models.storage.artifact import Artifact

SHARD_ROWS = {"cpu": 256, "cuda": 8192}
CPUS_FOR_A_GPU = 8  # for decoding


def wait_for(kind: str, count: int, seconds: float) -> None:
    """Wait for the cluster to have `count` of `kind`, which an autoscaler gets `seconds` to add."""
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


def extract(request: tuple[list[FeatureSet], tuple[str, ...]], report: Report) -> None:
    """Cache those readouts of the sets. Each Ray task writes a shard, the same one if repeated."""
    sets, readouts = request
    device = sets[0].runtime.device
    gpu = device == "cuda"
    cpus = cpus_per_worker(gpu, 1) if gpu else 1
    # max_calls=0 keeps a GPU's worker, and so its model, from one task to the next.
    shard = ray.remote(num_cpus=cpus, num_gpus=int(gpu), max_calls=0, max_retries=5)(_extract_shard)
    tasks = [
        shard.remote(each, readouts, rows, max(cpus, 1))
        for each in sets
        for rows in batched_indices(len(ImageSet.load(each.images)), SHARD_ROWS.get(device, 256))
    ]
    done = 0
    for finished in _as_finished(tasks):
        report(done := done + ray.get(finished))


def _extract_shard(
    of: FeatureSet, readouts: tuple[str, ...], rows: np.ndarray, threads: int
) -> int:
    torch.set_num_threads(threads)
    images, encoder = _prepared(of, readouts)
    images = images.take(rows)
    caches = [feature_cache(of.images.store, of.networks[0], of.runtime, each) for each in readouts]
    write_shards(caches, dict(zip(images.digests, encoder.read(images.verified()), strict=True)))
    return len(images)


@lru_cache(maxsize=1)
def _prepared(of: FeatureSet, readouts: tuple[str, ...]) -> tuple[ImageSet, Encoder]:
    """The list and the model, which a worker keeps between shards."""
    return ImageSet.load(of.images), Encoder(of.networks[0], of.runtime, readouts=readouts)


def score(request: list[Fitting], report: Report) -> None:
    """Fit, calibrate and score each. One that fails is left to its subflow, which says why."""
    one = ray.remote(num_cpus=1, max_retries=5)(_score)
    for done, _ in enumerate(_as_finished(list(map(one.remote, request))), 1):
        report(done)


def _score(fitting: Fitting) -> None:
    with threadpool_limits(1):
        fitting.score(fitting.calibrate())


def _as_finished(tasks: list[Any]) -> Iterator[Any]:
    while tasks:
        finished, tasks = ray.wait(tasks)
        yield from finished
