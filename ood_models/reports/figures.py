"""Figures as PNG bytes."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

MOST_ANNOTATED, MOST_LABELLED = 20, 60


def auroc_matrix(
    title: str,
    rows: Sequence[str],
    columns: Sequence[str],
    values: Sequence[Sequence[float | None]],
) -> bytes:
    """The paper's Table A2 as a heat map. Darker cells are the pairs that are harder to part."""
    percent = 100 * np.array(values, dtype=float)
    width, height = (3 + 0.42 * min(len(names), 30) for names in (columns, rows))
    figure = Figure(figsize=(width + 1, height), layout="constrained")
    axes = figure.subplots()
    low = min(90, np.nanmin(percent))
    image = axes.imshow(percent, cmap="Blues_r", vmin=low, vmax=100)
    image.set_cmap(image.get_cmap().with_extremes(bad="0.85"))
    figure.colorbar(image, label="AUROC (%)", shrink=0.6)
    axes.set(xlabel="OOD class", ylabel="Normal class")
    axes.set_title(title, parse_math=False)
    if len(columns) <= MOST_LABELLED:
        tilted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(columns)), _short(columns), parse_math=False, **tilted)
        axes.set_yticks(range(len(rows)), _short(rows), parse_math=False)
    if len(columns) <= MOST_ANNOTATED:
        for y, x in np.argwhere(~np.isnan(percent)):
            colour = "white" if percent[y, x] < (low + 100) / 2 else "black"
            cell = axes.text(
                x, y, f"{percent[y, x]:.1f}", ha="center", va="center", size=8, c=colour
            )
            cell.set_in_layout(False)
    return _png(figure)


def _short(names: Sequence[str]) -> list[str]:
    return [name if len(name) <= 30 else name[:29] + "…" for name in names]


def collapse_against_auroc(points: Mapping[str, Mapping[str, float]]) -> bytes:
    """The DML supplement's Figure 1: each half of DML against the collapse that should help it."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    pairs = ("wfc", "max-norm"), ("cfc", "max-cosine")
    for axes, (measure, detector) in zip(figure.subplots(1, 2), pairs, strict=True):
        for name, point in points.items():
            axes.scatter(point[measure], 100 * point[detector], label=name)
        axes.set(xlabel=measure.upper(), ylabel=f"Mean AUROC of {detector} (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return _png(figure)


def _png(figure: Figure) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()
