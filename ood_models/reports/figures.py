"""Figures as PNG bytes."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from PIL import Image

from ood_models.reports.page import Picture
from ood_models.reports.reading import FIGURES

MOST_ANNOTATED, MOST_LABELLED = 20, 60
WIDTH = 4.8  # inches, at which the text is 10 px high on a phone
MOST_NUMBERED = 12  # columns of a matrix, whose cells then have room for a number
# Matplotlib's own font lacks most Asian scripts, and it tries another only if that is named.
_OTHER_SCRIPTS = {"Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS"}
LABEL_FONT: dict[str, Any] = {
    "parse_math": False,
    "fontfamily": ["DejaVu Sans", *sorted(_OTHER_SCRIPTS & set(get_font_names()))],
}


def shown(captions: Mapping[str, str], drawn: Mapping[str, bytes]) -> list[Picture]:
    """Those of the captioned files that were drawn, each with how to read it."""
    return [Picture(captions[f], FIGURES[f], drawn[f]) for f in captions if f in drawn]


def auroc_matrix(
    title: str,
    rows: Sequence[str],
    columns: Sequence[str],
    values: Sequence[Sequence[float | None]],
) -> bytes:
    """A heat map of AUROC, normal classes by OOD classes, as in MOOD's Table A2.

    Darker cells are the pairs that are harder to separate. A None is grey.
    """
    percent = 100 * np.array(values, dtype=float)
    width = max(WIDTH, 1.5 + 0.17 * min(len(columns), MOST_LABELLED))
    height = 2 + (width - 1.2) * len(rows) / len(columns)
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    low = min(90, np.nanmin(percent))
    image = axes.imshow(percent, cmap="Blues_r", vmin=low, vmax=100)
    image.set_cmap(image.get_cmap().with_extremes(bad="0.85"))
    figure.colorbar(image, label="AUROC (%)", shrink=0.7, location="bottom")
    axes.set(xlabel="OOD class", ylabel="Normal class")
    axes.set_title(title, **LABEL_FONT)
    if len(columns) <= MOST_LABELLED:
        tilted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(columns)), _truncate(columns, 14), **LABEL_FONT, **tilted)
        axes.set_yticks(range(len(rows)), _truncate(rows, 14), **LABEL_FONT)
    if len(columns) <= MOST_NUMBERED:
        for y, x in np.argwhere(~np.isnan(percent)):
            colour = "white" if percent[y, x] < (low + 100) / 2 else "black"
            cell = axes.text(
                x, y, f"{percent[y, x]:.3g}", ha="center", va="center", size=8, c=colour
            )
            cell.set_in_layout(False)
    return _png(figure)


def _truncate(names: Sequence[str], most: int = 30) -> list[str]:
    return [name if len(name) <= most else name[: most - 1] + "…" for name in names]


def collapse_against_auroc(points: Mapping[str, Mapping[str, float]]) -> bytes:
    """Scatter plots of MaxNorm's AUROC against WFC, and of MaxCosine's against CFC.

    WFC and CFC measure feature collapse. This is Figure 1 of the DML supplement.
    """
    figure = Figure(figsize=(WIDTH, 6.5), layout="constrained")
    pairs = ("wfc", "max-norm"), ("cfc", "max-cosine")
    for axes, (measure, detector) in zip(figure.subplots(2), pairs, strict=True):
        for point in points.values():
            axes.scatter(point[measure], 100 * point[detector])
        axes.set(xlabel=measure.upper(), ylabel=f"Mean AUROC of {detector} (%)")
    _legend(figure, axes.collections, points)
    return _png(figure)


def roc_curves(pairs: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> bytes:
    """A ROC curve for each name's (ID scores, OOD scores).

    The x axis is logarithmic, since good detectors differ only at the far left.
    """
    figure = Figure(figsize=(WIDTH, 4.3), layout="constrained")
    axes, kept = figure.subplots(), np.linspace(0, 1, 401)
    # From the second colour, since the other figures give the first to the ID set.
    for number, (normal, ood) in enumerate(pairs.values(), 1):
        let_through = np.searchsorted(np.sort(ood), np.quantile(normal, kept), "right") / len(ood)
        axes.plot(100 * let_through, 100 * kept, "-" if number <= 10 else "--", color=f"C{number}")
    axes.set_xscale("symlog", linthresh=0.1, linscale=0.3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axhline(95, color="0.6", linewidth=0.8, linestyle=":")
    axes.set(xlabel="OOD let through (%)", ylabel="ID kept (%)", xlim=(0, 100), ylim=(40, 100.5))
    if len(pairs) <= MOST_ANNOTATED:
        _legend(figure, axes.lines[:-1], pairs)
    return _png(figure)


def distributions(
    scores: Mapping[str, np.ndarray],
    threshold: float,
    examples: Mapping[str, Sequence[tuple[float, Image.Image]]],
) -> bytes:
    """A histogram of each set's scores, above example images placed at their own scores.

    `examples` holds (score, image) pairs for each set. This is MOOD's Figure A2.
    """
    figure = Figure(figsize=(WIDTH, 3.3 + 0.6 * len(scores)), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2.6, 0.6 * len(scores)])
    ends = [*np.concatenate([np.quantile(s, [0.01, 0.97]) for s in scores.values()]), threshold]
    bins = np.histogram_bin_edges(ends, 60)
    for row, (name, values) in enumerate(scores.items()):
        shares = np.histogram(values, bins)[0] / len(values)
        top.stairs(100 * shares, bins, fill=True, alpha=0.5, color=f"C{row}")
        for score, image in examples[name]:
            picture = OffsetImage(np.asarray(image.resize((64, 64))), zoom=0.5)
            frame = {"edgecolor": f"C{row}", "linewidth": 2}
            bottom.add_artist(AnnotationBbox(picture, (score, row), pad=0.1, bboxprops=frame))
    line = top.axvline(threshold, color="black", linestyle="--", linewidth=1)
    bottom.axvline(threshold, color="black", linestyle="--", linewidth=1)
    top.set(ylabel="Share of images (%)")
    bottom.set(xlabel="Score", ylim=(len(scores) - 0.5, -0.5), yticks=[])
    _legend(figure, [*top.patches, line], [*scores, "Threshold"])
    return _png(figure)


def tsne(features: Mapping[str, np.ndarray]) -> bytes:
    """A t-SNE plot of each set's (N, d) features, as in MOOD's Figure A1.

    The first set is grey, so that the others have the same colours as in the other figures.
    """
    from sklearn.manifold import TSNE

    rows = np.vstack(list(features.values()))
    # A little noise keeps identical features, which t-SNE cannot place, apart.
    rows = rows + np.random.default_rng(0).normal(0, 1e-6, rows.shape)
    coords = TSNE(
        perplexity=min(30, len(rows) / 4), max_iter=400, init="random", random_state=0
    ).fit_transform(rows)
    figure = Figure(figsize=(WIDTH, 4.3), layout="constrained")
    axes = figure.subplots(subplot_kw={"xticks": [], "yticks": []})
    for row, part in enumerate(np.split(coords, np.cumsum(list(map(len, features.values())))[:-1])):
        axes.scatter(part[:, 0], part[:, 1], s=12, color=f"C{row - 1}" if row else "0.7")
    _legend(figure, axes.collections, features)
    return _png(figure)


def reliability(curves: Mapping[str, Sequence[Sequence[float]]]) -> bytes:
    """A reliability diagram from each classifier's (share, confidence, accuracy) bins.

    Bins with under 1% of the images are left out.
    """
    figure = Figure(figsize=(WIDTH, 4.3), layout="constrained")
    axes = figure.subplots()
    for bins in curves.values():
        kept = 100 * np.array([each[1:] for each in bins if each[0] >= 0.01])
        axes.plot(*kept.T, marker="o", markersize=4)
    axes.axline((0, 0), slope=1, color="0.6", linestyle=":")
    axes.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 101), ylim=(0, 101))
    _legend(figure, axes.lines[:-1], curves)
    return _png(figure)


def _legend(figure: Figure, handles: Iterable[Any], names: Iterable[str]) -> None:
    """Add a legend below the axes, in as many columns as fit."""
    labels = _truncate(list(names))
    columns = 58 // (8 + max(map(len, labels)))
    legend = figure.legend(
        list(handles), labels, loc="outside lower center", ncols=columns, fontsize=9, frameon=False
    )
    for text in legend.get_texts():
        text.set(**LABEL_FONT)


def _png(figure: Figure) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return png.getvalue()
