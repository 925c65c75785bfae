"""The contrastive loss, and its two plain uses: SimCLR and SupCon."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from ood_models.features.embeddings import Head
from ood_models.networks.network import Network
from ood_models.settings.recipes import check_range
from ood_models.training.objectives.base import Objective, Outputs

PROJECTION_WIDTH, BASE_TEMPERATURE, PROBE_LR = 128, 0.07, 1e-3


def contrastive_loss(
    projections: Tensor, groups: Tensor, temperature: float, own: slice = slice(None)
) -> Tensor:
    """For each `own` row i: mean_p −log[exp(cos(z_i, z_p)/τ) / Σ_{a≠i} exp(cos(z_i, z_a)/τ)].

    `projections` are the (M, d) rows z, and p is each other row with i's number in `groups`.
    """
    with torch.autocast(projections.device.type, enabled=False):
        units = functional.normalize(projections.float())
        similar = units[own] @ units.T / temperature
    rows = torch.arange(len(units), device=units.device)
    is_self = rows[own, None] == rows
    positive = (groups[own, None] == groups) & ~is_self
    everything = similar.masked_fill(is_self, -torch.inf).logsumexp(1)
    return everything - (similar * positive).sum(1) / positive.sum(1)


class _SumOverWorkers(torch.autograd.Function):
    """The sum of every worker's tensor. Its gradient is the sum of theirs too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        distributed.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverWorkers.apply(gradient)


def _from_every_worker(rows: Tensor) -> tuple[Tensor, slice]:
    """All the workers' rows in one tensor, and where this one's are. Their counts may differ."""
    rank, counts = (
        distributed.get_rank(),
        rows.new_zeros(distributed.get_world_size(), dtype=torch.long),
    )
    counts[rank] = len(rows)
    ends = _SumOverWorkers.apply(counts).cumsum(0).tolist()
    padded = rows.new_zeros(ends[-1], *rows.shape[1:])
    padded[own := slice(ends[rank] - len(rows), ends[rank])] = rows
    return _SumOverWorkers.apply(padded), own


class Contrastive(Objective):
    """A projection head and the contrastive loss, for `turns` turns of two copies of each image.

    If it is `supervised`, a linear probe learns the classes from the detached features.
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(Objective.Options):
        """The temperature τ."""

        temperature: float = 0.5

        def __post_init__(self) -> None:
            check_range(self, "temperature", zero=False)

    views, fewest_images = 2, 2
    turns: ClassVar[int] = 1
    probe: ClassVar[str] = "probe"  # that part's name
    search_ranges = {"temperature": (0.05, 1)}  # noqa: RUF012

    def __init__(self, network: Network, backbone: nn.Module, options: Any) -> None:
        super().__init__(network, backbone, options)
        self.add_part("projection", "projection", self.width(), PROJECTION_WIDTH)
        if self.supervised:
            self.add_part(self.probe, "linear", self.width(), self.turns * len(network.classes))

    def contrast(self, features: Tensor, labels: Tensor) -> Tensor:
        """(N,) losses from the (views·N, d) features. Training contrasts all the workers' images.

        Rows are positives if they share a turn, and an image or, if it is `supervised`, a class.
        """
        projections, own = self.parts["projection"](features).float(), slice(None)
        shared = self.training and distributed.is_initialized()
        names = labels if self.supervised else torch.arange(len(labels), device=labels.device)
        if shared and not self.supervised:
            names = names * distributed.get_world_size() + distributed.get_rank()
        groups = names.repeat(self.views) * self.turns + self.turn_of_rows(labels)
        if shared:
            (projections, own), (groups, _) = map(_from_every_worker, (projections, groups))
        return self.by_image(contrastive_loss(projections, groups, self.options.temperature, own))

    def turn_of_rows(self, labels: Tensor) -> Tensor:
        """The (views·N,) turns: both copies of every image in turn 0, then in turn 1 and so on."""
        return torch.arange(self.turns, device=labels.device).repeat_interleave(2 * len(labels))

    def by_image(self, rows: Tensor) -> Tensor:
        """(views·N,) values to each image's mean."""
        return rows.view(self.views, -1).mean(0)

    def probed(self, features: Tensor, labels: Tensor, loss: Tensor) -> Outputs:
        """The outputs, with the probe's cross-entropy on (turn, class) added to `loss`."""
        logits = self.parts[self.probe](features.detach()).float()
        joint = self.turn_of_rows(labels) * len(self.network.classes) + labels.repeat(self.views)
        entropy = self.by_image(functional.cross_entropy(logits, joint, reduction="none"))
        accuracy = self.by_image((logits.argmax(1) == joint).float())
        return {"loss": loss + entropy, "contrastive": loss, "accuracy": accuracy}

    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        if not self.supervised:
            return []
        return [torch.optim.Adam(self.parts[self.probe].parameters(), PROBE_LR)]

    def classifier(self) -> Head | None:
        if not self.supervised:
            return None
        upright = slice(len(self.network.classes))
        weight, bias = (p[upright].numpy(force=True) for p in self.parts[self.probe].parameters())
        return Head(weight, bias)


class SimCLR(Contrastive):
    """`contrastive_loss` with an image's other copy as the positive (Chen et al. 2020).

    It is scaled by τ/0.07, as in the code of SSD and of SupCon, whose learning rates assume that.
    """

    def forward(self, pixels: Tensor, labels: Tensor, done: float) -> Outputs:
        features = self.features(pixels)
        loss = self.contrast(features, labels) * self.options.temperature / BASE_TEMPERATURE
        return self.probed(features, labels, loss) if self.supervised else {"loss": loss}


class SupCon(SimCLR):
    """The same, with every other copy from the image's class as a positive (Khosla et al. 2020)."""

    supervised = True
