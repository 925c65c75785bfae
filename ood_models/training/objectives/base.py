"""What the training loop optimises."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import torch
from torch import nn

from ood_models.storage.artifact import Artifact

Outputs = dict[str, torch.Tensor]


class Objective(nn.Module, ABC):
    """A model with its loss, and any parameters that only the loss needs."""

    backbone: nn.Module

    @abstractmethod
    def forward(self, pixels: torch.Tensor, labels: torch.Tensor, done: float) -> Outputs:
        """`loss` and any other figures, each with a row for every image.

        `pixels` are floats from 0 to 255, and `done` is the share of the run that has passed.
        """

    @abstractmethod
    def save(self, artifact: Artifact, seen: Collection[str], more: Mapping[str, bytes]) -> None:
        """Write what the stage was trained to make."""

    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        """For parameters that the recipe's optimiser and schedule must leave alone."""
        return []

    def figures(self, means: Outputs) -> dict[str, float]:
        """From the outputs' means over many images to what is logged."""
        return {name: float(mean) for name, mean in means.items()}
