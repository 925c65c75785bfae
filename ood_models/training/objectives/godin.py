"""Generalized ODIN (Hsu et al. 2020), whose logits are a quotient."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ood_models.features.embeddings import Head
from ood_models.networks.head import HeadLayer
from ood_models.networks.network import Network
from ood_models.training.objectives.base import Objective, Outputs


class GODIN(Objective):
    """Cross-entropy on the logits cos(h, w_k) / g, where g = sigmoid(BN(linear(h))).

    The class weights w have no weight decay. The saved head gives the cosines alone.
    """

    supervised, fewest_images = True, 2

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.head = HeadLayer.random(len(network.classes), self.width(), "cosine")
        self.head.scale = 1.0
        self.divisor = nn.Sequential(nn.Linear(self.width(), 1), nn.BatchNorm1d(1))

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        features = self.features(pixels)
        logits = self.head(features) / self.divisor(features).float().sigmoid()
        loss = functional.cross_entropy(logits, labels, reduction="none")
        return {"loss": loss, "accuracy": (logits.argmax(1) == labels).float()}

    def undecayed(self) -> Iterable[nn.Parameter]:
        return [self.head.weight]

    def classifier(self) -> Head:
        return self.head.arrays()
