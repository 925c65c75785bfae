"""GOAD (Bergman and Hoshen 2020), which gathers each view's features around a centre."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ood_models.features.views import VIEWS, in_first_views
from ood_models.networks.network import Network
from ood_models.networks.parts import ViewHead, squared_distances
from ood_models.settings.recipes import check_range
from ood_models.training.objectives.base import Objective, Outputs

TRIPLET_WEIGHT, SIZE_WEIGHT = 0.1, 10.0


class GOAD(Objective):
    """CE + 0.1·max(0, d_tt + m − min_{j≠t} d_tj) + 10·mean(h²), as a mean over the 72 views t.

    CE is Geom's loss, and d_tj = ‖h(T_t x) − c_j‖², where c_j is the batch's mean in view j.
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(Objective.Options):
        """`margin` is m."""

        margin: float = 0.1

        def __post_init__(self) -> None:
            check_range(self, "margin")

    passes = VIEWS

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.head = ViewHead(self.width(), VIEWS)
        self.add_part("goad", "centres", self.width(), VIEWS)

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        images, views = in_first_views(pixels, VIEWS)
        features = self.features(images)
        entropy = -self.head.log_likelihoods(features, views).view(VIEWS, -1).mean(0)
        features = features.unflatten(0, (VIEWS, -1)).transpose(0, 1)
        distances = squared_distances(features, centres := features.mean(0))
        if self.training:
            self.parts["goad"].update(centres)  # type: ignore[operator]
        is_own = torch.eye(VIEWS, dtype=torch.bool, device=pixels.device)
        nearest = distances.masked_fill(is_own, torch.inf).amin(2)
        triplet = (distances.diagonal(dim1=1, dim2=2) + self.options.margin - nearest).relu()
        size = features.square().mean((1, 2))
        loss = entropy + TRIPLET_WEIGHT * triplet.mean(1) + SIZE_WEIGHT * size
        return {"loss": loss, "cross_entropy": entropy}
