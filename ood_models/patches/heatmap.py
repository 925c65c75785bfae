"""A grid of scores over an image: as pixels, as a box round its peak, and as a picture."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from PIL import Image
from scipy import ndimage

from ood_models.storage.artifact import parquet_bytes

WORST_CELLS = 10
BOX = ("box_left", "box_top", "box_right", "box_bottom")
BOX_LEVEL, BOX_STEPS = 0.5, 4  # The box holds what is above half the peak, to a quarter of a cell.
# Map values, and the red, green, blue and opacity that an overlay gives them.
LEVELS = (0.7, 1.0, 1.5, 2.5)
COLOURS = ((255, 230, 0, 0), (255, 200, 0, 100), (255, 90, 0, 140), (225, 0, 30, 160))


def pool(cells: np.ndarray) -> float:
    """An image's score: the mean of its highest few cells, however large it is."""
    return float(np.sort(cells, axis=None)[-WORST_CELLS:].mean())


@dataclass(frozen=True, eq=False)
class Heatmap:
    """(rows, columns) `cells` over a view. 0 is usual, and one normal image in twenty reaches 1."""

    cells: np.ndarray
    frame: np.ndarray  # (2, 3): from shares of the view's width and height to the image's
    shape: tuple[int, int]  # the image's height and width

    @property
    def score(self) -> float:
        return pool(self.cells)

    def pixels(self, shape: tuple[int, int] | None = None) -> np.ndarray:
        """A float32 array of this height and width, or the image's. It is 0 outside the view."""
        height, width = shape or self.shape
        to_view = np.linalg.inv(np.vstack([self.frame, [0, 0, 1]]))[:2]
        to_cells = to_view * np.array(self.cells.shape)[::-1, None] / [width, height, 1]
        return np.array(
            Image.fromarray(self.cells).transform(
                (width, height),
                Image.Transform.AFFINE,
                to_cells.ravel().tolist(),
                Image.Resampling.BILINEAR,
            )
        )

    def box(self) -> dict[str, int]:
        """The `BOX` of the region round the highest score, in the image's pixels."""
        rows, columns = (BOX_STEPS * n for n in self.cells.shape)
        fine = Heatmap(self.cells, np.eye(2, 3), (rows, columns)).pixels()
        regions = ndimage.label(fine >= min(BOX_LEVEL * fine.max(), fine.max()))[0]
        ys, xs = np.nonzero(regions == regions.flat[fine.argmax()])
        corners = [[(xs + x) / columns, (ys + y) / rows] for x in (0, 1) for y in (0, 1)]
        shares = self.frame[:, :2] @ np.hstack(corners) + self.frame[:, 2:]
        ends = np.array([shares.min(axis=1), shares.max(axis=1)]).clip(0, 1) * self.shape[::-1]
        return dict(zip(BOX, map(int, [*np.floor(ends[0]), *np.ceil(ends[1])]), strict=True))

    def over(self, image: Image.Image) -> Image.Image:
        """The image, at any size, tinted from yellow to red where it is unusual."""
        steps = np.linspace(0, LEVELS[-1], 256)
        palette = np.stack([np.interp(steps, LEVELS, each) for each in np.transpose(COLOURS)], 1)
        levels = (self.pixels(image.size[::-1]) * (255 / LEVELS[-1])).clip(0, 255).astype(np.uint8)
        tint, shown = Image.fromarray(palette.astype(np.uint8)[levels]), image.convert("RGB")
        shown.paste(tint, mask=tint)
        return shown


def heatmaps_bytes(heatmaps: Iterable[Heatmap]) -> bytes:
    """A Parquet file with a row for each."""
    rows = [{"cells": list(h.cells), "frame": list(h.frame), "shape": h.shape} for h in heatmaps]
    return parquet_bytes(pa.Table.from_pylist(rows))


def read_heatmaps(table: pa.Table) -> list[Heatmap]:
    """From the table that `heatmaps_bytes` wrote."""
    rows = (row for batch in table.to_batches(16) for row in batch.to_pylist())
    return [
        Heatmap(np.array(row["cells"], np.float32), np.array(row["frame"]), tuple(row["shape"]))
        for row in rows
    ]
