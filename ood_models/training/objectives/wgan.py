"""A Wasserstein GAN with a gradient penalty (Gulrajani et al. 2017), which ADGAN searches."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ood_models.networks.network import Network
from ood_models.training.objectives.autoencoder import WithDecoder
from ood_models.training.objectives.base import Outputs

CODE_WIDTH, PENALTY_WEIGHT, CRITIC_STEPS = 256, 20.0, 2


class WGAN(WithDecoder):
    """The critic D lowers D(G(z)) − D(x) + 20·(‖∇D(x̃)‖ − 1)², and the generator G raises D(G(z)).

    D is the sum of the backbone's outputs, z is standard normal, and x̃ lies at random between x
    and G(z). One backward pass gives both their gradients, and G moves at every second step.
    """

    passes = 6

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        width, _, side = self.sizes
        self.add_part("adgan", "decoder", width, CODE_WIDTH, side)

    @torch.enable_grad()
    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        real = self.network.preprocessing.normalise(pixels)
        fake = self.parts["adgan"](torch.randn(len(real), CODE_WIDTH, device=real.device)).float()
        between = real.lerp(fake.detach(), torch.rand_like(real[:, :1, :1, :1])).requires_grad_()
        (slope,) = torch.autograd.grad(self._critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square()
        # The same images with the opposite gradient, so that G climbs where D descends.
        distance = self._critic(real) - self._critic(2 * fake.detach() - fake)
        return {"loss": PENALTY_WEIGHT * penalty - distance, "distance": distance}

    def _critic(self, inputs: Tensor) -> Tensor:
        return self.backbone(inputs).float().sum(1)

    def resting(self, step: int) -> Iterable[nn.Parameter]:
        return self.parts.parameters() if (step + 1) % CRITIC_STEPS else ()
