"""Fit, calibrate and score by reference. Each result is an artifact that later runs reuse."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import pyarrow as pa

from ood_models.data.imageset import ImageSet
from ood_models.detectors import Detector, load_detector, make_detector
from ood_models.detectors.known_bad import KnownBad, Likeness
from ood_models.errors import UserError, list_with_reasons
from ood_models.evaluation.calibration import Calibration
from ood_models.evaluation.lift import Lift
from ood_models.evaluation.measured import Measurement, score_table
from ood_models.evaluation.normal_set import NormalSet
from ood_models.features.references import BAD, ID, FeatureSet, FeatureSets
from ood_models.settings import Settings
from ood_models.settings.specs import code_version
from ood_models.storage.artifact import Artifact, json_bytes, make_key, parquet_bytes

VERSION = 10  # Raise it when a change to splits, detectors or metrics changes their results.
DEFECTS = "(defects)"


@dataclass(frozen=True)
class Fitting:
    """One detector on a job's features or, in a sweep, on those of the class `normal`."""

    detector: str
    sets: FeatureSets
    seed: int
    tpr: float
    trim: bool = True  # whether strays are left out of what is fitted
    normal: str | None = None
    pools: bool = False  # whether the other classes are kinds of defect, and count as one group
    lift: Lift | None = None  # by the known bad images, once they have been tried

    @classmethod
    def of(
        cls, spec: str, sets: FeatureSets, settings: Settings, seed: int, normal: str | None = None
    ) -> Self:
        """The fitting of the detector `spec`, on the readout that it asks for."""
        return cls(spec, sets.for_detector(spec), seed, settings.tpr, settings.trim, normal)

    @property
    def features(self) -> FeatureSet:
        """Those of the training images."""
        return self.sets.train

    def artifact(self, kind: str, *inputs: object) -> Artifact:
        """Where a result of this fitting is kept, given any further `inputs` that it has."""
        detector, sets = make_detector(self.detector), self.sets
        what = type(detector).__name__, detector, code_version(self.detector)
        data = [each and each.key for each in (sets.train, sets.held_out, sets.noise)]
        data += [sets.tests[BAD].key] if self.lift and self.lift.helps else []
        key = make_key(VERSION, what, data, self.normal, self.seed, self.tpr, self.trim, inputs)
        return Artifact(sets.train.images.store, f"{kind}/{key}")

    def normal_set(self) -> NormalSet:
        """The training features. A detector that reads a head gets them untrimmed, as published."""
        trim, sets = self.trim and "head" not in make_detector(self.detector).needs, self.sets
        found = _normal_set(sets.train, self.normal, sets.held_out, self.tpr, trim)
        noise = sets.noise.load().features if sets.noise else None
        return replace(found, features=replace(found.features, noise=noise))

    def training_images(self) -> ImageSet:
        """The readable ones, row for row with `normal_set`."""
        images = self.features.load().images
        return images if self.normal is None else images.only([self.normal])

    def strays(self) -> np.ndarray:
        """(N,) true for the training images that lie far from the rest."""
        return self.normal_set().strays

    def training_scores(self) -> np.ndarray:
        """(N,) each training image's score, as if it were unseen."""
        return self.normal_set().out_of_fold(self.fitted(), self.seed)

    def scores_of(self, images: FeatureSet) -> np.ndarray:
        """(N,) scores of a set's readable images."""
        return self.fitted().score(images.load().features)

    def with_known_bad(self) -> Self:
        """This fitting with any known bad images among its sets tried, and used if they help."""
        if BAD not in self.sets.tests:
            return self
        normal, fitted, bad = self.normal_set(), self.fitted(), self.sets.tests[BAD].load().features
        likeness = Likeness(fitted, bad.embeddings.tolist())
        normal.fit(likeness, self.seed)
        held_out = [normal.held_out_scores(each, self.seed)[1] for each in (fitted, likeness)]
        np.fill_diagonal(matches := likeness.matches(bad), -np.inf)
        own = np.stack([fitted.score(bad), matches.max(axis=1)])
        return replace(self, lift=Lift.of(np.stack(held_out), own, self.tpr))

    def lifts(self) -> dict[str, Lift]:
        """What known bad images do for each part of the score."""
        return {"whole images": self.lift} if self.lift else {}

    def _unfitted(self) -> Detector:
        detector, lift = make_detector(self.detector), self.lift
        if not (lift and lift.helps):
            return detector
        examples = self.sets.tests[BAD].load().features.embeddings.tolist()
        return KnownBad(detector, examples, lift.scale, lift.offset)

    def fit(self) -> Artifact:
        """Fit the detector unless it is stored, and return where it is."""
        artifact = self.artifact("detectors")
        if not artifact.exists():
            try:
                self.normal_set().fit(self._unfitted(), self.seed).save(artifact)
            except UserError as error:
                if unreadable := self.features.load().unreadable:
                    raise UserError(
                        f"{error} Unreadable: {list_with_reasons(unreadable)}."
                    ) from error
                raise
        return artifact

    def fitted(self) -> Detector:
        """The fitted detector itself."""
        return load_detector(self.detector, self.fit())

    def calibrate(self) -> Artifact:
        """Calibrate the threshold unless that is stored, and return where it is."""
        artifact = self.artifact("calibrations")
        if not artifact.exists():
            self._calibration().save(artifact)
        return artifact

    def _calibration(self) -> Calibration:
        return self.normal_set().calibrate(self.fitted(), self.seed)

    @property
    def scores(self) -> Artifact:
        """Where `score` writes."""
        tests = [(name, each.key) for name, each in self.sets.tests.items()]
        return self.artifact("scores", tests, *["pooled"] * self.pools)

    def score(self, calibrated: Artifact) -> Artifact:
        """Store each test image's score, and the metrics of the ID test set against each other.

        With a `normal` class, the metrics are of that class against the rest of the ID test set.
        """
        artifact, tests = self.scores, self.sets.tests
        if artifact.exists():
            return artifact
        calibration = Calibration.load(calibrated)
        tables = {
            name: score_table(self.scores_of(each), calibration, self.tpr, each.load())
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
            images = tests[ID].load().images
            if self.pools:
                is_defect = images.labels != images.classes.index(self.normal)
                images = replace(images, labels=1 * is_defect, classes=(self.normal, DEFECTS))
            groups, flagged = map(images.group, (scores[ID], flagged[ID]))
            if self.normal not in groups or len(groups) < 2:
                raise UserError("This class, or all the others, have no readable test image.")
            measured = {self.normal: Measurement.of(groups, self.normal, flagged)}
        table = pa.concat_tables(
            each.add_column(0, "set", pa.repeat(name, len(each))) for name, each in tables.items()
        )
        about = {"threshold": calibration.threshold(self.tpr), "measured": measured}
        artifact.write({"scores.parquet": parquet_bytes(table), "metrics.json": json_bytes(about)})
        return artifact


@lru_cache(maxsize=8)
def _normal_set(
    of: FeatureSet, name: str | None, held_out: FeatureSet | None, tpr: float, trim: bool
) -> NormalSet:
    """Cached, since every detector and seed of a class shares it."""
    features, images = of.load().features, of.load().images
    if name is not None:
        chosen = images.labels == images.classes.index(name)
        features, images = features.take(chosen), images.take(chosen)
    unseen = held_out.load().features if held_out else None
    return NormalSet.of(replace(features, held_out=unseen), images.groups, tpr, trim)
