"""An objective with its optimisers: one update, and the checkpoints from which it continues."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from safetensors.torch import load, save
from timm.optim import Lars, param_groups_layer_decay
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ood_models.settings.recipes import Augmentation, Decay, Recipe
from ood_models.storage.artifact import Artifact, json_bytes
from ood_models.training.augment import augment
from ood_models.training.batches import Batch
from ood_models.training.job import HISTORY, Job
from ood_models.training.objectives.base import Objective, Outputs

STATE = "state.safetensors"


def rate(step: int, steps: int, warmup: float, decay: Decay = "cosine") -> float:
    """The share of the peak learning rate: a linear rise, then the `decay`.

    That is a cosine down to 0, none, or steps to a tenth at half and at three quarters of the run.
    """
    rising = int(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    if decay == "none":
        return 1.0
    if decay == "steps":
        return 0.1 ** ((2 * step >= steps) + (4 * step >= 3 * steps))
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def parameter_groups(objective: Objective, recipe: Recipe, apart: set[int]) -> list[dict[str, Any]]:
    """The main optimiser's groups, without the ids in `apart`. AdamW spares biases and norms."""
    backbone, exempt = objective.backbone, recipe.optimizer == "adamw"
    groups = param_groups_layer_decay(
        backbone,
        recipe.weight_decay,
        getattr(backbone, "no_weight_decay", tuple)() if exempt else (),
        weight_decay_exclude_1d=exempt,
        layer_decay=recipe.layer_decay,
    )
    taken = apart | {id(each) for each in backbone.parameters()}
    undecayed = set(map(id, objective.undecayed()))
    for each in objective.parameters():
        if each.requires_grad and id(each) not in taken:
            spared = id(each) in undecayed or (exempt and each.ndim < 2)
            decay = 0.0 if spared else recipe.weight_decay
            groups.append(
                {"params": [each], "weight_decay": decay, "lr_scale": recipe.head_lr_scale}
            )
    # The optimiser launches its kernels once for each group.
    merged: dict[tuple[float, float], list[nn.Parameter]] = {}
    for group in groups:
        merged.setdefault((group["lr_scale"], group["weight_decay"]), []).extend(group["params"])
    return [{"lr_scale": s, "weight_decay": d, "params": p} for (s, d), p in merged.items()]


def main_optimizer(groups: list[dict[str, Any]], recipe: Recipe) -> torch.optim.Optimizer:
    """The recipe's optimiser. `adam` adds weight decay to the gradient, and `adamw` does not."""
    if recipe.optimizer == "lars":
        return Lars(groups, momentum=recipe.momentum, always_adapt=True)
    if recipe.optimizer != "sgd":
        kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
        return kind(groups, betas=(recipe.momentum, recipe.beta2), fused=True)
    nesterov = recipe.nesterov and recipe.momentum > 0
    sgd = torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=nesterov, fused=True)
    # Fused SGD leaves them uninitialised if float16 overflows in the first step.
    for each in (each for group in groups for each in group["params"]):
        sgd.state[each]["momentum_buffer"] = torch.zeros_like(each)
    return sgd


class Learner:
    """An objective on its device, with its optimisers and its link to any other workers."""

    def __init__(self, job: Job, objective: Objective) -> None:
        self.job, device = job, job.runtime.device
        self.objective = objective.to(device).to(memory_format=torch.channels_last)
        own = objective.own_optimizers()
        apart = {id(p) for each in own for group in each.param_groups for p in group["params"]}
        groups = parameter_groups(objective, job.recipe, apart)
        self.optimizers = [main_optimizer(groups, job.recipe), *own]
        self.scaler = torch.amp.GradScaler(device, enabled=job.runtime.precision == "float16")
        self.shared = DistributedDataParallel(objective) if job.workers > 1 else None

    def sums(self, model: nn.Module, batch: Batch, kind: Augmentation, done: float) -> Outputs:
        """Each output summed over the readable images, and their count as `images`."""
        steps, views = self.job.network.preprocessing, range(self.objective.views)
        pixels = torch.cat([augment(batch.squares, kind, steps) for _ in views])
        with self.job.runtime.autocast():
            outputs = model(
                pixels.contiguous(memory_format=torch.channels_last), batch.labels, done
            )
        sums = {name: batch.readable @ rows.float() for name, rows in outputs.items()}
        return sums | {"images": batch.readable.sum()}

    def update(self, batch: Batch, whole: int, step: int, steps: int) -> list[Outputs]:
        """One step on this worker's share of a batch of `whole` images."""
        recipe, passes = self.job.recipe, []
        share = rate(step, steps, recipe.warmup, recipe.decay)
        for group in self.optimizers[0].param_groups:
            group["lr"] = recipe.lr * group["lr_scale"] * share
        model = (self.shared or self.objective).train()
        parts = zip(*(each.tensor_split(recipe.accumulate) for each in batch), strict=True)
        for number, part in enumerate(parts, 1):
            more = number < recipe.accumulate
            with self.shared.no_sync() if self.shared and more else nullcontext():
                sums = self.sums(model, Batch(*part), recipe.augment, step / steps)
                # Workers' gradients are averaged, and their shares may differ in size.
                self.scaler.scale(sums["loss"] * self.job.workers / whole).backward()
            passes.append({name: value.detach() for name, value in sums.items()})
        for each in self.objective.resting(step):
            each.grad = None
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return passes

    def checkpoint(self, step: int, history: dict[str, Any]) -> dict[str, bytes]:
        """The files from which `restore` continues after `step`."""
        tensors = {f"model.{name}": value for name, value in self.objective.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}.{index}.{name}": value for name, value in state.items()}
        about = {"step": step, "history": history, "scaler": self.scaler.state_dict()}
        state = save({name: value.cpu().contiguous() for name, value in tensors.items()})
        return {STATE: state, HISTORY: json_bytes(about)}

    def restore(self, checkpoint: Artifact) -> tuple[int, dict[str, Any]]:
        """Load the model and the optimisers. Returns the checkpoint's step and history."""
        tensors, about = load(checkpoint.read(STATE)), checkpoint.read_json(HISTORY)

        def below(prefix: str) -> dict[str, torch.Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.objective.load_state_dict(below("model."))
        for number, optimizer in enumerate(self.optimizers):
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            state = {
                # Fused optimisers assume that moments are laid out in memory as their parameter is.
                index: {
                    name: torch.empty_like(each).copy_(value) if value.ndim else value.clone()
                    for name, value in below(f"{number}.{index}.").items()
                }
                for index, each in enumerate(parameters)
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.scaler.load_state_dict(about["scaler"])
        return about["step"], about["history"]
