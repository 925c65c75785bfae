"""One detector seen up close: its scores, its features, and the images that it gets most wrong."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ood_models.features import Extracted, unit
from ood_models.fitting import ID
from ood_models.reports import figures
from ood_models.reports.page import Strip, pictures, thumbnails
from ood_models.reports.records import Scored
from ood_models.rows import thinned
from ood_models.store import Artifact, make_key

VERSION = 3  # Raise it when a figure changes.
EXAMPLES, WORST, POINTS = (0.05, 0.5, 0.95), 8, 150


@dataclass(frozen=True)
class Group:
    """Some rows of a scored set."""

    source: Extracted
    rows: np.ndarray
    scores: np.ndarray

    def ranked(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and scores at these places, counted from the lowest score."""
        chosen = np.argsort(self.scores)[positions]
        return self.rows[chosen], self.scores[chosen]


def groups(scored: Scored) -> dict[str, Group]:
    """The normal test images first, then each OOD set's; in a sweep, the other classes'."""
    table, normal = scored.table(), scored.fitting.normal
    scores, sets = table["score"].to_numpy(), table["set"].to_numpy()
    found = {}
    for name, features in scored.tests.items():
        own = scores[sets == name]
        found["ID test" if name == ID else name] = Group(features.load(), np.arange(len(own)), own)
    if normal is None:
        return found
    (test,) = found.values()
    inside = test.source.images.labels == test.source.images.classes.index(normal)
    parts = {"ID test": inside, "Other classes": ~inside}
    return {name: Group(test.source, test.rows[rows], scores[rows]) for name, rows in parts.items()}


def cached(scored: list[Scored], draw: Callable[[], Mapping[str, bytes]]) -> dict[str, bytes]:
    """Drawing takes seconds, which a repeated run should not spend."""
    key = make_key(VERSION, [each.artifact.key for each in scored])
    artifact = Artifact(scored[0].artifact.store, f"figures/{key}")
    if not artifact.exists():
        artifact.write(draw())
    return {name: artifact.read(name) for name in artifact.names()}


def draw(scored: Scored) -> dict[str, bytes]:
    found = groups(scored)
    examples = {}
    for name, group in found.items():
        rows, scores = group.ranked((np.array(EXAMPLES) * len(group.rows)).astype(int))
        examples[name] = list(zip(scores, thumbnails(group.source.images, rows), strict=True))
    threshold = scored.artifact.read_json("metrics.json")["threshold"]
    train = scored.fitting.normal_images()[0].embeddings
    points = {"ID train": train[thinned(len(train), POINTS)]}
    for name, group in found.items():
        rows = group.rows[thinned(len(group.rows), POINTS)]
        points[name] = group.source.features.embeddings[rows]
    return {
        "scores.png": figures.distributions(
            {n: g.scores for n, g in found.items()}, threshold, examples
        ),
        "features.png": figures.tsne({name: unit(rows) for name, rows in points.items()}),
    }


def worst(scored: Scored) -> list[Strip]:
    strips = []
    for position, (name, group) in enumerate(groups(scored).items()):
        places = np.arange(min(WORST, len(group.rows)))
        rows, scores = group.ranked(places if position else -1 - places)
        images = group.source.images
        captions = [
            f"{images.classes[images.labels[r]]}, {s:.3g}"
            for r, s in zip(rows, scores, strict=True)
        ]
        title = (
            f"{name}: the lowest scores" if position else "Normal images with the highest scores"
        )
        strips.append(Strip(title, pictures(images, rows, captions)))
    return strips
