"""Readouts that run the network on several views of each image."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ood_models.features.readouts.base import ForwardPass, Readout
from ood_models.features.views import TURNS, in_views
from ood_models.training.augment import SIMCLR_DRAWS, simclr

CROP_AREA = 0.54


def _each_view(batch: ForwardPass, inputs: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each of the first `count` views: the (N, d) features, and its number N times."""
    for view in range(count):
        views = torch.full([len(inputs)], view, device=inputs.device)
        yield batch.run(in_views(inputs, views)).float(), views


@dataclass
class ViewSoftmaxes(Readout):
    """Geom's: for each of V views in turn, the log-probabilities of all V."""

    def read(self, batch: ForwardPass) -> Tensor:
        head = batch.part("geom")
        found = _each_view(batch, batch.inputs, head.views)
        return torch.cat([head(features).log_softmax(1) for features, _ in found], 1)


@dataclass
class ViewLikelihoods(Readout):
    """For each view, the log-probabilities that the network's `part` gives to its true labels.

    With `pooled`, they follow the pooled feature.
    """

    part: str
    pooled: bool = False

    def read(self, batch: ForwardPass) -> Tensor:
        head, first = batch.part(self.part), [batch.pooled] if self.pooled else []
        found = _each_view(batch, batch.inputs, head.views)
        return torch.cat(first + [head.log_likelihoods(*each) for each in found], 1)


@dataclass
class TurnedProjections(Readout):
    """CSI's: for each turn r, the projection and the logit of r, as means over augmentations.

    Every image gets the same `samples` augmentations, so its row depends on no other image.
    """

    samples: int = 10

    def read(self, batch: ForwardPass) -> Tensor:
        head, project, inputs = batch.part("csi"), batch.part("projection"), batch.inputs
        mean, std = (255 * inputs.new_tensor(v).view(-1, 1, 1) for v in (batch.mean, batch.std))
        draws = torch.rand(self.samples, SIMCLR_DRAWS, generator=torch.Generator().manual_seed(0))
        pixels, rows = inputs * std + mean, []
        for draw in draws.to(inputs.device):
            same = draw.expand(len(inputs), -1)
            augmented = simclr(pixels, same, inputs.shape[-1], (CROP_AREA, CROP_AREA))
            found = enumerate(_each_view(batch, (augmented - mean) / std, TURNS))
            rows.append(
                torch.cat([x for r, (h, _) in found for x in (project(h), head(h)[:, [r]])], 1)
            )
        return torch.stack(rows).mean(0)


@dataclass
class TurnedLogits(Readout):
    """Labelled CSI's: the pooled feature, then the class logits as a mean over the turns.

    Each turn's logits come from that turn's own block of the joint head.
    """

    def read(self, batch: ForwardPass) -> Tensor:
        head, found = batch.part("csi-labelled"), enumerate(_each_view(batch, batch.inputs, TURNS))
        logits = [head(features).chunk(TURNS, 1)[turn] for turn, (features, _) in found]
        return torch.cat([batch.pooled, torch.stack(logits).mean(0)], 1)
