"""Parts: modules that an objective trains beside the backbone, and that its readout runs.

A saved network lists its parts in `model_args`, each as a kind and its sizes, and keeps their
weights with the backbone's. The backbone's own output stays the pooled feature.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ood_models.networks.small import Decoder

PARTS = "parts"  # their key in `model_args`, and their name in the model
COMPONENTS = 3  # of DAGMM's mixture
CENTRE_MOMENTUM = 0.01


class ViewHead(nn.Linear):
    """Says which view an image is in, with one softmax for each factor of the view's number."""

    def __init__(self, width: int, *factors: int) -> None:
        super().__init__(width, sum(factors))
        self.factors, self.views = factors, math.prod(factors)

    def log_likelihoods(self, features: Tensor, views: Tensor) -> Tensor:
        """(N, factors) log-probabilities of the true labels, from the (N,) views' numbers."""
        found = []
        for logits in reversed(self(features).float().split(self.factors, 1)):
            labels, views = views % logits.shape[1], views // logits.shape[1]
            found.append(-functional.cross_entropy(logits, labels, reduction="none"))
        return torch.stack(found[::-1], 1)


class Centres(nn.Module):
    """The running mean of the features in each view, against which GOAD scores."""

    means: Tensor
    updates: Tensor

    def __init__(self, width: int, views: int) -> None:
        super().__init__()
        self.views = views
        self.register_buffer("means", torch.zeros(views, width))
        self.register_buffer("updates", torch.zeros(()))

    def update(self, means: Tensor) -> None:
        """Take in one batch's (views, d) means. The first hundred batches count equally."""
        self.means.lerp_(means.detach(), (1 / self.updates.add_(1)).clamp(min=CENTRE_MOMENTUM))

    def log_likelihoods(self, features: Tensor, views: Tensor) -> Tensor:
        """(N, 1) of log softmax_j(−‖h − c_j‖²) at the true view j."""
        closeness = -squared_distances(features, self.means)
        return -functional.cross_entropy(closeness, views, reduction="none")[:, None]


def squared_distances(rows: Tensor, centres: Tensor) -> Tensor:
    """(…, K) squared distances from (…, d) rows to (K, d) centres, in float32."""
    with torch.autocast(rows.device.type, enabled=False):
        rows = rows.float()
        return rows.square().sum(-1, keepdim=True) - 2 * rows @ centres.T + centres.square().sum(1)


class Projection(nn.Sequential):
    """The contrastive methods' head: (N, d) features to (N, outputs)."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs))


class Estimator(nn.Module):
    """DAGMM's decoder, and the network that shares each image among the mixture's components."""

    def __init__(self, width: int, code: int, side: int) -> None:
        super().__init__()
        self.decoder = Decoder(width, code, side)
        self.memberships = nn.Sequential(
            *(nn.Linear(code + 2, 64), nn.Tanh(), nn.Dropout(0.5)),
            *(nn.Linear(64, 10), nn.Tanh(), nn.Dropout(0.5)),
            nn.Linear(10, COMPONENTS),
        )

    def forward(self, inputs: Tensor, codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z = [code, ‖x − x̂‖ / ‖x‖, cos(x, x̂)], its (N, COMPONENTS) memberships, and the MSE."""
        images, rebuilt = inputs.flatten(1), self.decoder(codes).float().flatten(1)
        relative = (images - rebuilt).norm(dim=1) / images.norm(dim=1).clamp(min=1e-6)
        z = torch.column_stack([codes, relative, functional.cosine_similarity(images, rebuilt)])
        return z, self.memberships(z).float().softmax(1), (images - rebuilt).square().mean(1)


class Energy(nn.Module):
    """DSEBM's energy, with its learned image b."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.image = nn.Parameter(torch.zeros(3, side, side))

    def forward(self, inputs: Tensor, features: Tensor) -> Tensor:
        """(N, 2): the energy's terms, ½‖x − b‖² and −Σ ReLU(h)."""
        prior = (inputs - self.image).square().sum((1, 2, 3)) / 2
        return torch.stack([prior, -features.float().relu().sum(1)], 1)


KINDS: dict[str, Callable[..., nn.Module]] = {
    "linear": nn.Linear,
    "projection": Projection,
    "view-head": ViewHead,
    "centres": Centres,
    "decoder": Decoder,
    "estimator": Estimator,
    "energy": Energy,
}


def build_parts(listed: Mapping[str, Sequence[Any]]) -> nn.ModuleDict:
    """Parts with random weights, from each name's [kind, size, …]."""
    return nn.ModuleDict({name: KINDS[kind](*sizes) for name, (kind, *sizes) in listed.items()})


def take_parts(model: nn.Module) -> nn.ModuleDict:
    """Remove the parts from a built model, and return them. Most models have none."""
    parts = getattr(model, PARTS, nn.ModuleDict())
    if hasattr(model, PARTS):
        delattr(model, PARTS)
    return parts
