"""A float32 matrix that moves to a temporary file when it is too large for memory."""

import tempfile
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

LARGEST_IN_MEMORY = 512 << 20


def empty_matrix(rows: int, width: int) -> Any:
    """An uninitialised (rows, width) float32 array or, if large, a file-backed stand-in."""
    if 4 * rows * width <= LARGEST_IN_MEMORY:
        return np.empty((rows, width), np.float32)
    file = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the matrix.
    return _Spilled(file, width, np.arange(rows))


@dataclass(frozen=True, eq=False)
class _Spilled:
    """A matrix in a temporary file. Selecting rows gives an array, or a view if still too large."""

    file: IO[bytes]
    width: int
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.width

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Any) -> Any:
        rows = self.rows[chosen]
        if 4 * len(rows) * self.width > LARGEST_IN_MEMORY:
            return replace(self, rows=rows)
        # Mapped anew each time, so that pages once read do not stay in the process.
        return np.array(np.memmap(self.file, np.float32, "r").reshape(-1, self.width)[rows])

    def __setitem__(self, chosen: np.ndarray, values: np.ndarray) -> None:
        # Written, not mapped: on a full disk that is an error, where a mapping would crash.
        for row, value in zip(self.rows[chosen].tolist(), values, strict=True):
            self.file.seek(4 * row * self.width)
            self.file.write(value.tobytes())
        self.file.flush()
