"""Features as arrays, and the classifier head that turns them into logits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

import numpy as np

from ood_models.errors import UserError

T = TypeVar("T")
HeadKind = Literal["linear", "cosine"]
CHUNK_ROWS = 2048
POOLED = "pooled"  # the usual readout


def squared_lengths(rows: np.ndarray) -> np.ndarray:
    """Each row's squared length."""
    return np.einsum("nd,nd->n", rows, rows)


def l2_normalise(embeddings: np.ndarray) -> np.ndarray:
    """Rows scaled to length 1, in float64. An all-zero row stays zero."""
    rows = embeddings.astype(np.float64)
    rows /= np.maximum(np.sqrt(squared_lengths(rows)), 1e-30)[:, None]
    return rows


@dataclass(frozen=True, eq=False)
class Head:
    """A classifier's last layer: h·Wᵀ + b, or for the cosine kind scale·cos(h, w_k)."""

    weight: np.ndarray  # (K, d)
    bias: np.ndarray  # (K,); zeros for the cosine kind
    kind: HeadKind = "linear"
    scale: float = 1.0

    def cosines(self, embeddings: np.ndarray) -> np.ndarray:
        """(N, K) cosines between each embedding and each class's weights."""
        return l2_normalise(embeddings) @ l2_normalise(self.weight).T

    def logits(self, embeddings: np.ndarray) -> np.ndarray:
        """(N, K) float64 logits for (N, d) embeddings."""
        if self.kind == "cosine":
            return self.scale * self.cosines(embeddings)
        return embeddings.astype(np.float64) @ self.weight.T + self.bias


@dataclass(frozen=True, eq=False)
class Features:
    """`embeddings` (N, d) as the network gave them, with (N,) class numbers as `labels`.

    `network` names what made them, so that two kinds never mix. `head`, `second` and `noise` are
    there for the detectors that need them.
    """

    embeddings: np.ndarray
    labels: np.ndarray
    network: str = ""
    head: Head | None = None
    second: "Features | None" = None  # the same images through a second network
    held_out: "Features | None" = None  # while fitting: ID images that no network trained on
    noise: "Features | None" = None  # while fitting: images of Gaussian noise

    @property
    def logits(self) -> np.ndarray:
        """(N, K) outputs of the head. A readout may put more columns after those that it takes."""
        head = required(self.head, "a classifier's head")
        return head.logits(self.embeddings[:, : head.weight.shape[1]])

    @property
    def unseen(self) -> "Features":
        """The held-out features if any, else these: a network is overconfident on what it saw."""
        return self if self.held_out is None else self.held_out

    def __len__(self) -> int:
        return len(self.embeddings)

    def take(self, rows: np.ndarray | slice) -> Self:
        """The rows at these indices, mask or slice."""
        second = None if self.second is None else self.second.take(rows)
        return replace(
            self, embeddings=self.embeddings[rows], labels=self.labels[rows], second=second
        )

    def chunks(self) -> Iterator[Self]:
        """A few thousand rows at a time, which bounds the memory of whatever is made from them."""
        for start in range(0, len(self), CHUNK_ROWS):
            yield self.take(slice(start, start + CHUNK_ROWS))


def required(value: T | None, what: str) -> T:
    """The value, or an error that names `what` is missing."""
    if value is None:
        raise UserError(f"This needs {what}, which these features lack.")
    return value
