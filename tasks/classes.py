"""What a network makes of the classes: predictions, accuracy and a classifier's diagnostics."""

import numpy as np
import pyarrow as pa
from prefect import task

from mood.infra.workspace.terminal import notify
from mood.tasks.options import RETRIED
from ood_models.detectors.mahalanobis import ClassMahalanobis
from ood_models.evaluation import diagnostics
from ood_models.evaluation.fitting import ID, VERSION, FeatureSet
from ood_models.storage.artifact import Artifact, json_bytes, make_key, parquet_bytes


@task(**RETRIED)
def check_classifier(test: FeatureSet) -> None:
    """Wrong preprocessing or class order gives no error, only a useless classifier."""
    steps = test.networks[0].preprocessing
    if (accuracy := test.accuracy()) is not None:
        notify(
            f"ID accuracy {100 * accuracy:.2f}% ({steps.sides} px, {steps.interpolation}, "
            f"{'centre crop' if steps.crop else 'whole image'}, mean {steps.mean}, std {steps.std})"
        )


@task(**RETRIED)
def diagnose_trained(train: FeatureSet, held_out: FeatureSet) -> dict[str, float]:
    """With no test set, half of the held-out images fit the temperature and half measure ECE."""
    fresh = held_out.load().features
    halves = fresh.take(slice(0, None, 2)), fresh.take(slice(1, None, 2))
    found = diagnostics.diagnose(("",), train.load().features, *halves, labelled=True)[""]
    return {key: found[key] for key in ("wfc", "cfc", "ece", "ece_scaled", "temperature")}


@task(**RETRIED)
def classify(
    names: tuple[str, ...],
    train: FeatureSet,
    held_out: FeatureSet | None,
    tests: dict[str, FeatureSet],
) -> Artifact:
    """Without a head, an image's class is the one whose mean is nearest."""
    sets = [each and each.key for each in (train, held_out, *tests.values())]
    artifact = Artifact(train.images.store, f"classes/{make_key(VERSION, names, sets)}")
    if artifact.exists():
        return artifact
    fitted, test = train.load(), tests[ID].load().features
    classifiers, predict = {}, diagnostics.predicted
    if fitted.features.head and held_out:
        fresh = held_out.load()
        labelled = fresh.images.classes == fitted.images.classes
        classifiers = diagnostics.diagnose(names, fitted.features, fresh.features, test, labelled)
    else:
        predict = ClassMahalanobis().fit(fitted.features).nearest_class
    predictions = np.concatenate([predict(each.load().features) for each in tests.values()])
    about = {
        "accuracy": float(np.mean(predictions[: len(test)] == test.labels)),
        "predicted_by": "head" if classifiers else "nearest class mean",
        "classifiers": classifiers,
    }
    table = pa.table({"predicted": pa.array(fitted.images.classes, pa.string()).take(predictions)})
    artifact.write({"about.json": json_bytes(about), "predicted.parquet": parquet_bytes(table)})
    return artifact
