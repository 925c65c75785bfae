"""The estimator, by scikit-learn's own checks."""

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from ood_models import EmbeddingDetector


@pytest.mark.filterwarnings("ignore:A threshold takes")
def test_it_passes_check_estimator():
    assert "passed" in {each["status"] for each in check_estimator(EmbeddingDetector())}


def test_in_a_pipeline_it_keeps_its_promise_with_scikit_learns_signs():
    random = np.random.default_rng(0)
    rows = random.normal(size=(1500, 30)) * np.geomspace(10, 0.1, 30)
    odd = random.normal(size=(50, 30)) * np.geomspace(0.1, 10, 30)
    pipeline = make_pipeline(PCA(20), EmbeddingDetector(tpr=0.9)).fit(rows[:500])
    assert np.mean(pipeline.predict(rows[500:]) == 1) == pytest.approx(0.9, abs=0.04)
    assert (pipeline.predict(odd) == -1).all() and (pipeline.decision_function(odd) < 0).all()


def test_a_rare_class_keeps_its_own_threshold():
    random = np.random.default_rng(0)
    common, rare = random.normal(0, 0.1, (300, 16)), random.normal(0, 0.4, (230, 16))
    common[:, 0], rare[:, 1] = 3, 3
    rows, labels = np.vstack([common, rare[:30]]), ["common"] * 300 + ["rare"] * 30
    assert np.mean(EmbeddingDetector().fit(rows, labels=labels).predict(rare[30:]) == -1) < 0.12
