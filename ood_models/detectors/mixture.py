"""DAGMM's Gaussian mixture. It is in PyTorch, since training differentiates through it."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

RIDGE, TINY = 1e-3, 1e-12


class Mixture(NamedTuple):
    """The (K,) weights φ, (K, d) means μ and (K, d, d) covariances Σ of K Gaussians."""

    weights: Tensor
    means: Tensor
    covariances: Tensor

    @classmethod
    def of(cls, rows: Tensor, memberships: Tensor) -> Self:
        """The moments of (N, d) rows, weighted by (N, K) memberships. Σ gains RIDGE·I."""
        totals = memberships.sum(0) + TINY
        shares = (memberships / totals).T
        centred = rows - (means := shares @ rows)[:, None]
        ridge = RIDGE * torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)
        return cls(totals / len(rows), means, (shares[..., None] * centred).mT @ centred + ridge)

    def energy(self, rows: Tensor) -> Tensor:
        """(N,) of −log Σ_k φ_k·N(z; μ_k, Σ_k)."""
        lower = torch.linalg.cholesky_ex(self.covariances).L
        whitened = torch.linalg.solve_triangular(
            lower, (rows - self.means[:, None]).mT, upper=False
        )
        scales = self.weights.log() - lower.diagonal(dim1=1, dim2=2).log().sum(1)
        logs = scales[:, None] - (whitened.square().sum(1) + rows.shape[1] * math.log(math.tau)) / 2
        return -logs.logsumexp(0)
