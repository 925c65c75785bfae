"""Masked image modelling as BEiT does it: predict the visual token of each hidden patch."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from ood_models.errors import UserError
from ood_models.networks.network import Network
from ood_models.settings.recipes import check_range
from ood_models.storage.artifact import Artifact
from ood_models.training.objectives.base import Objective, Outputs
from ood_models.training.objectives.tokenizer import Tokenizer, patch_size

BLOCKS, WIDEST = 24, 1 / 0.3
SMALLEST_BLOCK, LARGEST_BLOCK = 0.2, 0.7  # shares of the masked patches


def block_masks(images: int, grid: int, ratio: float, device: torch.device) -> torch.Tensor:
    """(images, count) patch numbers: random rectangles, added until `ratio` of the grid is hidden.

    The last one is cut short, so that every image has the same count.
    """
    count = max(1, round(ratio * grid**2))
    area = count * torch.empty(images, BLOCKS, device=device).uniform_(
        SMALLEST_BLOCK, LARGEST_BLOCK
    )
    stretch = torch.empty_like(area).uniform_(-math.log(WIDEST), math.log(WIDEST)).exp()
    extent = torch.stack([area * stretch, area / stretch]).sqrt().round().clamp(1, grid)[..., None]
    start = (torch.rand_like(extent) * (grid - extent + 1)).floor()
    along = torch.arange(grid, device=device)
    rows, columns = (along >= start) & (along < start + extent)
    covers = (rows[..., None] & columns[..., None, :]).flatten(2)
    first = torch.where(covers, torch.arange(BLOCKS, device=device)[:, None], BLOCKS).amin(1)
    return first.argsort(dim=1, stable=True)[:, :count]


class MaskedTokens(Objective):
    """Cross-entropy on the hidden patches' tokens. It adds its own mask token, so any ViT works."""

    @dataclass(frozen=True, kw_only=True)
    class Options(Objective.Options):
        """The share of each image's patches that is hidden."""

        mask_ratio: float = 0.4

        def __post_init__(self) -> None:
            check_range(self, "mask_ratio", most=1, zero=False)

    needs_tokenizer, check = True, Tokenizer.check

    def __init__(
        self, network: Network, backbone: nn.Module, options: Any, tokenizer: Tokenizer
    ) -> None:
        super().__init__(network, backbone, options)
        self.tokenizer = tokenizer.requires_grad_(False)
        self.grid = network.preprocessing.size // patch_size(backbone)
        width: Any = backbone.embed_dim
        self.mask_token = nn.Parameter(torch.zeros(width))
        self.head = nn.Linear(width, tokenizer.vocabulary)

    @classmethod
    def of(
        cls, network: Network, backbone: nn.Module, options: Any, tokenizer: Artifact | None
    ) -> Self:
        if tokenizer is None:
            raise UserError("Masked image modelling needs a tokenizer.")
        return cls(network, backbone, options, Tokenizer.load(tokenizer, backbone))

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor, done: float) -> Outputs:
        vit: Any = self.backbone
        masked = block_masks(len(pixels), self.grid, self.options.mask_ratio, pixels.device)
        hidden = pixels.new_zeros(len(pixels), self.grid**2, dtype=torch.bool)
        hidden.scatter_(1, masked, True)

        def hide(_module: nn.Module, _inputs: Any, patches: torch.Tensor) -> torch.Tensor:
            where = hidden.view(*patches.shape[:-1], 1)
            return torch.where(where, self.mask_token.to(patches.dtype), patches)

        with vit.patch_embed.register_forward_hook(hide):
            states = vit.forward_features(self.network.preprocessing.normalise(pixels))
        states = states[:, vit.num_prefix_tokens :].take_along_dim(masked[..., None], 1)
        logits = self.head(vit.fc_norm(states)).float()
        targets = self.tokenizer.logits(pixels).argmax(1).flatten(1).gather(1, masked)
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        usage = logits.new_zeros(len(pixels), self.tokenizer.vocabulary)
        return {
            "loss": losses.view_as(targets).mean(1),
            "accuracy": (logits.argmax(2) == targets).float().mean(1),
            "usage": usage.scatter_add_(1, targets, torch.ones_like(logits[..., 0]))
            / masked.shape[1],
        }

    def figures(self, means: Outputs) -> dict[str, float]:
        """`commonest_token` is the accuracy of always guessing that one."""
        commonest = means.pop("usage").max()
        return super().figures(means | {"commonest_token": commonest})
