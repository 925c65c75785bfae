"""Center loss (Wen et al. 2016), which trains DML+'s MNC."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ood_models.networks.network import Network
from ood_models.settings.recipes import check_range
from ood_models.training.objectives.cross_entropy import CrossEntropy

CENTRE_LR = 0.5


class Center(CrossEntropy):
    """Cross-entropy + ω·‖f − c_y‖². The centres c get that gradient without the ω, once ω > 0."""

    @dataclass(frozen=True, kw_only=True)
    class Options(CrossEntropy.Options):
        """The weight ω, and when it takes effect."""

        omega: float = 0.005  # the final weight
        omega_from: float = 60 / 200  # the share of the run after which it is a fifth of that
        omega_full: float = 80 / 200
        centre_scaled: bool = True  # f is a cosine head's 40·h/‖h‖, or else the raw h.

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "omega")

    search_ranges = {"omega": (5e-4, 2e-2)}  # noqa: RUF012

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.centres = nn.Parameter(torch.randn(self.head.weight.shape))

    @classmethod
    def whole_from(cls, options: Any) -> float:
        return max(options.omega_from, options.omega_full)

    def loss(self, features: Tensor, logits: Tensor, labels: Tensor, done: float) -> Tensor:
        loss, options = super().loss(features, logits, labels, done), self.options
        share = 0 if done < options.omega_from else 0.2 if done < options.omega_full else 1
        omega, centres = share * options.omega, self.centres[labels]
        if options.head == "cosine" and options.centre_scaled:
            features = self.head.scale * nn.functional.normalize(features)
        pull = (features.detach() - centres).square().sum(1) * (omega > 0)
        distance = (features - centres.detach()).square().sum(1)
        return loss + (omega * distance + (pull - pull.detach()))

    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.SGD([self.centres], CENTRE_LR)]
