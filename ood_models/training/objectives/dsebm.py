"""The deep structured energy-based model (Zhai et al. 2016)."""

from typing import Any

import torch
from torch import Tensor, nn

from ood_models.networks.network import Network
from ood_models.training.objectives.base import Objective, Outputs

NOISE = 0.5


class DSEBM(Objective):
    """Denoising score matching: the MSE of u − ∇E(u) against x, for u = x + N(0, 0.5²).

    E(x) = ½‖x − b‖² − Σ ReLU(h(x)), where b is a learned image.
    """

    passes = 3  # The gradient is differentiated too.

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.add_part("dsebm", "energy", network.preprocessing.size)

    @torch.enable_grad()
    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        inputs = self.network.preprocessing.normalise(pixels)
        noisy = (inputs + NOISE * torch.randn_like(inputs)).requires_grad_()
        energy = self.parts["dsebm"](noisy, features := self.backbone(noisy)).sum()
        (slope,) = torch.autograd.grad(energy, noisy, create_graph=self.training)
        # The last bias has no effect on the slope, and workers wait for every gradient.
        return {"loss": (noisy - slope - inputs).square().mean((1, 2, 3)) + 0 * features.sum(1)}
