"""Finding what is wrong in a dataset from its own features, with no clean set."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.data.imageset import merge_groups
from ood_models.data.split import fold_numbers
from ood_models.detectors.knn import nearest, unit_rows
from ood_models.features.embeddings import Features
from ood_models.features.neighbours import beyond_fence, near_copies

PROBLEMS = ("outlier", "duplicate", "wrong_label", "leak")
MOST_REFERENCES = 20_000  # the sample from which neighbours and classes are learned
NEIGHBOUR_SHARE, FEWEST_NEIGHBOURS, MOST_OUTLIERS = 0.03, 5, 0.1
FOLDS, SMALLEST_CLASS, PENALTY, ODDS = 5, 5, 10.0, 4


@dataclass(frozen=True, eq=False)
class Audit:
    """(N,) arrays of findings. The first four are the masks that PROBLEMS names."""

    outlier: np.ndarray
    duplicate: np.ndarray  # true for every image of a set of copies but the first
    wrong_label: np.ndarray
    leak: np.ndarray  # true for an image with a copy, or a member of its group, in an earlier split
    distance: np.ndarray  # from the bulk of the images
    original: np.ndarray  # the row of the first of its copies
    leaked_from: np.ndarray  # the row of the first of its copies or of its group
    suggested: np.ndarray  # the class that the other images give it
    confidence: np.ndarray  # the probability that they give its own class

    @classmethod
    def of(
        cls, features: Features, splits: np.ndarray, groups: np.ndarray, labelled: np.ndarray
    ) -> Self:
        """`splits` numbers each image's split, in ascending order. All arrays are (N,)."""
        rows = np.arange(len(features))
        copies = near_copies(replace(features, labels=0 * rows))
        original = _first_of(copies)
        related = _first_of(merge_groups(groups, copies.astype(str).tolist()))
        distinct = np.unique(original)
        distance, outlier = np.zeros(len(rows)), np.zeros(len(rows), bool)
        distance[distinct] = _distance_from_bulk(features.take(distinct))
        outlier[distinct] = beyond_fence(distance[distinct], int(MOST_OUTLIERS * len(distinct)))
        distance, outlier = distance[original], outlier[original]
        suggested, confidence, odds = _classified(features, related, labelled & ~outlier)
        leak = splits != splits[related]
        masks = outlier, original != rows, odds > ODDS, leak
        return cls(*masks, distance, original, related, suggested, confidence)


def _first_of(groups: np.ndarray) -> np.ndarray:
    """(N,) the first row of each row's group."""
    _, first, member_of = np.unique(groups, return_index=True, return_inverse=True)
    return first[member_of]


def _distance_from_bulk(features: Features) -> np.ndarray:
    """(N,) tangents of the angle to the nearest few percent, which alike outliers cannot fill."""
    bank = unit_rows(features.take(evenly_spaced(len(features), MOST_REFERENCES // 10)))
    classes = len(np.unique(features.labels))
    k = max(FEWEST_NEIGHBOURS, round(min(NEIGHBOUR_SHARE, 0.3 / classes) * len(bank)))
    k = min(k + 1, len(bank))
    distances = np.concatenate(
        [nearest(c.embeddings, bank, k)[0][:, -1] for c in features.chunks()]
    )
    return np.tan(np.arccos((1 - distances).clip(0.05, 1)))


def _classified(
    features: Features, groups: np.ndarray, usable: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By logistic regression without its group: each image's class, P(its label), and their odds.

    Only the `usable` images, in classes that have enough of them, are judged.
    """
    from sklearn.linear_model import LogisticRegression

    labels, confidence = features.labels, np.ones(len(features))
    suggested, odds = labels.copy(), np.ones(len(labels))
    sizes = np.bincount(
        labels[usable & (groups == np.arange(len(labels)))], minlength=labels.max() + 1
    )
    usable = usable & (sizes >= SMALLEST_CLASS)[labels]
    if len(np.unique(labels[usable])) < 2:
        return suggested, confidence, odds
    folds = fold_numbers(groups, labels, 0) % FOLDS
    scale = 1 / unit_rows(features.take(evenly_spaced(len(labels), 2000))).var(axis=0).sum() ** 0.5
    for fold in np.unique(folds[usable]):
        fit, own = (
            np.flatnonzero(usable & (folds != fold)),
            np.flatnonzero(usable & (folds == fold)),
        )
        learned = features.take(fit[evenly_spaced(len(fit), MOST_REFERENCES)])
        model = LogisticRegression(C=PENALTY, max_iter=300)
        model.fit(scale * unit_rows(learned), learned.labels)
        own = own[np.isin(labels[own], model.classes_)]
        for rows in np.array_split(own, len(own) // 2048 + 1):
            chances = model.predict_proba(scale * unit_rows(features.take(rows)))
            suggested[rows] = model.classes_[chances.argmax(axis=1)]
            confidence[rows] = chances[labels[rows, None] == model.classes_]
            odds[rows] = chances.max(axis=1) / confidence[rows].clip(1e-12)
    return suggested, confidence, odds
