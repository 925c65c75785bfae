"""Which images each step sees, and getting their pixels to the device."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ood_models.batching import batched_indices, prefetch_map
from ood_models.data.imageset import ImageSet
from ood_models.networks.preprocessing import Preprocessing

RESIDENT_BYTES = 1 << 30
DECODED_AT_ONCE = 256


@dataclass(frozen=True)
class Order:
    """Which images each step sees: shuffled each epoch by the seed, whatever the worker count."""

    images: int
    batch_size: int
    seed: int

    @property
    def batch(self) -> int:
        """How many images a step sees."""
        return min(self.batch_size, self.images)

    @property
    def steps_per_epoch(self) -> int:
        return self.images // self.batch

    def rows(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """The row numbers of each step's images, from step `start` up to `stop`."""
        shuffled = None
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if shuffled is None or position == 0:
                shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.images)
            yield shuffled[position * self.batch : (position + 1) * self.batch]


class Batch(NamedTuple):
    """Decoded images on the device, with their labels."""

    squares: torch.Tensor  # (N, 3, side, side) uint8
    labels: torch.Tensor
    readable: torch.Tensor  # 1.0, or 0.0 for an image that must not count


class Batches:
    """Loads batches. A set within RESIDENT_BYTES stays on the device; a larger one streams."""

    def __init__(self, images: ImageSet, preprocessing: Preprocessing, device: str) -> None:
        self.images, self.preprocessing, self.device = images, preprocessing, device
        self.side = images.longest_side(preprocessing.scaled_side)
        self.unreadable: dict[str, str] = {}
        self._resident: Batch | None = None
        if 3 * self.side**2 * len(images) <= RESIDENT_BYTES:
            parts = self.of(batched_indices(len(images), DECODED_AT_ONCE))
            self._resident = Batch(*map(torch.cat, zip(*parts, strict=True)))

    def of(self, wanted: Iterable[np.ndarray]) -> Iterator[Batch]:
        """A batch for each array of row numbers."""
        if self._resident:
            for rows in wanted:
                index = torch.from_numpy(rows.copy()).to(self.device, non_blocking=True)
                yield Batch(*(each[index] for each in self._resident))
            return
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            for batch in prefetch_map(pool, self._read, wanted, threads):
                yield Batch(*(each.to(self.device, non_blocking=True) for each in batch))

    def _read(self, rows: np.ndarray) -> Batch:
        """Decode these rows. An unreadable image is noted, and given no weight."""
        images = self.images.take(rows)
        squares, failures = self.preprocessing.read(images.verified(), self.side)
        self.unreadable.update({images.ids[row]: str(why) for row, why in failures.items()})
        readable = torch.tensor([float(row not in failures) for row in range(len(rows))])
        return Batch(squares, torch.tensor(images.labels), readable)
