"""A classifier trained with cross-entropy, on which the other supervised objectives build."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ood_models.features.embeddings import Head, HeadKind
from ood_models.networks.head import COSINE_SCALE, HeadLayer
from ood_models.networks.network import Network
from ood_models.settings.recipes import check_range
from ood_models.training.objectives.base import Objective, Outputs


class CrossEntropy(Objective):
    """A linear or cosine head with an output for every class, even one that has no images."""

    @dataclass(frozen=True, kw_only=True)
    class Options(Objective.Options):
        """The kind of head, and the share of each label that is spread over all classes."""

        head: HeadKind = "linear"
        scale: float = COSINE_SCALE  # what a cosine head multiplies its cosines by
        bias: bool = True  # whether a linear head has one
        label_smoothing: float = 0.0

        def __post_init__(self) -> None:
            check_range(self, "label_smoothing", most=1)
            check_range(self, "scale", zero=False)

    supervised = True

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.head = HeadLayer.random(
            len(network.classes), self.width(), options.head, options.scale
        )
        if not options.bias:
            self.head.bias.requires_grad_(False)

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor, done: float) -> Outputs:
        return self.classified(self.features(pixels), labels, done)

    def classified(self, features: torch.Tensor, labels: torch.Tensor, done: float) -> Outputs:
        """The loss and the accuracy, from (N, d) features."""
        logits = self.head(features)
        loss = self.loss(features, logits, labels, done)
        return {"loss": loss, "accuracy": (logits.argmax(1) == labels).float()}

    def loss(
        self, features: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor, done: float
    ) -> torch.Tensor:
        """(N,) losses, from (N, d) features and (N, K) logits."""
        smoothing = self.options.label_smoothing
        return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)

    def classifier(self) -> Head:
        return self.head.arrays()
