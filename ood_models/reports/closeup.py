"""Figures of one detector: its scores, its features, and the images that it gets most wrong."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.features.cache import Extracted
from ood_models.features.embeddings import l2_normalise
from ood_models.features.references import ID
from ood_models.reports import figures
from ood_models.reports.page import ImageRow, pictures, thumbnails
from ood_models.reports.reading import MISTAKES
from ood_models.reports.records import Scored
from ood_models.storage.artifact import Artifact, make_key

VERSION = 6  # Raise it when a figure changes.
EXAMPLE_QUANTILES, MISTAKES_SHOWN, TSNE_POINTS = (0.05, 0.5, 0.95), 8, 150


@dataclass(frozen=True)
class Group:
    """Test images plotted as one series: (N,) rows of `source`, their scores and OOD decisions."""

    source: Extracted
    rows: np.ndarray
    scores: np.ndarray
    flagged: np.ndarray


def groups(scored: Scored) -> dict[str, Group]:
    """The test images by name: the normal ones, then each OOD set or, in a sweep, all others."""
    table, normal = scored.table(), scored.fitting.normal
    scores, flagged, sets = (table[name].to_numpy() for name in ("score", "is_ood", "set"))
    found = {}
    for name, features in scored.fitting.sets.tests.items():
        own = sets == name
        group = Group(features.load(), np.arange(own.sum()), scores[own], flagged[own])
        found["ID test" if name == ID else name] = group
    if normal is None:
        return found
    (test,) = found.values()
    inside = test.source.images.labels == test.source.images.classes.index(normal)
    parts = {"ID test": inside, "Other classes": ~inside}
    return {
        name: Group(test.source, test.rows[rows], scores[rows], flagged[rows])
        for name, rows in parts.items()
    }


def cached(scored: list[Scored], draw: Callable[[], Mapping[str, bytes]]) -> dict[str, bytes]:
    """The figures that `draw` returns, cached under `scored`'s keys, as drawing takes seconds."""
    scores = [each.fitting.scores for each in scored]
    key = make_key(VERSION, [each.key for each in scores])
    artifact = Artifact(scores[0].store, f"figures/{key}")
    if not artifact.exists():
        artifact.write(draw())
    return {name: artifact.read(name) for name in artifact.names()}


def draw(scored: Scored) -> dict[str, bytes]:
    """The score histogram and the t-SNE plot as PNGs, by file name."""
    fitting = scored.fitting
    train = fitting.normal_set().features.embeddings
    points = {"ID train": train[evenly_spaced(len(train), TSNE_POINTS)]}
    scores, examples = {}, {}
    for name, group in groups(scored).items():
        count, scores[name] = len(group.rows), group.scores
        chosen = np.argsort(group.scores)[[int(share * count) for share in EXAMPLE_QUANTILES]]
        shown = thumbnails(group.source.images, group.rows[chosen], fitting.features.pixel_range)
        examples[name] = list(zip(group.scores[chosen], shown, strict=True))
        plotted = group.rows[evenly_spaced(count, TSNE_POINTS)]
        points[name] = group.source.features.embeddings[plotted]
    threshold = fitting.scores.read_json("metrics.json")["threshold"]
    return {
        "scores.png": figures.distributions(scores, threshold, examples),
        "features.png": figures.tsne({name: l2_normalise(rows) for name, rows in points.items()}),
    }


def worst_mistakes(scored: Scored) -> list[ImageRow]:
    """For each group, a strip of its wrongly judged images, the most confident mistakes first."""
    strips, pixel_range = [], scored.fitting.features.pixel_range
    for position, (name, group) in enumerate(groups(scored).items()):
        is_ood, images = position > 0, group.source.images
        wrong = np.flatnonzero(group.flagged != is_ood)
        shown = wrong[np.argsort(group.scores[wrong] * (1 if is_ood else -1))[:MISTAKES_SHOWN]]
        rows, scores = group.rows[shown], group.scores[shown]
        captions = [
            f"{images.classes[images.labels[r]]}, {s:.3g}"
            for r, s in zip(rows, scores, strict=True)
        ]
        verdict = "let through" if is_ood else "flagged"
        title = f"{name}: {len(wrong):,} of {len(group.rows):,} {verdict}"
        strips.append(
            ImageRow(title, pictures(images, rows, captions, pixel_range), reading=MISTAKES)
        )
    return strips
