"""The base class of readouts, and those that suit any network or any classifier."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch.nn import functional

from ood_models.errors import UserError
from ood_models.features.embeddings import required
from ood_models.networks.head import HeadLayer

STEP_SIZES = (0, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)  # Generalized ODIN's


@dataclass
class ForwardPass:
    """One batch at a network, shared by every readout that is asked of it.

    It has the normalised `inputs`, the backbone as `run(inputs)`, and any `head`.
    """

    inputs: torch.Tensor  # (N, C, H, W), normalised
    run: Callable[[torch.Tensor], torch.Tensor]  # the backbone, from such inputs to (N, d)
    head: HeadLayer | None
    std: tuple[float, ...]  # what pixels from 0 to 1 were divided by
    mean: tuple[float, ...] = ()  # what was first subtracted from them
    parts: torch.nn.ModuleDict = field(default_factory=torch.nn.ModuleDict)
    _pooled: torch.Tensor | None = None

    @property  # Python 3.11's cached_property has one lock, so batches would run one at a time.
    def pooled(self) -> torch.Tensor:
        """(N, d) outputs for the unchanged inputs, computed once."""
        if self._pooled is None:
            self._pooled = self.run(self.inputs)
        return self._pooled

    def part(self, name: str) -> Any:
        """The float32 module that the network's objective trained and saved under this name."""
        if name not in self.parts:
            raise UserError(f"This detector reads a network that the recipe {name} has trained.")
        return self.parts[name]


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
class PerturbedCosines(Readout):
    """Generalized ODIN's: the pooled feature, then S(x + ε·sign ∇S(x)) for each ε in STEP_SIZES.

    S is the largest cosine with a class's weights, and x is the normalised input.
    """

    gradients = True

    def read(self, batch: ForwardPass) -> torch.Tensor:
        weights = functional.normalize(required(batch.head, "a classifier's head").weight)

        def top_cosine(features: torch.Tensor) -> torch.Tensor:
            return (functional.normalize(features.float()) @ weights.T).amax(1)

        pooled = batch.run(inputs := batch.inputs.detach().requires_grad_())
        direction = torch.autograd.grad(top_cosine(pooled).sum(), inputs)[0].sign()
        moved = (
            batch.run(batch.inputs + size * direction) if size else pooled for size in STEP_SIZES
        )
        return torch.column_stack([pooled.float(), *map(top_cosine, moved)])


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
