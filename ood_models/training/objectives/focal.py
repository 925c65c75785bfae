"""Focal loss (Lin et al. 2017), which trains DML+'s MCF."""

from dataclasses import dataclass

from torch import Tensor

from ood_models.settings.recipes import check_range
from ood_models.training.objectives.cross_entropy import CrossEntropy


class Focal(CrossEntropy):
    """(1 − p_y)^γ times the cross-entropy. The factor is detached, as in the DML paper's code."""

    @dataclass(frozen=True, kw_only=True)
    class Options(CrossEntropy.Options):
        """`gamma` is the exponent γ."""

        gamma: float = 2.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "gamma")

    search_ranges = {"gamma": (0.5, 4)}  # noqa: RUF012

    def loss(self, features: Tensor, logits: Tensor, labels: Tensor, done: float) -> Tensor:
        right = logits.detach().softmax(1).gather(1, labels[:, None])[:, 0]
        return (1 - right) ** self.options.gamma * super().loss(features, logits, labels, done)
