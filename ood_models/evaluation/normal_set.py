"""The normal images as a detector learns from them: copies grouped, strays marked, then split."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import bdtrc

from ood_models.data.imageset import merge_groups
from ood_models.data.split import Split, fold_numbers, make_split
from ood_models.detectors import Detector
from ood_models.detectors.gaussian import class_means
from ood_models.evaluation.calibration import (
    Calibration,
    conformal_rank,
    images_needed,
    is_rare,
    nearest_mean,
)
from ood_models.features.embeddings import Features, l2_normalise
from ood_models.features.neighbours import near_copies, strays

SIGNIFICANCE = 0.05


@dataclass(frozen=True, eq=False)
class NormalSet:
    """Training features, row for row with their groups and with whether each is a stray.

    If `features.held_out` is set, those images calibrate. Otherwise these are split to do so.
    """

    features: Features
    groups: np.ndarray
    strays: np.ndarray
    tpr: float

    @classmethod
    def of(cls, features: Features, groups: np.ndarray, tpr: float, trim: bool = True) -> Self:
        """Merge the (N,) `groups` of near-copies and, with `trim`, mark the strays."""
        if features.held_out is None:
            copies = near_copies(features)
            if len(set(copies)) < images_needed(tpr):  # A chance likeness must not cause a refusal.
                copies = near_copies(features, strictness=2)
            groups = merge_groups(groups, copies.astype(str).tolist())
        _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
        found = np.zeros(len(features), bool)
        if trim:  # One image stands for its group, so that copies cannot vouch for each other.
            found[np.sort(first)] = strays(features.take(np.sort(first)), tpr)
        return cls(features, groups, found[first][group_of], tpr)

    def split(self, detector: Detector, seed: int) -> Split:
        """The rows that fit and calibrate `detector`. Strays only calibrate."""
        if self.features.held_out is None:
            labels = self.features.labels
            split = make_split(self.groups, labels, seed, self.tpr, detector.cross_fits)
        else:
            split = Split(np.arange(len(self.features)), [], 0)
        trimmed = split.without(self.strays)
        smallest = min(map(len, [trimmed.fit, *(fit for fit, _ in trimmed.folds)]))
        return trimmed if detector.trims and smallest >= detector.fewest_images else split

    def fit(self, detector: Detector, seed: int) -> Detector:
        """Fit the detector on its split's rows."""
        return detector.fit(self.features.take(self.split(detector, seed).fit))

    def calibrate(self, fitted: Detector, seed: int) -> Calibration:
        """Set the threshold on the detector's own `held_out_scores`."""
        return self.calibration(fitted, seed, self.held_out_scores(fitted, seed)[1], self.strays)

    def held_out_scores(self, fitted: Detector, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that calibrate, and each one's score from a detector not fitted on it.

        If separate images calibrate, the scores are theirs, and there are no rows.
        """
        features, split = self.features, self.split(fitted, seed)
        if features.held_out is not None:
            return np.empty(0, int), fitted.score(features.held_out)
        parts = [
            (fitted if np.array_equal(fit, split.fit) else replace(fitted).fit(features.take(fit)))
            .score(features.take(scored))
            for fit, scored in split.folds
        ]  # fmt: skip
        return np.concatenate([scored for _, scored in split.folds]), np.concatenate(parts)

    def calibration(
        self, fitted: Detector, seed: int, scores: np.ndarray, strays: np.ndarray
    ) -> Calibration:
        """From scores in the order of `held_out_scores`, and the (N,) mask of strays."""
        features, split = self.features, self.split(fitted, seed)
        if features.held_out is not None:
            means = self._class_means()
            return self._with_classes(scores, scores, nearest_mean(features.held_out, means), means)
        rows = np.concatenate([scored for _, scored in split.folds])
        count = sum(len(scored) for _, scored in split.folds[: split.shared])
        return self.calibration_on(rows, scores, count, strays)

    def calibration_on(
        self, rows: np.ndarray, scores: np.ndarray, count: int, strays: np.ndarray
    ) -> Calibration:
        """From the held-out scores of `rows`. All but the first `count` serve only their class."""
        shared = _capped(scores[:count], strays[rows[:count]], self.tpr)
        return self._with_classes(shared, scores, self.features.labels[rows], self._class_means())

    def out_of_fold(self, detector: Detector, seed: int) -> np.ndarray:
        """Every training image's score from a detector that was fitted without its group."""
        features, scores = self.features, np.empty(len(self.features))
        folds = fold_numbers(self.groups, features.labels, seed)
        trims = not self.strays[self.split(detector, seed).fit].any()
        for fold in np.unique(folds):
            fit = features.take((folds != fold) & ~(self.strays & trims))
            scores[folds == fold] = replace(detector).fit(fit).score(features.take(folds == fold))
        return scores

    def _class_means(self) -> np.ndarray:
        """(K, d) unit-length means, with zeros for a class that has no images."""
        labels, means = class_means(self.features, lambda chunk: l2_normalise(chunk.embeddings))
        every = np.zeros((labels.max() + 1, means.shape[1]), np.float32)
        every[labels] = l2_normalise(means)
        return every

    def _with_classes(
        self, shared: np.ndarray, scores: np.ndarray, labels: np.ndarray, means: np.ndarray
    ) -> Calibration:
        """Keep the scores of the rare classes, and of any that is flagged significantly often."""
        counts = np.bincount(self.features.labels)
        scored = np.bincount(labels, minlength=len(counts))
        above = labels[scores > Calibration(shared).threshold(self.tpr)]
        chance = bdtrc(np.bincount(above, minlength=len(counts)) - 1, scored, 1 - self.tpr)
        apart = (scored > 0) & (is_rare(counts) | (chance < SIGNIFICANCE / len(counts)))
        if np.count_nonzero(counts) < 2 or not apart.any():
            return Calibration(shared)
        own = {label: scores[labels == label] for label in np.flatnonzero(apart).tolist()}
        return Calibration(shared, means, own)


def _capped(scores: np.ndarray, is_stray: np.ndarray, tpr: float) -> np.ndarray:
    """The scores, where a stray's that would be the threshold is moved towards the one below it.

    Otherwise that stray would pass half of its kind. No score changes rank, and it happens only if
    the images flagged, with that stray, are within the share 1 − tpr.
    """
    order, at = np.argsort(scores), conformal_rank(len(scores), tpr) - 1
    scores = scores[order]
    if at >= tpr * len(scores) - 1e-9 and is_stray[order[at]]:
        below = scores[at - 1]
        scores[at] = min((below + scores[at]) / 2, 2 * below - np.median(scores[:at]))
    return scores
