"""Adding normal images to a saved detector, and taking some out, without the original images."""

import os
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ood_models.batching import evenly_spaced
from ood_models.data.datasets import read_path
from ood_models.data.imageset import ImageSet, place_text
from ood_models.data.split import FOLDS, fold_numbers, shuffled
from ood_models.detectors import Detector
from ood_models.detectors.gaussian import class_means
from ood_models.detectors.knn import MAX_BANK_ROWS, unit_rows
from ood_models.errors import UserError, list_with_reasons, unreadable_note
from ood_models.evaluation.calibration import Calibration, nearest_mean
from ood_models.evaluation.normal_set import NormalSet
from ood_models.features.embeddings import Features, l2_normalise
from ood_models.patches.bank import PatchBank
from ood_models.patches.base import EVERY_FOLD, OWNERS, PatchDetector
from ood_models.patches.inspector import Inspector, Join
from ood_models.patches.learning import Learning, owner_numbers
from ood_models.progress import Progress, silent
from ood_models.serving.export import MOST_NORMAL, origin
from ood_models.serving.normal_images import NormalImages
from ood_models.serving.saved_detector import SavedDetector


def kept_images(saved: SavedDetector) -> NormalImages:
    """What the detector keeps of its normal images, or an error if that is too little."""
    if not saved.images:
        raise UserError(
            "This detector keeps no features of its training images, so it cannot be updated. "
            f"One keeps them if `mood fit` made it in format 4 or later, from {MAX_BANK_ROWS:,} "
            "images at most, with patches or a nearest-neighbour detector, and with no images "
            "set apart for calibration. Fit it again."
        )
    return saved.images


def to_remove(saved: SavedDetector, wanted: Sequence[str | ImageSet]) -> np.ndarray:
    """(N,) true for its training images that are `wanted`, by content or by where they were."""
    images = kept_images(saved)
    places = np.array(list(map(place_text, zip(images.files, images.rows, strict=True))))
    removed = np.zeros(len(images), bool)
    for each in wanted:
        found, given = np.zeros(len(images), bool), each
        if isinstance(each, str):
            path = str(Path(each).expanduser().resolve())
            found = (places == path) | np.char.startswith(places, path + os.sep)
            given = read_path(Path(path)) if os.path.exists(path) and not found.any() else each  # noqa: PTH110
        if isinstance(given, ImageSet):
            found = np.isin(images.digests, given.digests)
        if not found.any():
            name = each if isinstance(each, str) else "the images to remove"
            raise UserError(f"The detector was fitted on no image of {name}.")
        removed |= found
    return np.isin(images.digests, images.digests[removed])


def update(
    saved: SavedDetector,
    add: ImageSet | None,
    removed: np.ndarray,
    label: str | None = None,
    progress: Progress = silent,
) -> tuple[SavedDetector, list[str]]:
    """A new detector with `add` and without the `to_remove` rows, and notes for the user.

    Added images are never strays, since the user vouches for them.
    """
    before = kept_images(saved)
    images, notes = before.take(~removed), list(add.notes if add else ())
    inspector = saved.inspector
    if inspector and removed.any():
        inspector = replace(inspector, detector=_without(inspector.detector, before, removed))
    if add:
        fresh = add.without(set(images.digests))
        if not fresh:
            raise UserError("The detector was already fitted on all the images to add.")
        if known := len(add) - len(fresh):
            notes.append(f"{known:,} of the images to add are already in it.")
        add, new = _embedded(saved, fresh, images, label, notes, progress)
        images += new
    if len(images) > MAX_BANK_ROWS:
        raise UserError(f"An updated detector holds {MAX_BANK_ROWS:,} images at most. Fit again.")
    if not len(images):
        raise UserError("That would remove every image.")

    normal = NormalSet.of(_features(saved, images), images.groups, saved.tpr, images.trim)
    normal = replace(normal, strays=normal.strays & (images.generations == 0))
    images = replace(images, groups=normal.groups)
    detector = normal.fit(replace(saved.detector), images.seed)
    if inspector:
        if add:
            inspector, images = _with_patches(saved, inspector, images, add, progress)
        inspector, calibration = _calibrate_joined(inspector, detector, normal, images)
    else:
        calibration = normal.calibrate(detector, images.seed)
    calibration.threshold(saved.tpr)  # It may refuse.
    listed = images.take(np.flatnonzero(images.files != ""))
    listed = listed.take(evenly_spaced(len(listed), MOST_NORMAL))
    changes = {"parent": saved.id, "added": len(add or ()), "removed": int(removed.sum())}
    made = origin(dict(Counter(images.classes)), **changes)
    return replace(
        saved,
        detector=detector,
        calibration=calibration,
        inspector=inspector,
        images=images,
        normal=list(zip(listed.files, listed.rows.tolist(), strict=True)),
        origin=saved.origin | made,
    ), notes


