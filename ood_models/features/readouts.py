"""Readouts: what is taken from a network for each image. A new one is a line in READOUTS."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from ood_models.features.embeddings import POOLED, required
from ood_models.networks.head import HeadLayer
from ood_models.settings.specs import build


@dataclass
class ForwardPass:
    """One batch at a network, shared by every readout that is asked of it.

    It has the normalised `inputs`, the backbone as `run(inputs)`, and any `head`.
    """

    inputs: torch.Tensor  # (N, C, H, W), normalised
    run: Callable[[torch.Tensor], torch.Tensor]  # the backbone, from such inputs to (N, d)
    head: HeadLayer | None
    std: tuple[float, ...]  # what pixels from 0 to 1 were divided by
    _pooled: torch.Tensor | None = None

    @property  # Python 3.11's cached_property has one lock, so batches would run one at a time.
    def pooled(self) -> torch.Tensor:
        """(N, d) outputs for the unchanged inputs, computed once."""
        if self._pooled is None:
            self._pooled = self.run(self.inputs)
        return self._pooled


@dataclass
class Readout(ABC):
    """One vector for each image. Its fields are its options, and enter the feature cache's key."""

    gradients: ClassVar[bool] = False  # If true, the network runs uncompiled and never in int8.

    @property
    def depths(self) -> tuple[float, ...]:
        """If there are any, the backbone gives `PatchFeatures` from these shares of its depth."""
        return ()

    @abstractmethod
    def read(self, batch: ForwardPass) -> torch.Tensor:
        """(N, any width), where each row depends on its own image alone."""


@dataclass
class Pooled(Readout):
    """The backbone's own output: its class token, or the mean over positions."""

    def read(self, batch: ForwardPass) -> torch.Tensor:
        return batch.pooled


@dataclass
class Perturbed(Readout):
    """The output after ODIN's step: each pixel moves by `epsilon` to raise the top softmax."""

    gradients = True
    epsilon: float
    temperature: float

    def read(self, batch: ForwardPass) -> torch.Tensor:
        inputs = batch.inputs.detach().requires_grad_()
        logits = required(batch.head, "a classifier's head")(batch.run(inputs))
        # Times the temperature, so that a 16-bit gradient does not round to zero.
        confidence = self.temperature * (logits / self.temperature).log_softmax(1).amax(1).sum()
        (gradient,) = torch.autograd.grad(confidence, inputs)
        std = inputs.new_tensor(batch.std).view(-1, 1, 1)
        return batch.run(batch.inputs + self.epsilon * gradient.sign() / std)


@dataclass
class Patches(Readout):
    """A (cells, cells, d) grid of features from three depths. It streams, and is never cached."""

    first: float = 1 / 2
    second: float = 5 / 6
    third: float = 1.0

    @property
    def depths(self) -> tuple[float, ...]:
        return self.first, self.second, self.third

    def read(self, batch: ForwardPass) -> torch.Tensor:
        return batch.run(batch.inputs)


READOUTS: dict[str, type[Readout]] = {POOLED: Pooled, "perturbed": Perturbed, "patches": Patches}


def make_readout(spec: str) -> Readout:
    """A readout from `name` or `file.py:Class`, then any `:option=value,…`."""
    return build(spec, READOUTS, Readout)  # type: ignore[type-abstract]
