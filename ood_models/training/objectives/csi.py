"""Contrasting shifted instances (Tack et al. 2020): an image's own turns are its negatives."""

from typing import Any

from torch import Tensor, nn

from ood_models.features.views import TURNS, in_views
from ood_models.networks.network import Network
from ood_models.training.objectives.base import Outputs
from ood_models.training.objectives.contrastive import Contrastive


class CSI(Contrastive):
    """SimCLR's loss, with each turn as an image of its own, + the cross-entropy of the turn."""

    views, turns = 2 * TURNS, TURNS

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.add_part("csi", "view-head", self.width(), TURNS)

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        head: Any = self.parts["csi"]
        features = self.features(in_views(pixels, turns := self.turn_of_rows(labels)))
        entropy = self.by_image(-head.log_likelihoods(features, turns))
        return {"loss": self.contrast(features, labels) + entropy, "cross_entropy": entropy}


class CSILabelled(Contrastive):
    """SupCon's loss, with each (class, turn) as a class of its own. The probe learns those."""

    views, turns, supervised, probe = 2 * TURNS, TURNS, True, "csi-labelled"

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        features = self.features(in_views(pixels, self.turn_of_rows(labels)))
        return self.probed(features, labels, self.contrast(features, labels))
