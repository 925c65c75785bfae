"""Objectives that predict which geometric view an image is in: Geom, Rot and Rot+Trans."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ood_models.features.views import SHIFTS, TURNS, VIEWS, in_first_views, in_views
from ood_models.networks.network import Network
from ood_models.settings.recipes import check_range
from ood_models.training.objectives.base import Objective, Outputs
from ood_models.training.objectives.cross_entropy import CrossEntropy


class PredictViews(Objective):
    """The mean cross-entropy of a `ViewHead`'s softmaxes, over `passes` views of each image.

    Those views are consecutive, and the first is drawn at random.
    """

    part: ClassVar[str]
    factors: ClassVar[tuple[int, ...]]

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.add_part(self.part, "view-head", self.width(), *self.factors)

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        head: Any = self.parts[self.part]
        first = self.passes * torch.randint_like(labels, head.views // self.passes)
        views = torch.cat([first + each for each in range(self.passes)])
        features = self.features(in_views(pixels.repeat(self.passes, 1, 1, 1), views))
        found = head.log_likelihoods(features, views)
        return {"loss": -found.unflatten(0, (self.passes, -1)).mean((0, 2))}


class Geom(PredictViews):
    """One softmax over all 72 views (Golan and El-Yaniv 2018). An epoch has one of each image."""

    part, factors = "geom", (VIEWS,)


class Rot(PredictViews):
    """One softmax over the four turns (Hendrycks et al. 2019)."""

    part, factors, passes = "rot", (TURNS,), TURNS


class RotTrans(PredictViews):
    """A softmax for each shift and one for the turn (Hendrycks et al. 2019).

    An epoch has each image in one of the nine shifts, and in all four turns.
    """

    part, factors, passes = "rot-trans", (SHIFTS, SHIFTS, TURNS), TURNS


class RotLabelled(CrossEntropy):
    """The upright image's class cross-entropy + λ·Rot's loss (Hendrycks et al. 2019)."""

    @dataclass(frozen=True, kw_only=True)
    class Options(CrossEntropy.Options):
        """`turn_weight` is λ."""

        turn_weight: float = 1.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "turn_weight")

    passes = TURNS

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.add_part("rot-labelled", "view-head", self.width(), TURNS)

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        head: Any = self.parts["rot-labelled"]
        turned, views = in_first_views(pixels, TURNS)
        features = self.features(turned)
        turn_loss = -head.log_likelihoods(features, views).view(TURNS, -1).mean(0)
        outputs = self.classified(features[: len(labels)], labels, done)
        return outputs | {"loss": outputs["loss"] + self.options.turn_weight * turn_loss}
