"""The training loop. Each of a job's workers runs it, in a process group if there are several."""

import math
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import distributed

from ood_models.batching import batched_indices
from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError
from ood_models.storage.artifact import json_bytes
from ood_models.training.batches import Batches, Order
from ood_models.training.job import HISTORY, Job
from ood_models.training.learner import Learner, rate
from ood_models.training.objectives.base import Outputs

POINTS = 500  # on a loss curve; the device is waited for only at these
SECONDS_BETWEEN_REPORTS = 1.0


def train(job: Job) -> None:
    """Run `job`, from its last checkpoint if it has one, and write `job.result`.

    Random draws are seeded by the step, so a run that continues is the run that never stopped.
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
    stop = min(steps, (job.stop_after or recipe.epochs) * order.steps_per_epoch)
    start, history = learner.restore(stop)
    history = history or {"points": [], "unreadable": {}}
    history |= {"steps": stop, "continued_from": start}
    saved = reported = time.monotonic()
    passes: list[Outputs] = []

    shares = (rows[rank :: job.workers] for rows in order.rows(start, stop))
    for step, batch in enumerate(batches.of(shares), start):
        _seed(job.seed, rank, step + 1)
        passes += learner.update(batch, order.batch, step, steps)
        taken = step + 1
        epoch_over = taken % order.steps_per_epoch == 0
        if epoch_over or taken % math.ceil(steps / POINTS) == 0:
            point = _figures(learner, passes) | {"lr": recipe.lr * rate(step, steps, recipe.warmup)}
            passes.clear()
            if epoch_over:
                point |= _evaluate(learner, held_out, rank, step / steps)
                history["unreadable"] |= _gathered(batches.unreadable | held_out.unreadable, job)
            if not all(map(math.isfinite, point.values())):
                raise UserError(
                    f"The loss stopped being finite by step {taken} of {steps}. Lower --lr from "
                    f"{recipe.lr:g}, or pass --precision float32."
                )
            history["points"].append({"step": taken, **point})
            if rank == 0 and time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                (job.work / "history").write({HISTORY: json_bytes(history)})
                reported = time.monotonic()
        if rank == 0 and (time.monotonic() - saved > job.save_every or (taken == stop < steps)):
            learner.save(taken, history)
            saved = time.monotonic()

    if rank == 0:
        seen = job.network.seen() | set(images.digests)
        learner.objective.save(job.result, seen, {HISTORY: json_bytes(history)})
        if not job.pauses:
            job.work.delete()


def _seed(*keys: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


def _evaluate(learner: Learner, held_out: Batches, rank: int, done: float) -> dict[str, float]:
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
    if job.workers == 1:
        return found
    everyone: list[Any] = [None] * job.workers
    distributed.all_gather_object(everyone, found)
    return {name: why for each in everyone for name, why in each.items()}
