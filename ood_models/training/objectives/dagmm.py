"""The deep autoencoding Gaussian mixture model (Zong et al. 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from ood_models.detectors.mixture import Mixture
from ood_models.networks.network import Network
from ood_models.training.objectives.autoencoder import WithDecoder
from ood_models.training.objectives.base import Outputs

ENERGY_WEIGHT, PENALTY_WEIGHT = 0.01, 5e-4


class DAGMM(WithDecoder):
    """MSE + 0.01·E(z) + 0.0005·Σ_kj 1/Σ_k[j, j].

    E is the energy under the `Mixture` that the batch's own z and memberships give. The last term
    keeps the components from collapsing.
    """

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.add_part("dagmm", "estimator", *self.sizes)

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        inputs = self.network.preprocessing.normalise(pixels)
        z, memberships, error = self.parts["dagmm"](inputs, self.features(pixels))
        with torch.autocast(pixels.device.type, enabled=False):
            mixture = Mixture.of(z, memberships)
            energy = mixture.energy(z)
        penalty = mixture.covariances.diagonal(dim1=1, dim2=2).reciprocal().sum()
        loss = error + ENERGY_WEIGHT * energy + PENALTY_WEIGHT * penalty
        return {"loss": loss, "error": error, "energy": energy}
