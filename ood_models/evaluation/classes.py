"""What a network makes of the classes: predictions, accuracy and a classifier's diagnostics."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ood_models.detectors.mahalanobis import ClassMahalanobis
from ood_models.evaluation import diagnostics
from ood_models.evaluation.fitting import VERSION
from ood_models.features.references import ID, FeatureSets
from ood_models.storage.artifact import Artifact, json_bytes, make_key, parquet_bytes


def classifier_accuracy(sets: FeatureSets) -> float | None:
    """On the held-out images or else the training ones, if either has the head's classes.

    An accuracy near chance is an error.
    """
    classes = sets.train.networks[0].classes
    for found in (each.load() for each in (sets.held_out, sets.train) if each):
        if len(found.images) and set(found.images.classes) <= set(classes):
            labels = found.images.relabelled(classes).labels
            return diagnostics.checked_accuracy(replace(found.features, labels=labels))
    return None


def diagnose_trained(sets: FeatureSets) -> dict[str, float]:
    """Collapse and ECE. Half of the held-out images fit the temperature, and half measure ECE."""
    train, fresh = (each.load().features for each in sets)
    halves = fresh.take(slice(0, None, 2)), fresh.take(slice(1, None, 2))
    found = diagnostics.diagnose(("",), train, *halves, labelled=True)[""]
    return {key: value for key, value in found.items() if key not in ("accuracy", "reliability")}


def classify(names: tuple[str, ...], sets: FeatureSets) -> Artifact:
    """Store each test image's predicted class, and the diagnostics of the networks in `names`.

    Without a head, an image's class is the one whose mean is nearest.
    """
    key = make_key(VERSION, names, [each.key for each in replace(sets, noise=None)])
    artifact = Artifact(sets.train.images.store, f"classes/{key}")
    if artifact.exists():
        return artifact
    train, test = sets.train.load(), sets.tests[ID].load().features
    classifiers, predict = {}, diagnostics.predicted
    if train.features.head and sets.held_out:
        fresh = sets.held_out.load()
        labelled = fresh.images.classes == train.images.classes
        classifiers = diagnostics.diagnose(names, train.features, fresh.features, test, labelled)
    else:
        predict = ClassMahalanobis().fit(train.features).nearest_class
    predictions = np.concatenate([predict(each.load().features) for each in sets.tests.values()])
    about = {
        "accuracy": float(np.mean(predictions[: len(test)] == test.labels)),
        "predicted_by": "head" if classifiers else "nearest class mean",
        "classifiers": classifiers,
    }
    table = pa.table({"predicted": pa.array(train.images.classes, pa.string()).take(predictions)})
    artifact.write({"about.json": json_bytes(about), "predicted.parquet": parquet_bytes(table)})
    return artifact
