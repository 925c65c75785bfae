"""Readouts: what is taken from a network for each image. A new one is a line in READOUTS."""

from ood_models.features.embeddings import POOLED
from ood_models.features.readouts import generative, transformed
from ood_models.features.readouts.base import (
    ForwardPass,
    Patches,
    Perturbed,
    PerturbedCosines,
    Pooled,
    Readout,
)
from ood_models.settings.specs import build

__all__ = ["READOUTS", "ForwardPass", "Readout", "make_readout"]

READOUTS: dict[str, type[Readout]] = {
    POOLED: Pooled,
    "perturbed": Perturbed,
    "perturbed-cosines": PerturbedCosines,
    "patches": Patches,
    "view-softmaxes": transformed.ViewSoftmaxes,
    "view-likelihoods": transformed.ViewLikelihoods,
    "turned-projections": transformed.TurnedProjections,
    "turned-logits": transformed.TurnedLogits,
    "memberships": generative.Memberships,
    "energy-terms": generative.EnergyTerms,
    "inversion-errors": generative.InversionErrors,
}


def make_readout(spec: str) -> Readout:
    """A readout from `name` or `file.py:Class`, then any `:option=value,…`."""
    return build(spec, READOUTS, Readout)  # type: ignore[type-abstract]
