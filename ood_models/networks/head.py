"""The trainable classifier on top of a backbone."""

from typing import Self

import torch
from torch import nn
from torch.nn import functional

from ood_models.features.embeddings import Head, HeadKind

COSINE_SCALE = 40.0


class HeadLayer(nn.Module):
    """A trainable `Head`: (N, d) features to (N, K) logits.

    It always runs in float32, since detectors read small differences in logits.
    """

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.kind, self.scale = head.kind, head.scale
        self.weight = nn.Parameter(torch.tensor(head.weight))
        self.bias = nn.Parameter(torch.tensor(head.bias), requires_grad=head.kind == "linear")

    @classmethod
    def random(cls, classes: int, width: int, kind: HeadKind, scale: float = COSINE_SCALE) -> Self:
        """A random head for features of `width` dimensions. Only a cosine one has the `scale`."""
        # Small weights let a linear head start out neutral. A cosine head ignores their length,
        # and its gradient grows as they shrink.
        weight = torch.randn(classes, width) * (0.01 if kind == "linear" else width**-0.5)
        scale = scale if kind == "cosine" else 1.0
        return cls(Head(weight.numpy(), torch.zeros(classes).numpy(), kind, scale))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        with torch.autocast(features.device.type, enabled=False):
            rows, weight = features.float(), self.weight.float()
            if self.kind == "cosine":
                rows, weight = functional.normalize(rows), functional.normalize(weight)
            return self.scale * rows @ weight.T + self.bias

    def arrays(self) -> Head:
        """The current weights as a NumPy `Head`."""
        weight, bias = (each.detach().cpu().numpy() for each in (self.weight, self.bias))
        return Head(weight, bias, self.kind, self.scale)
