"""The tests of drift: their level, their power, and SciPy's answers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

from ood_models import OODDetector
from ood_models.errors import RateExceeded
from ood_models.evaluation.drift import drift_p, rank_test
from ood_models.serving.batch import score_files
from ood_models.settings import ScoreSettings
from samples import flat_folder


@given(st.integers(19, 200), st.integers(1, 200), st.floats(-1, 1))
def test_the_rank_test_is_mann_and_whitneys(n, m, shift):
    random = np.random.default_rng(n)
    normal, batch = random.normal(size=n), random.normal(shift, size=m)
    expected = mannwhitneyu(batch, normal, alternative="greater", method="asymptotic").pvalue
    assert rank_test(normal, batch) == pytest.approx(expected)


def test_it_keeps_its_level_with_few_normal_images_and_sees_a_shift_that_scores_miss():
    random, found = np.random.default_rng(0), []
    for shift in [0] * 200 + [0.5] * 10:
        normal, batch = random.normal(1, size=(20, 16)), random.normal(1, size=(60, 16))
        batch[:, :8] += 3 * shift
        found.append(drift_p(random.normal(size=20), random.normal(size=60), normal, batch))
    assert 0.01 < np.mean(np.array(found[:200]) <= 0.05) < 0.08
    assert max(found[200:]) < 0.01


@pytest.mark.parametrize("detector", ["local-mahalanobis", "mahalanobis"])
def test_scoring_reports_it_and_can_fail_on_it(backbone, tmp_path, store, detector):
    fitted = OODDetector(backbone=backbone, detector=detector)
    fitted.fit(flat_folder(tmp_path / "normal", 0, 40)).save(tmp_path / "d")
    batches = [flat_folder(tmp_path / str(kind), kind, 12, first=0) for kind in (0, 1)]
    given = {"detector": tmp_path / "d", "out": tmp_path / "s.csv", "fail_on_drift": 0.01}
    settings = [ScoreSettings.of(**given, paths=str(each)) for each in batches]
    usual, shifted = (score_files(each, store) for each in settings)
    assert usual["drift_p"] == pytest.approx(fitted.drift(batches[0]))
    settings[0].gate(usual)
    with pytest.raises(RateExceeded, match="drifted"):
        settings[1].gate(shifted)
