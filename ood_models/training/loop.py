"""The training loop. Each of a job's workers runs it, in a process group if there are several."""

import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import distributed

from ood_models.batching import batched_indices
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError
from ood_models.storage.artifact import Artifact, json_bytes
from ood_models.training.batches import Batches, Order
from ood_models.training.job import HISTORY, Job
from ood_models.training.learner import Learner, rate
from ood_models.training.objectives.base import Outputs
from ood_models.training.validation import rungs

POINTS = 500  # on a loss curve; the device is waited for only at these
SECONDS_BETWEEN_REPORTS = 1.0
Report = Callable[[dict[str, Any], dict[str, bytes] | None], None]
"""Takes the latest metrics, with the curves' new `points`, and any checkpoint's files."""


def train(job: Job, report: Report | None = None, checkpoint: Artifact | None = None) -> None:
    """Run `job` from `checkpoint`, or from its last stored one, and write `job.result`.

    Every worker calls `report` at the same steps. Without one, checkpoints go straight to the
    store. Random draws are seeded by the step, so a continued run ends with the same weights.
    """
    rank = distributed.get_rank() if job.workers > 1 else 0
    recipe, images = job.recipe, ImageSet.load(job.train)
    learner = Learner(job, job.objective(images.classes))
    batches, held_out = (
        Batches(each, job.network.preprocessing, job.runtime.device)
        for each in (images, ImageSet.load(job.held_out))
    )
    order = Order(len(images), recipe.batch_size, job.seed)
    steps = recipe.epochs * order.steps_per_epoch
    history: dict[str, Any] = {"points": [], "unreadable": {}}
    checkpoint = checkpoint or job.last_checkpoint()
    start, history = learner.restore(checkpoint) if checkpoint else (0, history)
    history |= {"steps": steps, "continued_from": start}
    points, sent = history["points"], 0
    saved = reported = time.monotonic()
    began = saved - history.get("seconds", 0)
    # On the CPU, so that agreeing on the time at every step never waits for a GPU.
    group = distributed.new_group(backend="gloo") if job.workers > 1 else None
    passes: list[Outputs] = []

    shares = (rows[rank :: job.workers] for rows in order.rows(start, steps))
    for step, batch in enumerate(batches.of(shares), start):
        _seed(job.seed, rank, taken := step + 1)
        passes += learner.update(batch, order.batch, step, steps)
        epoch, into_epoch = divmod(taken, order.steps_per_epoch)
        judged = bool(job.validation and not into_epoch and epoch in rungs(recipe))
        if not into_epoch or taken % math.ceil(steps / POINTS) == 0:
            lr = recipe.lr * rate(step, steps, recipe.warmup, recipe.decay)
            point = _figures(learner, passes) | {"lr": lr}
            passes.clear()
            if not into_epoch:
                point |= _evaluate(learner, held_out, rank, step / steps)
                history["unreadable"] |= _gathered(batches.unreadable | held_out.unreadable, job)
            if not all(map(math.isfinite, point.values())):
                raise UserError(
                    f"The loss stopped being finite by step {taken} of {steps}. Lower --lr from "
                    f"{recipe.lr:g}, or pass --precision float32."
                )
            if job.validation and judged and rank == 0:
                auroc = job.validation.auroc(learner.objective, held_out.images, job.runtime)
                point |= {"epoch": epoch, "auroc": auroc}
            points.append({"step": taken, **point})
        history["seconds"] = (now := time.monotonic()) - began
        if taken == steps and rank == 0:
            seen = job.network.seen() | set(images.digests)
            learner.objective.save(job.result, seen, {HISTORY: json_bytes(history)})
        due = [judged or now - saved > job.save_every, now - reported > SECONDS_BETWEEN_REPORTS]
        saves, reports = _agreed(due, group)
        if saves or reports or taken == steps:
            files = (
                learner.checkpoint(taken, history)
                if saves and rank == 0 and taken < steps
                else None
            )
            progress = {"step": taken, "steps": steps, "start": start, "points": points[sent:]}
            (report or partial(_store_checkpoint, job))((points or [{}])[-1] | progress, files)
            sent, reported = len(points), time.monotonic()
            saved = reported if saves else saved
    if rank == 0 and not report:
        job.work.delete()


def _agreed(flags: list[bool], group: Any) -> list[bool]:
    """The first worker's flags, on every worker, since their clocks differ."""
    if group is None:
        return flags
    distributed.broadcast(shared := torch.tensor(flags), 0, group)
    return shared.tolist()


def _store_checkpoint(job: Job, metrics: dict[str, Any], files: dict[str, bytes] | None) -> None:
    """The `Report` for training without Ray. Older checkpoints go once the new one is whole."""
    if files:
        older = (folder := job.work / "checkpoints").children()
        (latest := folder / f"{metrics['step']:012}").write(files)
        for each in set(older) - {latest}:
            each.delete()


def _seed(*keys: int) -> None:
    """Seed PyTorch from several numbers."""
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


def _evaluate(learner: Learner, held_out: Batches, rank: int, done: float) -> dict[str, float]:
    """The objective's figures on the held-out images, without augmentation."""
    job, model = learner.job, learner.objective.eval()
    _seed(job.seed, rank, 0)  # The same masks every epoch.
    size = max(job.recipe.batch_size // job.recipe.accumulate, job.workers)
    parts = batched_indices(len(held_out.images), size)
    shares = [share for rows in parts if len(share := rows[rank :: job.workers])]
    with torch.no_grad():
        passes = [learner.sums(model, b, "none", done) for b in held_out.of(shares or parts[:1])]
    if not shares:  # Fewer images than workers: this one adds zeros.
        passes = [{name: 0 * value for name, value in passes[0].items()}]
    return {f"held_out_{name}": value for name, value in _figures(learner, passes).items()}


def _figures(learner: Learner, passes: Iterable[Outputs]) -> dict[str, float]:
    """Means over the images of every pass on every worker."""
    listed = list(passes)
    sums = {name: torch.stack([each[name] for each in listed]).sum(0) for name in listed[0]}
    if learner.job.workers > 1:
        for value in sums.values():
            distributed.all_reduce(value)
    images = sums.pop("images").clamp(min=1)
    return learner.objective.figures({name: value / images for name, value in sums.items()})


def _gathered(found: dict[str, str], job: Job) -> dict[str, str]:
    """The union of every worker's dictionary."""
    if job.workers == 1:
        return found
    everyone: list[Any] = [None] * job.workers
    distributed.all_gather_object(everyone, found)
    return {name: why for each in everyone for name, why in each.items()}
