"""Supervised objectives: cross-entropy, focal, center and LogitNorm, on either kind of head."""

from collections.abc import Collection, Mapping

import torch
from torch import nn
from torch.nn import functional

from ood_models.networks.head import HeadLayer
from ood_models.networks.network import Network
from ood_models.settings.recipes import Recipe
from ood_models.storage.artifact import Artifact
from ood_models.training.objectives.base import Objective, Outputs

CENTRE_LR = 0.5
LOGIT_NORM_TEMPERATURE = 0.04


class Classification(Objective):
    """`network.classes` are the head's outputs, whether or not each has training images."""

    def __init__(self, network: Network, backbone: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.backbone, self.recipe = network, backbone, recipe
        with torch.no_grad():
            width = backbone(torch.zeros(1, 3, *[network.preprocessing.size] * 2)).shape[1]
        self.head = HeadLayer.random(len(network.classes), width, recipe.head)
        if recipe.loss == "center":
            self.centres = nn.Parameter(torch.randn(len(network.classes), width))

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor, done: float) -> Outputs:
        recipe = self.recipe
        features = self.backbone(self.network.preprocessing.normalise(pixels)).float()
        logits = self.head(features)
        if recipe.loss == "logit-norm":
            logits = functional.normalize(logits) / LOGIT_NORM_TEMPERATURE
        loss = functional.cross_entropy(
            logits, labels, reduction="none", label_smoothing=recipe.label_smoothing
        )
        if recipe.loss == "focal":
            # The factor is detached, as in the paper's code.
            right = logits.detach().softmax(1).gather(1, labels[:, None])[:, 0]
            loss = (1 - right) ** recipe.gamma * loss
        if recipe.loss == "center":
            loss = loss + self._center_loss(features, labels, done)
        return {"loss": loss, "accuracy": (logits.argmax(1) == labels).float()}

    def _center_loss(
        self, features: torch.Tensor, labels: torch.Tensor, done: float
    ) -> torch.Tensor:
        """ω·‖f − c_y‖². The centres get its gradient without the ω, and none while ω is 0."""
        recipe, centres = self.recipe, self.centres[labels]
        share = 0 if done < recipe.omega_from else 0.2 if done < recipe.omega_full else 1
        omega = share * recipe.omega
        if recipe.head == "cosine" and recipe.centre_scaled:
            features = self.head.scale * functional.normalize(features)
        pull = (features.detach() - centres).square().sum(1) * (omega > 0)
        return omega * (features - centres.detach()).square().sum(1) + (pull - pull.detach())

    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.SGD([self.centres], CENTRE_LR)] if self.recipe.loss == "center" else []

    def save(self, artifact: Artifact, seen: Collection[str], more: Mapping[str, bytes]) -> None:
        self.network.save(artifact, self.backbone, self.head.arrays(), seen, more)
