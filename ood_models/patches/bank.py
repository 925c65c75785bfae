"""A memory bank of normal patches, from which each new patch is rebuilt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ood_models.patches.base import CELLS_AT_ONCE, OWNERS, PatchDetector, State
from ood_models.patches.spool import Spool

ROUNDS = 8
SEARCH_DIMENSIONS = 128  # Neighbours are found by the first principal components alone.
RIDGE = 0.1  # as a share of the neighbours' mean squared distance
FAR = 1e30


def coreset(grids: Spool, size: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """At most `size` patches that cover the grids', as (M, d), and the number of each one's grid.

    Each round draws patches in proportion to their squared distance from those drawn so far, as
    k-means‖ does (Bahmani et al. 2012). Time is linear in the patches, and a plain background
    takes few places.
    """
    counts = torch.tensor([shape[:2].numel() for shape in grids.shapes])
    starts, random = counts.cumsum(0) - counts, torch.Generator().manual_seed(seed)
    distances, rows, owners = torch.full((int(counts.sum()),), FAR), list[torch.Tensor](), []
    for number, count in enumerate(map(len, torch.arange(size)[: len(distances)].chunk(ROUNDS))):
        if number:
            new = rows[-1][:, :SEARCH_DIMENSIONS].contiguous()
            # In place: small results that are kept between large temporaries fragment the heap.
            for grid, own in zip(grids, distances.split(counts.tolist()), strict=True):
                own.clamp_(max=_nearest_distances(grid.flatten(0, 1), new).cpu().clamp_min(1e-6))
        drawn = torch.multinomial(distances / distances.max(), count, generator=random).sort()[0]
        distances[drawn] = 0
        owners.append(owner := torch.searchsorted(starts, drawn, right=True) - 1)
        rows.append(torch.empty(count, grids.shapes[0][-1], device=grids.device))
        for n in owner.unique():
            rows[-1][owner == n] = grids[n].flatten(0, 1)[drawn[owner == n] - starts[n]]
    return torch.cat(rows), torch.cat(owners)


def _nearest_distances(patches: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """(N,) squared distances to the nearest of `others`, in the dimensions that those have."""
    patches, lengths = patches[:, : others.shape[1]], others.square().sum(1)
    parts = (lengths.addmm(x, others.T, alpha=-2).amin(1) for x in patches.split(CELLS_AT_ONCE))
    return torch.cat(list(parts)) + patches.square().sum(1)


@dataclass
class PatchBank(PatchDetector):
    """Each patch against the best blend of its `k` nearest in a bank of `size` normal patches.

    The residual is h − Σ w_i·n_i, for the weights that sum to 1 and minimise its squared length
    plus λ·‖w‖². With k = 1 it is PatchCore's distance (Roth et al. 2022); a blend also explains
    what lies between the bank's patches, so a small bank serves.
    """

    size: int = 8192
    k: int = 16

    def _learn(self, grids: Spool, folds: Sequence[int], seed: int) -> Callable[[int], State]:
        bank, owners = coreset(grids, self.size, seed)
        halves = bank[:, :SEARCH_DIMENSIONS].square().sum(1) / 2
        fold_of = torch.tensor(folds)[owners].to(bank.device)
        kept = {"bank": bank, OWNERS: owners.to(bank.device)}
        return lambda fold: kept | {"halves": halves.masked_fill(fold_of == fold, FAR)}

    def keep(self, rows: torch.Tensor) -> None:
        """Drop the bank's patches outside this mask."""
        self.state = self.state | {k: self.state[k][rows] for k in ("bank", OWNERS, "halves")}

    @staticmethod
    def solve(matrices: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        """(N, k) solutions of N positive definite systems."""
        return torch.linalg.solve_ex(matrices, vectors).result

    def _residuals(self, patches: torch.Tensor) -> torch.Tensor:
        bank, halves = self.state["bank"], self.state["halves"]
        nearness = halves.addmm(
            patches[:, :SEARCH_DIMENSIONS], bank[:, :SEARCH_DIMENSIONS].T, beta=-1
        )
        near = nearness.topk(min(self.k, max(1, len(bank) // 2)), sorted=False).indices
        offsets = bank.index_select(0, near.flatten()).unflatten(0, near.shape)
        offsets -= patches[:, None]
        gram = offsets @ offsets.mT
        eye = torch.eye(near.shape[1], device=gram.device)
        diagonal = (gram * eye).sum(2)
        ridge = RIDGE * diagonal.mean(1) + 1e-6
        weights = self.solve(gram + ridge[:, None, None] * eye, torch.ones_like(diagonal))
        return -((weights / weights.sum(1, keepdim=True))[:, None] @ offsets)[:, 0]
