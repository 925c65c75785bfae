"""Fit, calibrate and score. Each result is an artifact, which a later run finds and reuses."""

from dataclasses import dataclass

from prefect import task

from mood.tasks.features import FeatureSet
from ood_models import evaluation
from ood_models.calibration import Calibration
from ood_models.data.split import Split, make_split
from ood_models.detectors import make_detector
from ood_models.errors import UserError
from ood_models.evaluation import Measured
from ood_models.features import Features
from ood_models.store import Artifact, json_bytes, make_key, parquet_bytes

VERSION = 1  # Raise it when a change to splits, detectors or metrics changes their results.


@dataclass(frozen=True)
class Fitting:
    """One detector on one class of a feature set."""

    detector: str
    features: FeatureSet
    normal: str
    seed: int
    tpr: float

    def artifact(self, kind: str, *inputs: object) -> Artifact:
        detector = make_detector(self.detector)
        what = type(detector).__name__, detector, self.features.key, self.normal
        key = make_key(VERSION, what, self.seed, self.tpr, inputs)
        return Artifact(self.features.images.store, f"{kind}/{key}")

    def data(self) -> tuple[Features, Split]:
        extracted = self.features.load()
        images = extracted.images
        rows = images.labels == images.classes.index(self.normal)
        split = make_split(images.digests[rows], images.labels[rows], self.seed, self.tpr)
        return extracted.features.take(rows), split


@task
def fit(fitting: Fitting) -> Artifact:
    artifact = fitting.artifact("detectors")
    if not artifact.exists():
        features, split = fitting.data()
        make_detector(fitting.detector).fit(features.take(split.fit)).save(artifact)
    return artifact


@task
def calibrate(fitting: Fitting, detector: Artifact) -> Artifact:
    artifact = fitting.artifact("calibrations")
    if not artifact.exists():
        fitted = make_detector(fitting.detector).load(detector)
        evaluation.calibrate(fitted, *fitting.data()).save(artifact)
    return artifact


@task
def score(
    fitting: Fitting, detector: Artifact, calibration: Artifact, test: FeatureSet
) -> Artifact:
    """Per-image scores of the test set, and the metrics with every other class as OOD."""
    artifact = fitting.artifact("scores", test.key)
    if not artifact.exists():
        fitted, calibrated = (
            make_detector(fitting.detector).load(detector),
            Calibration.load(calibration),
        )
        extracted = test.load()
        table = evaluation.score_table(fitted, calibrated, fitting.tpr, extracted)
        groups = extracted.images.group(table["score"].to_numpy())
        if fitting.normal not in groups or len(groups) < 2:
            raise UserError("This class, or all the others, have no readable test image.")
        measured = Measured.of(groups, fitting.normal, calibrated.threshold(fitting.tpr))
        files = {"scores.parquet": parquet_bytes(table), "metrics.json": json_bytes(measured)}
        artifact.write(files)
    return artifact


def read_measured(scores: Artifact) -> Measured:
    return Measured(**scores.read_json("metrics.json"))
