"""Fit, calibrate and score by reference. Each result is an artifact that later runs reuse."""

import threading
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import pyarrow as pa

from ood_models.data.decoding.depth import PixelRange
from ood_models.data.imageset import ImageSet
from ood_models.detectors import Detector, make_detector
from ood_models.errors import UserError, list_with_reasons
from ood_models.evaluation.calibration import Calibration
from ood_models.evaluation.diagnostics import checked_accuracy
from ood_models.evaluation.measured import Measurement, score_table
from ood_models.evaluation.normal_set import NormalSet
from ood_models.features.embeddings import Extracted
from ood_models.features.extraction import feature_cache, read_features
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.settings.specs import code_version
from ood_models.storage.artifact import Artifact, json_bytes, make_key, parquet_bytes

VERSION = 9  # Raise it when a change to splits, detectors or metrics changes their results.
ID = "id"

_loading = threading.Lock()


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """A reference to the features of one list of images, from one network or a pair."""

    images: Artifact
    networks: tuple[Network, ...]
    runtime: Runtime

    @cached_property
    def key(self) -> str:
        caches = [feature_cache(self.images.store, each, self.runtime) for each in self.networks]
        classes = [each.classes for each in self.networks]
        return make_key(self.images.key, [each.root.key for each in caches], classes)

    @property
    def effective_precision(self) -> str:
        return self.runtime.effective_precision(self.networks[0])

    @property
    def pixel_range(self) -> PixelRange | None:
        return self.networks[0].preprocessing.pixel_range

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FeatureSet) and (self.images, self.key) == (
            other.images,
            other.key,
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def load_images(self) -> ImageSet:
        return ImageSet.load(self.images)

    def accuracy(self) -> float | None:
        """The head's `checked_accuracy`, if these images are labelled with its classes."""
        found, classes = self.load(), self.networks[0].classes
        if not (len(found.images) and set(found.images.classes) <= set(classes)):
            return None
        return checked_accuracy(
            replace(found.features, labels=found.images.relabelled(classes).labels)
        )

    def load(self) -> Extracted:
        with _loading:  # Subflows start together, and should share one copy.
            return _load(self)


@lru_cache(maxsize=16)
def _load(of: FeatureSet) -> Extracted:
    return read_features(of.load_images(), of.networks, of.runtime, of.images.store)


@lru_cache(maxsize=8)
def _normal_set(
    of: FeatureSet, name: str | None, held_out: FeatureSet | None, tpr: float, trim: bool
) -> NormalSet:
    features, images = of.load().features, of.load().images
    if name is not None:
        chosen = images.labels == images.classes.index(name)
        features, images = features.take(chosen), images.take(chosen)
    unseen = held_out.load().features if held_out else None
    return NormalSet.of(replace(features, held_out=unseen), images, tpr, trim)


@dataclass(frozen=True)
class Fitting:
    """One detector on a feature set, or on its class `normal`.

    Without `held_out`, the features are split or cross-fitted to calibrate it.
    """

    detector: str
    features: FeatureSet
    seed: int
    tpr: float
    normal: str | None = None
    held_out: FeatureSet | None = None
    noise: FeatureSet | None = None
    trim: bool = True  # whether strays are left out of what is fitted

    def artifact(self, kind: str, *inputs: object) -> Artifact:
        detector = make_detector(self.detector)
        what = type(detector).__name__, detector, code_version(self.detector)
        data = [each and each.key for each in (self.features, self.held_out, self.noise)]
        key = make_key(VERSION, what, data, self.normal, self.seed, self.tpr, self.trim, inputs)
        return Artifact(self.features.images.store, f"{kind}/{key}")

    @property
    def sets(self) -> list[FeatureSet]:
        return [each for each in (self.features, self.held_out, self.noise) if each]

    def accuracy(self) -> float | None:
        """A classifier's checked accuracy on the calibration images, or else the training ones."""
        found = (each.accuracy() for each in (self.held_out, self.features) if each)
        return next((each for each in found if each is not None), None)

    def normal_set(self) -> NormalSet:
        """A detector that reads a classifier's head is fitted as its paper fits it, untrimmed."""
        trim = self.trim and "head" not in make_detector(self.detector).needs
        found = _normal_set(self.features, self.normal, self.held_out, self.tpr, trim)
        noise = self.noise.load().features if self.noise else None
        return replace(found, features=replace(found.features, noise=noise))

    def fit(self) -> Artifact:
        artifact = self.artifact("detectors")
        if not artifact.exists():
            try:
                self.normal_set().fit(make_detector(self.detector), self.seed).save(artifact)
            except UserError as error:
                if unreadable := self.features.load().unreadable:
                    raise UserError(
                        f"{error} Unreadable: {list_with_reasons(unreadable)}."
                    ) from error
                raise
        return artifact

    def fitted(self) -> Detector:
        return make_detector(self.detector).load(self.fit())

    def calibrate(self) -> Artifact:
        artifact = self.artifact("calibrations")
        if not artifact.exists():
            self.normal_set().calibrate(self.fitted(), self.seed).save(artifact)
        return artifact

    def scores(self, tests: dict[str, FeatureSet]) -> Artifact:
        return self.artifact("scores", [(name, each.key) for name, each in tests.items()])

    def score(self, tests: dict[str, FeatureSet]) -> Artifact:
        """Per-image scores, and the metrics of `tests[ID]` against each other set.

        With a `normal` class, they are of that class against the rest of `tests[ID]`.
        """
        artifact = self.scores(tests)
        if artifact.exists():
            return artifact
        detector, calibration = self.fitted(), Calibration.load(self.calibrate())
        threshold = calibration.threshold(self.tpr)
        tables = {
            name: score_table(detector, calibration, self.tpr, each.load())
            for name, each in tests.items()
        }
        scores = {name: table["score"].to_numpy() for name, table in tables.items()}
        flagged = {name: table["is_ood"].to_numpy() for name, table in tables.items()}
        if self.normal is None:
            if empty := [name for name in scores if not len(scores[name])]:
                raise UserError(f"No image of {empty[0]} is readable.")
            measured = {
                name: Measurement.of({ID: scores[ID], name: scores[name]}, ID, flagged)
                for name in scores
                if name != ID
            }
        else:
            groups, flagged = map(tests[ID].load().images.group, (scores[ID], flagged[ID]))
            if self.normal not in groups or len(groups) < 2:
                raise UserError("This class, or all the others, have no readable test image.")
            measured = {self.normal: Measurement.of(groups, self.normal, flagged)}
        table = pa.concat_tables(
            each.add_column(0, "set", pa.repeat(name, len(each))) for name, each in tables.items()
        )
        about = {"threshold": threshold, "measured": measured}
        artifact.write({"scores.parquet": parquet_bytes(table), "metrics.json": json_bytes(about)})
        return artifact


def read_measurements(scores: Artifact) -> dict[str, Measurement]:
    found = scores.read_json("metrics.json")["measured"]
    return {name: Measurement(**each) for name, each in found.items()}
