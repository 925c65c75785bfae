"""A backbone that gives a feature for each patch, from several depths, instead of one in all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ood_models.inference.folded_blocks import is_plain_transformer, optimise_for_inference
from ood_models.inference.runtime import Runtime

LARGEST_STRIDE = 16  # A convolutional network's deeper stages are too coarse to place a defect.


def gives_patches(model: nn.Module) -> bool:
    """Whether the model shows its inner stages as timm's do, which `PatchFeatures` needs."""
    return hasattr(model, "forward_intermediates") and hasattr(model, "feature_info")


class PatchFeatures(nn.Module):
    """From (N, 3, size, size) inputs to (N, cells, cells, d).

    `depths` are shares of the network's blocks. Each one's output is standardised for every patch,
    and they are joined.
    """

    def __init__(self, model: Any, runtime: Runtime, depths: Sequence[float], size: int) -> None:
        super().__init__()
        self.plain = is_plain_transformer(model)
        if self.plain:
            count, self.cells = len(model.blocks), model.patch_embed.grid_size[0]
            model.norm = nn.Identity()
        else:
            stages = model.feature_info
            strides = [each["reduction"] for each in getattr(stages, "info", stages)]
            count = max(1, sum(each <= max(LARGEST_STRIDE, min(strides)) for each in strides))
            self.cells = size // strides[count - 1]
        self.taps = sorted({max(round(depth * count), 1) - 1 for depth in depths})
        self.model = optimise_for_inference(model, runtime, taps=self.taps)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.plain:
            tokens = self.model.forward_features(inputs)[:, -(self.cells**2) :]
            parts = tokens.unflatten(1, (self.cells, self.cells)).chunk(len(self.taps), -1)
        else:
            maps = self.model.forward_intermediates(
                inputs, indices=self.taps, stop_early=True, intermediates_only=True
            )
            parts = [functional.adaptive_avg_pool2d(m, self.cells).movedim(1, -1) for m in maps]
        return torch.cat([functional.layer_norm(p.float(), p.shape[-1:]) for p in parts], -1)
