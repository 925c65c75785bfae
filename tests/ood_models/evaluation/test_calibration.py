import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ood_models.data.split import fewest_images, make_split
from ood_models.detectors import make_detector
from ood_models.errors import UserError
from ood_models.evaluation.calibration import Calibration, images_needed
from ood_models.evaluation.normal_set import NormalSet
from samples import features


def names(count):
    return np.array([f"image{i}" for i in range(count)], dtype=object)


@pytest.mark.parametrize(("n", "tpr", "rank"), [(19, 0.95, 19), (100, 0.95, 96), (99, 0.07, 7)])
def test_threshold_is_the_conformal_order_statistic(n, tpr, rank):
    assert Calibration(np.arange(n, 0.0, -1)).threshold(tpr) == rank


def test_a_rate_that_the_count_cannot_support_says_how_many_it_takes():
    assert [images_needed(tpr) for tpr in (0.9, 0.95, 0.99)] == [9, 19, 99]
    with pytest.raises(UserError, match="takes 19"):
        Calibration(np.arange(18.0)).threshold(0.95)


@given(st.lists(st.integers(0, 30), min_size=19, max_size=80), st.integers(-1, 31))
def test_p_values_agree_with_the_threshold(scores, fresh):
    calibration = Calibration(np.array(scores, float))
    p_value = calibration.p_values(np.array([fresh]))[0]
    assert p_value == (1 + sum(score >= fresh for score in scores)) / (len(scores) + 1)
    assert (p_value <= 0.05) == (fresh > calibration.threshold(0.95))


@given(
    st.lists(st.integers(0, 1500), max_size=200),
    st.sampled_from([19, 250, 1200]),
    st.integers(0, 9),
)
def test_copies_never_straddle_a_fold_and_calibrate_once(copies, count, seed):
    digests = np.concatenate([names(count), names(1501)[copies]])
    split = make_split(digests, np.zeros(len(digests), int), seed, 0.95)
    held = [digest for _, rows in split.folds for digest in digests[rows]]
    assert len(held) == len(set(held))
    for fit, rows in split.folds:
        assert not set(digests[fit]) & set(digests[rows])
        assert set(digests[fit]) | set(digests[rows]) == set(digests)


def test_a_large_set_holds_out_a_stratified_tenth_whatever_the_file_order():
    digests, labels = names(2000), np.repeat([0, 1], [1500, 500])
    split = make_split(digests, labels, 0, 0.95)
    held = split.folds[0][1]
    assert not split.cross_fitted
    assert len(split.fit) == 1800
    assert np.bincount(labels[held]).tolist() == [150, 50]
    backwards = make_split(digests[::-1], labels[::-1], 0, 0.95).folds[0][1]
    assert set(digests[::-1][backwards]) == set(digests[held])
    assert set(make_split(digests, labels, 1, 0.95).folds[0][1]) != set(held)


@pytest.mark.parametrize(("count", "tpr"), [(999, 0.95), (2000, 0.999)])
def test_cross_fitting_is_used_when_a_tenth_is_too_few(count, tpr):
    split = make_split(names(count), np.zeros(count, int), 0, tpr)
    assert len(split.fit) == sum(len(held) for _, held in split.folds) == count


@given(st.integers(1, 60))
def test_the_stated_minimum_leaves_every_fold_enough_to_fit(k):
    count = fewest_images(0.5, k)
    split = make_split(names(max(count, 3)), np.zeros(max(count, 3), int), 0, 0.5)
    assert min(len(fit) for fit, _ in split.folds) >= k


def test_copies_of_one_image_cannot_calibrate():
    with pytest.raises(UserError, match="1 distinct"):
        make_split(np.array(["same"] * 20), np.zeros(20, int), 0, 0.95)


@pytest.mark.parametrize("spec", ["mahalanobis", "knn"])
@pytest.mark.parametrize("count", [40, 1000])
def test_about_five_percent_of_fresh_images_are_flagged(spec, count):
    random, flagged = np.random.default_rng(0), []
    for seed in range(40):
        train, fresh = (features(3 + random.normal(size=(n, 64))) for n in (count, 300))
        normal = NormalSet(train, names(count), np.zeros(count, bool), 0.95)
        detector = normal.fit(make_detector(spec), seed)
        threshold = normal.calibrate(detector, seed).threshold(0.95)
        flagged.append(np.mean(detector.score(fresh) > threshold))
    assert 0.03 < np.mean(flagged) < 0.06