def _features(saved: SavedDetector, images: NormalImages) -> Features:
    labels = np.unique(images.classes, return_inverse=True)[1]
    return replace(saved.features(images.embeddings), labels=labels)


def _embedded(
    saved: SavedDetector,
    add: ImageSet,
    old: NormalImages,
    label: str | None,
    notes: list[str],
    progress: Progress,
) -> tuple[ImageSet, NormalImages]:
    """The readable ones of the images to add, and their rows. Each gets its class."""
    found = []
    with progress("Extracting features", len(add)) as advance:
        for each in saved.embed(add.verified()):
            found.append(each)
            advance(1)
    errors = {n: str(e) for n, e in zip(add.ids, found, strict=True) if isinstance(e, Exception)}
    if len(errors) == len(add):
        raise UserError(f"No image to add is readable: {list_with_reasons(errors)}.")
    notes += unreadable_note(errors)
    add = add.take(np.array([not isinstance(each, Exception) for each in found], bool))
    embeddings = np.array([each for each in found if not isinstance(each, Exception)])
    new = NormalImages.of(add, embeddings, old.seed, old.trim)
    classes = np.full(len(add), label, object) if label else new.classes
    if not label and len(old) and (unknown := ~np.isin(classes, old.classes)).any():
        means = l2_normalise(class_means(_features(saved, old), unit_rows)[1])
        nearest = np.unique(old.classes)[nearest_mean(saved.features(embeddings), means)]
        classes = np.where(unknown, nearest, classes)
    generations = np.full(len(add), old.generations.max(initial=0) + 1)
    return add, replace(new, classes=classes, generations=generations)


def _without(detector: PatchDetector, images: NormalImages, removed: np.ndarray) -> PatchDetector:
    """A copy of the bank without the removed images' patches.

    The other images were scored without a fold's patches, so their scores hold for that many fewer.
    """
    if not isinstance(detector, PatchBank):
        raise UserError("Only a patch bank can forget images. Fit again without them.")
    owners = detector.state[OWNERS].cpu()
    lost = torch.isin(owners, owner_numbers(images.digests[removed]))
    for name in set(images.classes[~removed]):
        own = torch.isin(owners, owner_numbers(images.digests[images.classes == name]))
        if FOLDS * (lost & own).sum() > own.sum():
            raise UserError(
                f"Those images hold over a tenth of the patches of {name}, without which the "
                "threshold would flag too many of the rest. Fit again without them."
            )
    smaller = copy(detector)
    smaller.keep(~lost)
    return smaller


def _with_patches(
    saved: SavedDetector,
    inspector: Inspector,
    images: NormalImages,
    add: ImageSet,
    progress: Progress,
) -> tuple[Inspector, NormalImages]:
    """Extend the patch detector by `add`, the last of `images`, and note their patch scores."""
    first, flat = len(images) - len(add), np.zeros(len(add), int)
    encoder = saved.grid_encoder
    inspector.detector.to(encoder.encoder.runtime.device)
    learning = Learning(encoder, add, fold_numbers(images.groups[first:], flat, images.seed), 0)
    order = shuffled(add.digests, flat, images.seed)
    sample = learning.sample(order)
    with progress("Learning normal patches", len(add)) as advance:
        learning.extend(inspector.detector, sample, advance)
        learning.map(order[len(sample) :], advance)
    scores = [learning.heatmaps[row].score / inspector.unit for row in range(len(add))]
    return (
        replace(inspector, detector=learning.fitted[EVERY_FOLD]),
        replace(images, patch_scores=np.concatenate([images.patch_scores[:first], scores])),
    )


def _calibrate_joined(
    inspector: Inspector, detector: Detector, normal: NormalSet, images: NormalImages
) -> tuple[Inspector, Calibration]:
    """Join the two scores anew, and set the threshold on the images that have both."""
    distinct = images.distinct()
    parts = [distinct[images.generations[distinct] == n] for n in set(images.generations[distinct])]
    scored = [rows[np.isfinite(images.patch_scores[rows])] for rows in parts]
    # Of a large fit only some images have patch scores. Each generation counts by its size.
    share = min(len(own) / len(rows) for own, rows in zip(scored, parts, strict=True) if len(own))
    shared = np.concatenate(
        [
            own[evenly_spaced(len(own), max(1, round(share * len(rows))))]
            for own, rows in zip(scored, parts, strict=True)
        ]
    )
    rows = np.concatenate([shared, np.setdiff1d(np.concatenate(scored), shared)])
    whole, patches = normal.out_of_fold(detector, images.seed), images.patch_scores
    join = Join.of(whole[shared], patches[shared], inspector.join.weight)
    scores = join(whole[rows], patches[rows])
    calibration = normal.calibration_on(rows, scores, len(shared), normal.strays)
    return replace(inspector, join=join), calibration
