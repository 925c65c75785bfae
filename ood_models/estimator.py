"""The detectors as a scikit-learn estimator, for people who bring their own embeddings."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ood_models.data.imageset import digest, merge_groups
from ood_models.detectors import check_needs
from ood_models.evaluation.calibration import Calibration, images_needed
from ood_models.evaluation.normal_set import NormalSet
from ood_models.features.embeddings import Features
from ood_models.settings import check_tpr
from ood_models.settings.methods import ONE_CLASS_DETECTOR


class EmbeddingDetector(OutlierMixin, BaseEstimator):
    """A detector and its calibrated threshold over (N, d) arrays, with scikit-learn's signs.

    So `score_samples` is higher for normal rows, and `predict` is −1 for OOD ones and 1 for the
    rest. `detector`, `tpr`, `trim` and `seed` are as in `mood fit`. Only a row's direction counts,
    unless the detector has `normalise=false`.
    """

    def __init__(
        self,
        detector: str = ONE_CLASS_DETECTOR,
        tpr: float = 0.95,
        trim: bool = True,
        seed: int = 0,
    ) -> None:
        self.detector, self.tpr, self.trim, self.seed = detector, tpr, trim, seed

    def fit(self, X: Any, y: Any = None, labels: Any = None, groups: Any = None) -> Self:
        """Learn from normal rows, with any class `labels` and `groups`. `y` is ignored.

        With too few rows to keep `tpr` of fresh ones it warns, and flags nothing.
        """
        check_tpr(self.tpr)
        rows = validate_data(self, X, dtype=np.float32, order="C", ensure_min_samples=2)
        if any(each is not None and len(each) != len(rows) for each in (labels, groups)):
            raise ValueError(f"Labels and groups need one value for each of {len(rows)} rows.")
        numbers = np.unique(np.zeros(len(rows)) if labels is None else labels, return_inverse=True)
        features, detector = Features(rows, numbers[1]), check_needs(self.detector)
        names = np.array([digest(row.tobytes()) for row in rows], object)
        names = names if groups is None else merge_groups(names, list(map(str, groups)))
        normal = NormalSet.of(features, names, self.tpr, self.trim)
        if (distinct := len(set(normal.groups))) < (needed := images_needed(self.tpr)):
            message = f"A threshold takes {needed} distinct rows, not {distinct}, so none is set."
            warnings.warn(message, stacklevel=2)
            self.detector_, self.calibration_ = detector.fit(features), Calibration(np.empty(0))
            self.offset_ = -np.inf
        else:
            self.detector_ = normal.fit(detector, self.seed)
            self.calibration_ = normal.calibrate(self.detector_, self.seed)
            self.offset_ = -self.calibration_.threshold(self.tpr)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """(N,) negated scores. Those of a class with a higher threshold are moved up by as much."""
        features = self._features(X)
        scores = self.detector_.score(features)
        return self.calibration_.allowances(features, self.tpr) - scores

    def decision_function(self, X: Any) -> np.ndarray:
        """(N,) `score_samples` less `offset_`, which is negative for OOD rows."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """(N,) −1 for OOD rows, and 1 for normal ones."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def _features(self, X: Any) -> Features:
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=np.float32, order="C", reset=False)
        return Features(rows, np.zeros(len(rows), int))
