"""An objective with its optimisers: one update, and the checkpoints from which it continues."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from safetensors.torch import load, save
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ood_models.settings.recipes import Augmentation, Recipe
from ood_models.storage.artifact import Artifact, json_bytes
from ood_models.training.augment import augment
from ood_models.training.batches import Batch
from ood_models.training.job import HISTORY, Job
from ood_models.training.objectives.base import Objective, Outputs

STATE = "state.safetensors"


def rate(step: int, steps: int, warmup: float) -> float:
    """The share of the peak learning rate: a linear rise, then a cosine down to 0."""
    rising = int(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def parameter_groups(objective: Objective, recipe: Recipe, apart: set[int]) -> list[dict[str, Any]]:
    """The main optimiser's groups, without the ids in `apart`. Only SGD decays biases and norms."""
    backbone, exempt = objective.backbone, recipe.optimizer == "adamw"
    groups = param_groups_layer_decay(
        backbone,
        recipe.weight_decay,
        getattr(backbone, "no_weight_decay", tuple)() if exempt else (),
        weight_decay_exclude_1d=exempt,
        layer_decay=recipe.layer_decay,
    )
    taken = apart | {id(each) for each in backbone.parameters()}
    for each in objective.parameters():
        if each.requires_grad and id(each) not in taken:
            decay = 0.0 if exempt and each.ndim < 2 else recipe.weight_decay
            groups.append(
                {"params": [each], "weight_decay": decay, "lr_scale": recipe.head_lr_scale}
            )
    # The optimiser launches its kernels once for each group.
    merged: dict[tuple[float, float], list[nn.Parameter]] = {}
    for group in groups:
        merged.setdefault((group["lr_scale"], group["weight_decay"]), []).extend(group["params"])
    return [{"lr_scale": s, "weight_decay": d, "params": p} for (s, d), p in merged.items()]


class Learner:
    """An objective on its device, with its optimisers and its link to any other workers."""

    def __init__(self, job: Job, objective: Objective) -> None:
        self.job, device = job, job.runtime.device
        self.objective = objective.to(device).to(memory_format=torch.channels_last)
        own = objective.own_optimizers()
        apart = {id(p) for each in own for group in each.param_groups for p in group["params"]}
        groups = parameter_groups(objective, job.recipe, apart)
        main: torch.optim.Optimizer
        if job.recipe.optimizer == "sgd":
            main = torch.optim.SGD(groups, momentum=0.9, nesterov=job.recipe.nesterov, fused=True)
            # Fused SGD leaves them uninitialised if float16 overflows in the first step.
            for each in (each for group in groups for each in group["params"]):
                main.state[each]["momentum_buffer"] = torch.zeros_like(each)
        else:
            main = torch.optim.AdamW(groups, fused=True)
        self.optimizers = [main, *own]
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
        for group in self.optimizers[0].param_groups:
            group["lr"] = recipe.lr * group["lr_scale"] * rate(step, steps, recipe.warmup)
        model = (self.shared or self.objective).train()
        parts = zip(*(each.tensor_split(recipe.accumulate) for each in batch), strict=True)
        for number, part in enumerate(parts, 1):
            more = number < recipe.accumulate
            with self.shared.no_sync() if self.shared and more else nullcontext():
                sums = self.sums(model, Batch(*part), recipe.augment, step / steps)
                # Workers' gradients are averaged, and their shares may differ in size.
                self.scaler.scale(sums["loss"] * self.job.workers / whole).backward()
            passes.append({name: value.detach() for name, value in sums.items()})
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
