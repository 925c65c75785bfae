"""Each comparator's score against a hand-worked value or an independent formula."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize, scale
from sklearn.svm import OneClassSVM

from ood_models.detectors import make_detector
from ood_models.detectors.transformations import fit_dirichlets
from ood_models.evaluation.normal_set import NormalSet
from ood_models.features.embeddings import Head
from samples import features

RANDOM = st.integers(0, 999).map(np.random.default_rng)
few = settings(max_examples=10)


def scores(spec, train, test, head=None):
    train, test = (replace(features(rows), head=head) for rows in (train, test))
    return make_detector(spec).fit(train).score(test)


@few
@given(RANDOM, st.sampled_from([0.1, 0.5, 0.9]))
def test_the_svm_is_scikit_learns_on_the_codes(random, nu):
    train, test = (random.normal(size=(n, 6)).astype("f4") for n in (80, 9))
    codes = np.tanh(train.astype(float))
    svm = OneClassSVM(nu=nu, gamma=1 / np.trace(np.cov(codes.T, bias=True))).fit(codes)
    expected = -svm.decision_function(np.tanh(test)) / (nu * 80)
    np.testing.assert_allclose(scores(f"oc-svm:nu={nu}", train, test), expected, atol=1e-4)


@few
@given(RANDOM)
def test_dagmms_energy_is_a_weighted_mixtures(random):
    z, shares = random.normal(size=(50, 4)), random.dirichlet(np.ones(3), 50)
    density = sum(
        each.mean()
        * stats.multivariate_normal(
            np.average(z, 0, each), np.cov(z.T, aweights=each, bias=True) + 1e-3 * np.eye(4)
        ).pdf(2 * z)
        for each in shares.T
    )
    found = scores("dagmm", np.hstack([z, shares]), np.hstack([2 * z, shares]))
    np.testing.assert_allclose(found, -np.log(density), rtol=1e-4)


@few
@given(RANDOM, st.floats(0.1, 300))
def test_a_fitted_dirichlet_has_the_mean_logs_that_it_was_given(random, size):
    alphas = size * random.uniform(0.05, 2, (3, 7))
    mean_logs = special.digamma(alphas) - special.digamma(alphas.sum(1, keepdims=True))
    np.testing.assert_allclose(fit_dirichlets(mean_logs), alphas, rtol=1e-4)


def test_geoms_score_differs_by_the_dirichlets_log_densities():
    random, alphas = np.random.default_rng(0), 1 + 6 * np.eye(3)
    train, test = (np.hstack([random.dirichlet(a, n) for a in alphas]) for n in (20_000, 6))
    parts = zip(np.hsplit(test, 3), alphas, strict=True)
    expected = -np.mean([stats.dirichlet.logpdf(p.T, a) for p, a in parts], axis=0)
    found = scores("geom", np.log(train), np.log(test))
    np.testing.assert_allclose(found - found[0], expected - expected[0], atol=0.03)


@pytest.mark.parametrize(
    ("spec", "row", "expected"),
    [
        ("dsebm", [4, -1.5], 2.5),
        ("adgan", [0.1, 0.2, 0.6], 0.3),
        ("rot", np.log([0.5, 0.25, 1, 0.1]), -1.85),
        ("rot-trans", np.log([0.5, 0.25, 1, 0.1, 0.1, 0.2]), -2.15),
        ("goad", np.log([0.5, 0.25]), np.log(8)),
    ],
)
def test_the_sums_by_hand(spec, row, expected):
    assert scores(spec, [row] * 2, [row]) == pytest.approx([expected])


def test_the_labelled_forms_by_hand():
    head = Head(np.eye(2), np.zeros(2))
    row = [np.log(9), 0, *np.log([0.5, 0.5, 0.25, 1])]
    expected = -stats.entropy([0.5, 0.5], [0.9, 0.1]) + np.log(2)
    assert scores("rot-labelled", [row] * 2, [row], head) == pytest.approx([expected])
    row = [9, 9, 0, np.log(4)]
    assert scores("csi-labelled", [row] * 2, [row], head) == pytest.approx([-0.8])


@few
@given(RANDOM)
def test_csis_score_term_by_term(random):
    train, test = (1 + random.normal(size=(n, 4, 6)) for n in (30, 5))
    expected = np.zeros(5)
    for image, turn in np.ndindex(5, 4):
        z, bank = test[image, turn, :5], train[:, turn, :5]
        cosine = (normalize(bank) @ z / np.linalg.norm(z)).max()
        expected[image] -= cosine * np.linalg.norm(z) / np.linalg.norm(bank, axis=1).mean()
        expected[image] -= test[image, turn, 5] / train[:, turn, 5].mean()
    found = scores("csi", train.reshape(30, -1), test.reshape(5, -1))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("spec", ["ssd", "ssd-plus"])
def test_ssd_is_the_pseudo_inverse_of_standardised_unit_features(spec):
    rows = np.random.default_rng(0).normal(1, np.arange(1, 9), (100, 8))
    standard = scale(normalize(rows))
    inverse = np.linalg.pinv(np.cov(standard.T, bias=True))
    expected = np.einsum("nd,de,ne->n", standard, inverse, standard)
    np.testing.assert_allclose(scores(spec, rows, rows), expected, rtol=1e-3)


@pytest.mark.parametrize(("count", "k"), [(40, 1), (5000, 5)])
def test_knn_plus_takes_a_thousandth_of_the_images(count, k):
    train, test = np.split(np.random.default_rng(0).normal(size=(count + 9, 8)), [count])
    expected = NearestNeighbors(n_neighbors=k).fit(normalize(train)).kneighbors(normalize(test))[0]
    np.testing.assert_allclose(scores("knn-plus", train, test), expected[:, -1], atol=1e-4)


def test_godins_step_is_the_best_on_held_out_normal_images():
    train, held_out = (features(np.eye(9)[[column] * 2]) for column in (3, 6))
    detector = make_detector("godin").fit(replace(train, held_out=held_out))
    assert detector.score(features([np.arange(9)])).tolist() == [-6]


def test_a_comparator_is_fitted_on_strays_too():
    rows = features(np.random.default_rng(0).normal(size=(30, 4)))
    normal = NormalSet(replace(rows, held_out=rows), np.arange(30), np.arange(30) < 2, 0.95)
    assert [len(normal.split(make_detector(s), 0).fit) for s in ("knn", "knn-plus")] == [28, 30]
