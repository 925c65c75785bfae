"""LogitNorm (Wei et al. 2022)."""

from torch import Tensor, nn

from ood_models.training.objectives.cross_entropy import CrossEntropy

TEMPERATURE = 0.04


class LogitNorm(CrossEntropy):
    """Cross-entropy on logits scaled to the length 1 / TEMPERATURE."""

    def loss(self, features: Tensor, logits: Tensor, labels: Tensor, done: float) -> Tensor:
        return super().loss(features, nn.functional.normalize(logits) / TEMPERATURE, labels, done)
