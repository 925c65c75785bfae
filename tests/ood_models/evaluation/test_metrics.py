import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from ood_models.evaluation import metrics
from ood_models.evaluation.measured import Measurement, mean_over_seeds

scores = st.lists(st.integers(-20, 20), min_size=1, max_size=60).map(np.array)


def measure(groups, normal, threshold):
    return Measurement.of(groups, normal, {name: each > threshold for name, each in groups.items()})


@pytest.mark.parametrize(("count", "truth"), [(20, 0.9), (20, 0.99), (50, 0.995)])
def test_intervals_cover_the_truth_with_few_images_and_few_mistakes(count, truth):
    random, gap, covered = np.random.default_rng(0), 2**0.5 * norm.ppf(truth), []
    for _ in range(150):
        groups = {"a": random.normal(0, 1, count), "b": random.normal(gap, 1, count)}
        found = measure(groups, "a", 0).figures()
        covered.append(found["auroc_low"] <= truth <= found["auroc_high"])
    assert np.mean(covered) >= 0.93


def test_the_two_fpr95_conventions_are_not_mirrored():
    normal, ood = np.arange(1.0, 101), np.array([20.5] * 10 + [200.0] * 90)
    found = metrics.aupr_and_fpr95(normal, ood)
    assert metrics.auroc(normal, ood) == pytest.approx(0.92)
    assert (found["fpr95"], found["fpr95_ood"]) == pytest.approx((0.10, 0.80))


def test_the_two_auprs_are_not_swapped():
    found = metrics.aupr_and_fpr95(np.ones(90), np.ones(10))
    assert (found["aupr_in"], found["aupr_out"]) == pytest.approx((0.9, 0.1))
    assert metrics.auroc(np.ones(90), np.ones(10)) == 0.5


def test_large_scores_do_not_saturate():
    assert metrics.auroc(np.arange(1000.0, 1010), np.arange(2000.0, 2010)) == 1


@given(scores, scores)
def test_auroc_is_scikit_learns(normal, ood):
    expected = roc_auc_score([0] * len(normal) + [1] * len(ood), [*normal, *ood])
    assert metrics.auroc(normal, ood) == pytest.approx(expected)


@given(scores, scores)
def test_fpr95_is_the_ood_share_under_the_lowest_threshold_that_keeps_95_percent(normal, ood):
    threshold = min(t for t in normal if (normal <= t).sum() * 100 >= 95 * len(normal))
    assert metrics.aupr_and_fpr95(normal, ood)["fpr95"] == pytest.approx(np.mean(ood <= threshold))


def test_bootstrap_spread_is_delongs():
    random = np.random.default_rng(0)
    normal, ood = random.normal(0, 1, 300), random.normal(1, 1, 200)
    wins = ood[:, None] > normal
    expected = np.sqrt(wins.mean(0).var(ddof=1) / 300 + wins.mean(1).var(ddof=1) / 200)
    replicates = metrics.bootstrap_auroc({"a": normal, "b": ood}, "a")
    assert replicates.mean() == pytest.approx(wins.mean(), abs=0.003)
    assert replicates.std() == pytest.approx(expected, rel=0.1)


def test_replicates_of_the_same_images_are_paired():
    random = np.random.default_rng(0)
    groups = {"a": random.normal(0, 1, 50), "b": random.normal(1, 1, 70)}
    both = metrics.bootstrap_auroc(groups, "a") + metrics.bootstrap_auroc(groups, "b")
    np.testing.assert_allclose(both, 1)


def test_ood_classes_weigh_equally_in_auroc_and_pool_at_the_threshold():
    groups = {"normal": np.array([1.0, 2, 3, 4]), "easy": np.full(9, 9.0), "hard": np.array([2.5])}
    measured = measure(groups, "normal", threshold=3)
    assert measured.against == {"easy": 1.0, "hard": 0.5}
    assert [measured.values[k] for k in ("auroc", "tpr", "ood_rejected")] == [0.75, 0.75, 0.9]


def test_several_seeds_give_a_sample_deviation():
    runs = [measure({"a": np.array([1.0, 3]), "b": np.array([x])}, "a", 2) for x in (2.0, 4.0)]
    assert mean_over_seeds(runs)["auroc"] == 0.75
    assert mean_over_seeds(runs)["auroc_sd"] == pytest.approx(0.5 / 2**0.5)
    assert "auroc_sd" not in mean_over_seeds(runs[:1])
