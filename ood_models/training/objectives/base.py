"""The base class of objectives. A new one is a file in this folder and a line in OBJECTIVES."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import nn

from ood_models.features.embeddings import Head
from ood_models.networks.network import Network
from ood_models.networks.parts import KINDS, PARTS, take_parts
from ood_models.storage.artifact import Artifact

Outputs = dict[str, torch.Tensor]


class Objective(nn.Module, ABC):
    """A backbone with its loss, and any parameters that only the loss needs."""

    @dataclass(frozen=True, kw_only=True)
    class Options:
        """The objective's own typed options, which a recipe sets as `name:option=value`."""

    views: ClassVar[int] = 1  # how many independently augmented copies of each image it takes
    passes: ClassVar[int] = 1  # how often the backbone runs on each copy, for estimating memory
    fewest_images: ClassVar[int] = 1  # in one forward pass
    supervised: ClassVar[bool] = False  # whether it needs labels, and so saves a classifier
    needs_tokenizer: ClassVar[bool] = False
    stored_in: ClassVar[str] = "networks"  # the part of the store that `save` writes to
    search_ranges: ClassVar[dict[str, tuple[float, float]]] = {}  # options that `mood tune` tries

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__()
        take_parts(backbone)  # Any are an earlier objective's.
        self.network, self.backbone, self.options = network, backbone, options
        self.parts, self._listed = nn.ModuleDict(), dict[str, list[Any]]()

    @classmethod
    def of(
        cls, network: Network, backbone: nn.Module, options: Any, tokenizer: Artifact | None
    ) -> Self:
        """Build it for a job. `network.classes` are the training images' classes."""
        return cls(network, backbone, options)

    @classmethod
    def check(cls, network: Network) -> None:
        """Refuse a network that it cannot train, before any work starts."""

    @classmethod
    def whole_from(cls, options: Any) -> float:
        """The share of the run after which all of the loss acts. A search stops no trial sooner."""
        return 0.0

    @abstractmethod
    def forward(self, pixels: torch.Tensor, labels: torch.Tensor, done: float) -> Outputs:
        """`loss` and any other figures, each with a row for each of the N images.

        `pixels` are (views·N, 3, size, size) floats from 0 to 255, one whole view after another.
        `done` is the share of the run that has passed.
        """

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        """The backbone's (N, d) float32 outputs for such pixels."""
        return self.backbone(self.network.preprocessing.normalise(pixels)).float()

    @torch.no_grad()
    def width(self) -> int:
        """How many outputs the backbone has."""
        return self.features(torch.zeros(1, 3, *self.network.preprocessing.shape)).shape[1]

    def add_part(self, name: str, kind: str, *sizes: int) -> None:
        """Put a module of one of `parts.KINDS` in `self.parts`, to be saved for a readout."""
        self._listed[name] = [kind, *sizes]
        self.parts[name] = KINDS[kind](*sizes)

    def undecayed(self) -> Iterable[nn.Parameter]:
        """Its own parameters that weight decay must not touch."""
        return ()

    def resting(self, step: int) -> Iterable[nn.Parameter]:
        """The parameters that this step, counted from 0, leaves as they are."""
        return ()

    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        """Optimisers for the parameters that the recipe's optimiser and schedule must not touch."""
        return []

    def figures(self, means: Outputs) -> dict[str, float]:
        """What is logged, from the outputs' means over many images."""
        return {name: float(mean) for name, mean in means.items()}

    def classifier(self) -> Head | None:
        """The head that is saved with the backbone, if it is `supervised`."""
        return None

    def save(self, artifact: Artifact, seen: Collection[str], more: Mapping[str, bytes]) -> None:
        """Store the trained network, the digests of the images `seen`, and `more` files."""
        args = {k: v for k, v in self.network.model_args.items() if k != PARTS}
        if self.parts:
            args[PARTS] = self._listed
            self.backbone.add_module(PARTS, self.parts)
        network = replace(self.network, model_args=args)
        network.save(artifact, self.backbone, self.classifier(), seen, more)
        take_parts(self.backbone)
