"""From a detector that a run fitted to a SavedDetector."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from ood_models.batching import evenly_spaced
from ood_models.data.imageset import ImageSet
from ood_models.detectors import load_detector
from ood_models.detectors.knn import MAX_BANK_ROWS
from ood_models.errors import UserError, list_names, unknown_name
from ood_models.evaluation.calibration import Calibration
from ood_models.evaluation.fitting import Fitting
from ood_models.evaluation.patch_fitting import PatchFitting
from ood_models.features.readouts import make_readout
from ood_models.features.references import BAD
from ood_models.networks.network import Network
from ood_models.patches.inspector import Inspector
from ood_models.serving.normal_images import NormalImages
from ood_models.serving.saved_detector import SavedDetector
from ood_models.settings.specs import UserCode, absolute, code_version, require_trust
from ood_models.storage.artifact import Artifact, MissingArtifact, json_bytes

FITTED = "fitted.json"
MOST_NORMAL = 5000


def record(fitting: Fitting) -> dict[str, Any]:
    """What a run keeps of a fitting, so that any later release can export it."""
    features = fitting.features
    found = {
        "detector": absolute(fitting.detector),
        "code_version": code_version(fitting.detector),
        "seed": fitting.seed,
        "tpr": fitting.tpr,
        "normal": fitting.normal,
        "networks": features.networks,
        "precision": features.runtime.effective_precision(
            features.networks[0], make_readout(features.readout).gradients
        ),
        "images": features.images.key,
        "state": fitting.artifact("detectors").key,
        "calibration": fitting.artifact("calibrations").key,
    }
    if isinstance(fitting, PatchFitting):
        found["patches"] = fitting.artifact("patches").key
    return json.loads(json_bytes(found))


def from_record(
    fitted: Mapping[str, Any], store: str, trust_code: bool, named: bool = False
) -> SavedDetector:
    """From a `record`. A detector's file that the user has `named` needs no further trust."""
    spec = fitted["detector"]
    networks = tuple(Network.of(each, store, trust_code) for each in fitted["networks"])
    require_trust(code := UserCode.parse(spec), trust_code or named)
    if code_version(spec) != fitted["code_version"]:
        raise UserError(f"{spec} has changed since the run. Run it again, and export that run.")
    detector = load_detector(spec, Artifact(store, fitted["state"]))
    require_trust(UserCode.parse(detector.readout), trust_code or (named and bool(code)))
    images = ImageSet.load(Artifact(store, fitted["images"]))
    if fitted["normal"] is not None:
        images = images.only([fitted["normal"]])
    rows = evenly_spaced(0 if images.store else len(images), MOST_NORMAL)
    return SavedDetector(
        spec,
        detector,
        Calibration.load(Artifact(store, fitted["calibration"])),
        fitted["tpr"],
        networks,
        fitted["precision"],
        images.take(rows).places,
        inspector=Inspector.load(Artifact(store, fitted["patches"]))
        if "patches" in fitted
        else None,
        origin=origin({name: count for name, count in images.counts().items() if count}),
    )


def origin(classes: Mapping[str, int], **more: Any) -> dict[str, Any]:
    """What `mood info` tells of a detector that is made now, from so many images of each class."""
    return {"created": datetime.now(UTC).isoformat(timespec="seconds"), "classes": classes} | more


def from_fitting(fitting: Fitting) -> SavedDetector:
    """A detector that was just fitted, with its normal images' features if it holds them anyway."""
    saved = from_record(record(fitting), fitting.features.images.store, trust_code=True)
    images, normal = fitting.training_images(), fitting.normal_set()
    helped = any(lift.helps for lift in fitting.lifts().values())
    bad = fitting.sets.tests[BAD].load().images.digests.tolist() if helped else []
    counts = {name: count for name, count in images.counts().items() if count}
    saved = replace(saved, origin=origin(counts, known_bad=bad))
    holds_features = saved.inspector or "bank" in saved.detector.state
    small = len(images) <= MAX_BANK_ROWS and isinstance(normal.features.embeddings, np.ndarray)
    if fitting.sets.held_out or not (holds_features and small):
        return saved
    kept = NormalImages.of(images, normal.features.embeddings, fitting.seed, fitting.trim)
    if isinstance(fitting, PatchFitting):
        kept = replace(kept, patch_scores=fitting.training_patch_scores())
    return replace(saved, images=replace(kept, groups=normal.groups))


def export(
    run: Artifact,
    name: str | None,
    detector: str | None,
    seed: int | None,
    trust_code: bool = False,
) -> SavedDetector:
    """`name` is a sweep's class or a benchmark's network. What is not given is the run's first."""
    try:
        listed: Sequence[dict[str, Any]] = run.read_json(FITTED)
        if name is None and len({each["normal"] for each in listed}) > 1:
            names = dict.fromkeys(each["name"] for each in listed)
            raise UserError(f"Pick the normal class with --class: {list_names(names)}.")
        for key, wanted in {
            "name": name,
            "detector": detector and absolute(detector),
            "seed": seed,
        }.items():
            known = dict.fromkeys(each[key] for each in listed)
            if wanted is not None and wanted not in known:
                raise unknown_name(key, str(wanted), map(str, known))
            listed = [each for each in listed if wanted in (None, each[key])]
        return from_record(listed[0], run.store, trust_code, named=detector is not None)
    except MissingArtifact as error:
        raise UserError(f"Cannot export from that run: {error}.") from error
