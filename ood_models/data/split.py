"""Which in-distribution images fit the detector, and which calibrate it."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.data.lookalikes import lookalikes
from ood_models.errors import UserError
from ood_models.evaluation.calibration import images_needed, is_rare
from ood_models.storage.artifact import checksum

FOLDS = 10
USUAL_HOLDOUT, SMALLEST_HOLDOUT = 100, 80  # images, and distinct ones among them
FEWEST_TO_TRAIN = 8


@dataclass(frozen=True, eq=False)
class Split:
    """The row indices that fit and calibrate a detector. The final one is fitted on `fit`.

    Each fold is (rows to fit on, rows to score). The scores of the first `shared` folds set the
    threshold: one fold in a plain hold-out, all in cross-fitting. Any further folds score only the
    rare classes, for their own thresholds.
    """

    fit: np.ndarray
    folds: list[tuple[np.ndarray, np.ndarray]]
    shared: int

    @property
    def cross_fitted(self) -> bool:
        """Whether the threshold comes from the scores of all folds, not from one hold-out."""
        return self.shared > 1

    def without(self, left_out: np.ndarray) -> "Split":
        """A copy that never fits on rows where the (N,) mask is true, but still scores them."""
        folds = [(fit[~left_out[fit]], scored) for fit, scored in self.folds]
        return Split(self.fit[~left_out[self.fit]], folds, self.shared)


def fewest_to_cross_fit(to_fit: int) -> int:
    """How many images it takes for every fold to have `to_fit` to fit on."""
    return math.ceil(to_fit * FOLDS / (FOLDS - 1))


def fewest_images(tpr: float, to_fit: int = 2) -> int:
    """How many images it takes to cross-fit and to calibrate at `tpr`."""
    return max(images_needed(tpr), fewest_to_cross_fit(to_fit))


def fold_numbers(groups: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """(N,) each image's fold, stratified by label, with each group in one fold.

    It depends on the images' content and the seed, not on the files' order.
    """
    distinct, first, member_of = np.unique(groups, return_index=True, return_inverse=True)
    fold = np.empty(len(distinct), dtype=int)
    fold[shuffled(distinct, labels[first], seed)] = np.arange(1, len(distinct) + 1) % FOLDS
    return fold[member_of]


def make_split(
    groups: np.ndarray, labels: np.ndarray, seed: int, tpr: float, cross_fits: bool = True
) -> Split:
    """Hold out a tenth of each class, or cross-fit where a tenth is too few to calibrate.

    `groups` and `labels` are (N,). A group, such as the copies of an image, stays on one side and
    counts once for calibration. Unless the detector `cross_fits`, the final one is fitted on the
    first fold's fitting rows only.
    """
    first, needed = np.sort(np.unique(groups, return_index=True)[1]), fewest_images(tpr)
    if len(first) < needed:
        raise UserError(
            f"{len(first)} distinct readable images cannot calibrate a threshold that keeps "
            f"{tpr:g} of them; it takes {needed}, where a group or a set of near-copies counts as "
            "one. Add images or lower --tpr."
        )
    fold = fold_numbers(groups, labels, seed)
    if not cross_fits and len(first) >= 2 * needed:
        merged = np.searchsorted(np.bincount(fold[first]).cumsum(), needed)
        fold = np.where(fold <= merged, 0, fold)
    elif len(groups) // FOLDS < USUAL_HOLDOUT or len(first) // FOLDS < max(
        SMALLEST_HOLDOUT, needed
    ):
        folds = [(np.flatnonzero(fold != k), first[fold[first] == k]) for k in np.unique(fold)]
        return Split(np.arange(len(groups)) if cross_fits else folds[0][0], folds, len(folds))
    fit, counts = np.flatnonzero(fold != 0), np.bincount(labels[first])
    rare = first[(is_rare(counts) & (counts < FOLDS * USUAL_HOLDOUT))[labels[first]]]
    further = [(np.flatnonzero(fold != k), rare[fold[rare] == k]) for k in set(fold[rare]) - {0}]
    return Split(fit, [(fit, first[fold[first] == 0]), *further], 1)


def hold_out(
    images: ImageSet, seed: int, tpr: float, seen: Collection[str] = ()
) -> tuple[ImageSet, ImageSet]:
    """Split into (training images, calibration images) for training a network.

    Calibration images come from distinct groups, none of which has a digest in `seen`. A trained
    network cannot be cross-fitted, so a small set gives up more than a tenth. Near-copies stay on
    one side.
    """
    if len(np.unique(numbers := lookalikes(images))) < len(np.unique(images.digests)):
        images = images.with_groups(numbers.astype(str).tolist())
    distinct, first = np.unique(images.groups, return_index=True)
    order = shuffled(distinct, images.labels[first], seed)
    known = {
        group for group, name in zip(images.groups, images.digests, strict=True) if name in seen
    }
    unseen = first[[row for row in order if distinct[row] not in known]]
    needed = images_needed(tpr)
    if len(unseen) < needed or len(distinct) < needed + FEWEST_TO_TRAIN:
        raise UserError(
            f"Calibrating at --tpr {tpr:g} takes {needed} images that the network is never trained "
            f"on, and {FEWEST_TO_TRAIN} more. There are {len(distinct)} distinct images, "
            f"{len(unseen)} of them new to it. Add images or lower --tpr."
        )
    count = min(max(len(distinct) // FOLDS, needed), len(unseen))
    held_out = images.take(np.sort(unseen[np.arange(1, count + 1) * len(unseen) // count - 1]))
    apart = set(held_out.groups)
    return images.take(np.array([group not in apart for group in images.groups])), held_out


def shuffled(digests: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Indices sorted by class and shuffled within it, so evenly spaced ones are stratified."""
    keys = np.array([checksum(f"{seed}:{digest}".encode()) for digest in digests])
    return np.lexsort((keys, labels))
