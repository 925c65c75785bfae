"""Grids of features in a temporary file, so that memory does not grow with their number."""

import tempfile
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import torch


class Spool(Sequence[torch.Tensor]):
    """A list of tensors that are kept on disk in float16, and read back to `device` in float32."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._file: Any = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as we do.
        self._places: list[tuple[int, torch.Size]] = []
        for each in tensors:
            self._places.append((self._file.tell(), each.shape))
            self._file.write(each.half().numpy(force=True).tobytes())
            self.device = each.device

    def __len__(self) -> int:
        return len(self._places)

    @property
    def shapes(self) -> list[torch.Size]:
        return [shape for _, shape in self._places]

    def __getitem__(self, index: Any) -> Any:
        start, shape = self._places[index]
        self._file.seek(start)
        self._file.readinto(values := np.empty(shape, np.float16))
        return torch.from_numpy(values).to(self.device).float()

    def take(self, indices: Iterable[int]) -> Self:
        """The tensors at these indices, in the same file."""
        part = copy(self)
        part._places = [self._places[index] for index in indices]
        return part
