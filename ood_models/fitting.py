"""Fit, calibrate and score by reference. Each result is an artifact that later runs reuse."""

import threading
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from ood_models import evaluation
from ood_models.calibration import Calibration
from ood_models.data.imageset import ImageSet
from ood_models.data.split import Split, make_split
from ood_models.detectors import Detector, make_detector
from ood_models.errors import UserError
from ood_models.evaluation import Measured
from ood_models.extraction import read_features
from ood_models.features import Extracted, Features
from ood_models.networks.network import Network
from ood_models.networks.runtime import Runtime
from ood_models.specs import code_version
from ood_models.store import Artifact, json_bytes, make_key, parquet_bytes

VERSION = 7  # Raise it when a change to splits, detectors or metrics changes their results.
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
        networks = [(each.identity, each.classes) for each in self.networks]
        return make_key(self.images.key, networks, self.arithmetic)

    @property
    def arithmetic(self) -> str:
        return self.runtime.arithmetic(self.networks[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FeatureSet) and (self.images, self.key) == (
            other.images,
            other.key,
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def load_images(self) -> ImageSet:
        return ImageSet.load(self.images)

    def load(self) -> Extracted:
        with _loading:  # Subflows start together, and should share one copy.
            return _load(self)


@lru_cache(maxsize=16)
def _load(of: FeatureSet) -> Extracted:
    return read_features(of.load_images(), of.networks, of.runtime, of.images.store)


def _of_class(of: FeatureSet, name: str | None) -> tuple[Features, ImageSet]:
    found = of.load()
    if name is None:
        return found.features, found.images
    chosen = found.images.labels == found.images.classes.index(name)
    return found.features.take(chosen), found.images.take(chosen)


@lru_cache(maxsize=16)
def _copies(of: FeatureSet, name: str | None) -> np.ndarray:
    return _of_class(of, name)[0].copies()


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

    def artifact(self, kind: str, *inputs: object) -> Artifact:
        detector = make_detector(self.detector)
        what = type(detector).__name__, detector, code_version(self.detector)
        data = [each and each.key for each in (self.features, self.held_out, self.noise)]
        key = make_key(VERSION, what, data, self.normal, self.seed, self.tpr, inputs)
        return Artifact(self.features.images.store, f"{kind}/{key}")

    @property
    def sets(self) -> list[FeatureSet]:
        return [each for each in (self.features, self.held_out, self.noise) if each]

    def normal_images(self) -> tuple[Features, ImageSet]:
        """Images with equal features are grouped: they are one picture in two encodings."""
        features, images = _of_class(self.features, self.normal)
        held_out, noise = (s.load().features if s else None for s in (self.held_out, self.noise))
        if not self.held_out:
            images = images.grouped(_copies(self.features, self.normal).astype(str).tolist())
        return replace(features, held_out=held_out, noise=noise), images

    def data(self) -> tuple[Features, Split | None]:
        features, images = self.normal_images()
        if self.held_out:
            return features, None
        return features, make_split(images.groups, images.labels, self.seed, self.tpr)

    def fit(self) -> Artifact:
        artifact = self.artifact("detectors")
        if not artifact.exists():
            make_detector(self.detector).fit(evaluation.fit_rows(*self.data())).save(artifact)
        return artifact

    def fitted(self) -> Detector:
        return make_detector(self.detector).load(self.fit())

    def calibrate(self) -> Artifact:
        artifact = self.artifact("calibrations")
        if not artifact.exists():
            evaluation.calibrate(self.fitted(), *self.data()).save(artifact)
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
            name: evaluation.score_table(detector, calibration, self.tpr, each.load())
            for name, each in tests.items()
        }
        scores = {name: table["score"].to_numpy() for name, table in tables.items()}
        if self.normal is None:
            if empty := [name for name in scores if not len(scores[name])]:
                raise UserError(f"No image of {empty[0]} is readable.")
            measured = {
                name: Measured.of({ID: scores[ID], name: scores[name]}, ID, threshold)
                for name in scores
                if name != ID
            }
        else:
            groups = tests[ID].load().images.group(scores[ID])
            if self.normal not in groups or len(groups) < 2:
                raise UserError("This class, or all the others, have no readable test image.")
            measured = {self.normal: Measured.of(groups, self.normal, threshold)}
        table = pa.concat_tables(
            each.add_column(0, "set", pa.repeat(name, len(each))) for name, each in tables.items()
        )
        about = {"threshold": threshold, "measured": measured}
        artifact.write({"scores.parquet": parquet_bytes(table), "metrics.json": json_bytes(about)})
        return artifact


def read_measured(scores: Artifact) -> dict[str, Measured]:
    found = scores.read_json("metrics.json")["measured"]
    return {name: Measured(**each) for name, each in found.items()}
