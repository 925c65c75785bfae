"""Readouts of the networks that model the images themselves: DAGMM, DSEBM and ADGAN."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, func

from ood_models.features.readouts.base import ForwardPass, Readout

CODE_LR, GENERATOR_LR, BETAS = 0.25, 5e-5, (0.5, 0.999)


@dataclass
class Memberships(Readout):
    """DAGMM's: the vector z, then its share in each of the mixture's components."""

    def read(self, batch: ForwardPass) -> Tensor:
        z, memberships, _ = batch.part("dagmm")(batch.inputs, batch.pooled.float())
        return torch.cat([z, memberships], 1)


@dataclass
class EnergyTerms(Readout):
    """DSEBM's: the two terms of the energy."""

    def read(self, batch: ForwardPass) -> Tensor:
        return batch.part("dsebm")(batch.inputs, batch.pooled)


@dataclass
class InversionErrors(Readout):
    """ADGAN's: from each of `restarts` codes, the MSE left after a search for the image.

    Each of the `steps` moves the code, and then that search's own copy of the generator. Every
    image starts from the same codes, and batch normalisation uses one image's own statistics.
    """

    gradients = True
    restarts: int = 8
    steps: int = 5

    def read(self, batch: ForwardPass) -> Tensor:
        generator: Any = func.replace_all_batch_norm_modules_(deepcopy(batch.part("adgan")))
        seeded = torch.Generator().manual_seed(0)
        starts = torch.randn(self.restarts, 1, generator.code_width, generator=seeded)
        return torch.stack([self._search(generator, starts.to(x.device), x) for x in batch.inputs])

    def _search(self, generator: torch.nn.Module, starts: Tensor, image: Tensor) -> Tensor:
        """(restarts,) errors. The searches run side by side, and share no gradient."""
        codes = starts.clone().requires_grad_()
        weights = {
            name: torch.stack([each] * self.restarts).requires_grad_()
            for name, each in generator.named_parameters()
        }
        generate = func.vmap(partial(func.functional_call, generator))

        def errors() -> Tensor:
            return (generate(weights, codes) - image).square().flatten(1).mean(1)

        optimizers = [
            torch.optim.Adam([codes], CODE_LR, BETAS, fused=True),
            torch.optim.Adam(weights.values(), GENERATOR_LR, BETAS, fused=True),
        ]
        for optimizer in optimizers * self.steps:
            errors().sum().backward(inputs=optimizer.param_groups[0]["params"])
            optimizer.step()
            optimizer.zero_grad()
        return errors().detach()
