"""One contract for every registered detector, then each against independent maths."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.covariance import EmpiricalCovariance, LedoitWolf, ShrunkCovariance
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from ood_models.detectors import DETECTORS, check_needs, make_detector
from ood_models.detectors.knn import largest_products
from ood_models.errors import UserError
from ood_models.evaluation.metrics import auroc
from ood_models.features.embeddings import Head
from ood_models.settings.methods import ONE_CLASS_DETECTOR
from ood_models.storage.artifact import Artifact, json_bytes
from samples import features


def classified(rows, labels=None):
    """Features with all that any detector needs. The head reads the first three axes."""
    width = np.shape(rows)[1]
    plain = replace(features(rows, labels), head=Head(np.eye(3, width), np.zeros(3)))
    noise = np.random.default_rng(0).uniform(0, 1, (30, width))
    return replace(plain, second=plain, noise=replace(features(noise), head=plain.head))


def clusters(count, seed, first=0):
    """Three classes, along the axes from `first`; fainter if those are not the head's."""
    labels = np.arange(count) % 3
    noise = np.abs(np.random.default_rng(seed).normal(0, 0.2, (count, 16)))
    noise[:, :3] /= 4
    return classified((3 if first else 5) * np.eye(16)[first + labels] + noise, labels)


@pytest.fixture(params=DETECTORS)
def detector(request):
    return make_detector(request.param)


@pytest.fixture
def read(detector):
    """Gives features the layout of the detector's readout, from a network that knows three axes."""

    def layout(plain):
        rows = plain.embeddings
        sure = rows[:, :3].max(axis=1, keepdims=True)
        views = log_softmax(sure[..., None] * np.eye(4) + rows[:, None, -4:], axis=2)
        true_views, first = views.diagonal(0, 1, 2), [rows] * ("head" in detector.needs)
        columns = {
            "memberships": [rows, softmax(rows[:, :3], axis=1)],
            "energy-terms": [np.square(rows[:, -1:]), -sure],
            "inversion-errors": [np.square(rows[:, 3:])],
            "view-softmaxes": [views.reshape(len(rows), -1)],
            "view-likelihoods": [*first, true_views],
            "turned-projections": [rows, sure] * 4,
            "turned-logits": [rows, rows[:, :3]],
            "perturbed-cosines": [rows, np.tanh(sure * np.arange(1, 8))],
        }.get(detector.readout.partition(":")[0], [rows])
        return replace(plain, embeddings=np.hstack(columns).astype("f4"))

    return layout


def test_higher_is_more_ood(detector, read):
    detector.fit(read(clusters(150, 0)))
    normal, ood = read(clusters(60, 1)), read(clusters(60, 2, first=5))
    assert auroc(detector.score(normal), detector.score(ood)) > 0.9


def test_order_and_batching_change_nothing(detector, read):
    train, test = read(clusters(150, 0)), read(clusters(2500, 1))
    whole = detector.fit(train).score(test)
    detector.fit(train.take(np.random.default_rng(0).permutation(150)))
    parts = [detector.score(test.take(rows)) for rows in (slice(1), slice(1, 1), slice(1, None))]
    np.testing.assert_allclose(np.concatenate(parts), whole, rtol=1e-3, atol=1e-3)


def test_saving_round_trips(detector, read, store):
    detector.fit(read(clusters(150, 0))).save(artifact := Artifact(store, "detector"))
    loaded, test = type(detector).load(artifact), read(clusters(9, 1))
    np.testing.assert_allclose(loaded.score(test), detector.score(test))


def test_misuse_is_refused(detector, read):
    with pytest.raises(UserError, match="not been fitted"):
        detector.score(clusters(3, 0))
    detector.fit(read(clusters(150, 0)))
    for wrong in features(np.ones((2, 17))), read(features(np.ones((2, 16)), network="other")):
        with pytest.raises(UserError, match="another network"):
            detector.score(wrong)


@pytest.mark.parametrize("rows", [np.ones((20, 8)), np.zeros((20, 8)), np.eye(20, 8)])
def test_degenerate_data_gives_finite_scores(detector, read, rows):
    detector.fit(read(classified(rows, np.arange(20) % 2)))
    scores = detector.score(read(classified([np.zeros(8), np.ones(8), np.arange(8)])))
    assert np.isfinite(scores).all()


@given(st.integers(5, 80), st.integers(2, 40), st.integers(0, 99))
def test_mahalanobis_is_scikit_learns(n, d, seed):
    random = np.random.default_rng(seed)
    train, test = (features(1 + random.normal(size=(m, d)) * np.arange(1, d + 1)) for m in (n, 9))
    rows, queries = (normalize(each.embeddings.astype(float)) for each in (train, test))
    for spec, reference in {
        "mahalanobis": LedoitWolf(),
        "mahalanobis:shrinkage=0.9": ShrunkCovariance(shrinkage=0.9),
    }.items():
        expected = reference.fit(rows).mahalanobis(queries)
        np.testing.assert_allclose(make_detector(spec).fit(train).score(test), expected, rtol=1e-4)


@pytest.mark.parametrize("n", [20, 300])
def test_no_shrinkage_is_the_papers_pseudo_inverse(n):
    random = np.random.default_rng(0)
    train, test = features(random.normal(size=(n, 64))), features(random.normal(size=(9, 64)))
    rows, queries = (normalize(each.embeddings.astype(float)) for each in (train, test))
    scores = make_detector("mahalanobis:shrinkage=0").fit(train).score(test)
    np.testing.assert_allclose(
        scores, EmpiricalCovariance().fit(rows).mahalanobis(queries), rtol=1e-4
    )


def test_mean_squared_training_distance_is_the_dimension():
    train = features(np.random.default_rng(0).normal(2, 7, (5000, 8)))
    detector = make_detector("mahalanobis:shrinkage=0,normalise=false").fit(train)
    assert detector.score(train).mean() == pytest.approx(8)


def test_a_shift_along_a_constant_column_is_flagged():
    rows = np.random.default_rng(0).normal(size=(70, 64))
    rows[:, 0], rows[:, 2] = 0, rows[:, 1]
    rows[:, 3] += 20
    detector = make_detector("mahalanobis").fit(features(rows[:20]))
    fresh, shifted = (detector.score(features(rows[20:] + s * np.eye(64)[0])) for s in (0, 15))
    assert np.isfinite(fresh).all()
    assert shifted.min() > fresh.max()


def test_knn_over_a_large_bank_is_exact_in_bounded_memory():
    random = np.random.default_rng(0)
    bank, test = features(random.normal(size=(60_000, 8))), features(random.normal(size=(4200, 8)))
    detector = make_detector("knn:k=7").fit(bank)
    tracemalloc.start()
    scores = detector.score(test)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    search = NearestNeighbors(n_neighbors=7, metric="cosine").fit(bank.embeddings)
    expected = search.kneighbors(test.embeddings[::40])[0][:, -1]
    np.testing.assert_allclose(scores[::40], expected, atol=1e-5)
    assert peak < 60_000 * 4200  # a quarter of the whole float32 distance matrix


def test_more_neighbours_than_images_is_a_clear_error():
    with pytest.raises(UserError, match="needs 50 images to fit, and has 30"):
        make_detector("knn:k=50").fit(clusters(30, 0))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mahalanobs", "Did you mean 'mahalanobis'"),
        ("knn:n=3", "Choose from: k"),
        ("knn:k", "like knn:k=20"),
        ("knn:k=2.5", "wrong kind"),
        ("knn:k=0", "at least 1"),
        ("mahalanobis:shrinkage=2", "from 0 to 1"),
        ("oc-svm:nu=0", "nu must be above 0"),
        ("csi:samples=0", "samples must be above 0"),
    ],
)
def test_a_wrong_name_or_option_says_how_to_fix_it(spec, message):
    with pytest.raises(UserError, match=message):
        make_detector(spec)


@given(st.integers(2, 6), st.integers(0, 99))
def test_the_class_forms_follow_their_definitions(classes, seed):
    random = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(classes), random.integers(classes, size=40)]) * 3
    train = features(random.normal(size=(len(labels), 9)) + np.sin(labels)[:, None], labels)
    test = features(random.normal(size=(7, 9)))
    rows, queries = (normalize(each.embeddings.astype(float)) for each in (train, test))
    means = {k: rows[labels == k].mean(axis=0) for k in set(labels)}
    own = np.array([means[k] for k in labels])
    within = LedoitWolf(assume_centered=True).fit(rows - own)
    nearest = np.min([within.mahalanobis(queries - mean) for mean in means.values()], axis=0)
    total, centred = within.covariance_ + np.cov(own.T, bias=True), queries - rows.mean(axis=0)
    background = np.einsum("nd,de,ne->n", centred, np.linalg.inv(total), centred)
    for spec, expected in ("class", nearest), ("relative", nearest - background):
        scores = make_detector(f"{spec}-mahalanobis").fit(train).score(test)
        np.testing.assert_allclose(scores, expected, atol=1e-3)


@given(st.integers(12, 90), st.integers(3, 60), st.integers(0, 99))
@pytest.mark.parametrize("name", ["relative-local", "relative-tight"])
def test_the_local_distance_is_that_of_the_best_blend_of_neighbours(name, n, d, seed):
    random = np.random.default_rng(seed)
    train = features(1 + random.normal(size=(n, d)), np.arange(n) % 2)
    test = features(1 + random.normal(size=(5, d)))
    rows, queries = (normalize(each.embeddings.astype(float)) for each in (train, test))
    numbers = NearestNeighbors(n_neighbors=min(n, 50)).fit(rows).kneighbors(queries)[1]
    blended = []
    for query, near in zip(queries, rows[numbers], strict=True):
        variance = near.var(axis=0).sum()
        ridge = (variance / 4 if name == "relative-tight" else variance**3) + 1e-6
        # A Lagrange multiplier gives the least w·G·w whose weights sum to 1.
        gram = (near - query) @ (near - query).T + ridge * np.eye(len(near))
        blended.append(1 / np.linalg.inv(gram).sum())
    detector = make_detector(name).fit(train)
    relative = make_detector("relative-mahalanobis").fit(train).score(test)
    first, second = detector.state["spread"]
    found = (detector.score(test) - relative / first) * second
    np.testing.assert_allclose(found, blended, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("classes", "weight"), [(3, 0.125), (6, 0.5), (10, 1), (25, 1)])
def test_the_relative_distance_weighs_less_with_few_classes(classes, weight):
    train = features(np.random.default_rng(0).normal(size=(200, 30)), np.arange(200) % classes)
    relative = make_detector("relative-mahalanobis").fit(train).score(train)
    for name, share in ("relative-local", 1), ("relative-tight", 1 / 2):
        divisor = make_detector(name).fit(train).state["spread"][0]
        assert (relative / divisor).std() == pytest.approx(share * weight)


@given(st.integers(3, 90), st.integers(3, 60), st.floats(0.2, 3), st.integers(0, 99))
def test_local_mahalanobis_is_a_gaussian_of_the_nearest_rows(n, d, spread, seed):
    random = np.random.default_rng(seed)
    train, test = (features(1 + spread * random.normal(size=(m, d))) for m in (n, 5))
    rows, queries = (normalize(each.embeddings.astype(float)) for each in (train, test))
    shrinkage = np.clip(1.3 * rows.var(axis=0).sum(), LedoitWolf().fit(rows).shrinkage_, 1)
    whitening = np.linalg.cholesky(ShrunkCovariance(shrinkage=shrinkage).fit(rows).precision_)
    rows, queries, k, expected = rows @ whitening, queries @ whitening, min(n, 50), []
    numbers = NearestNeighbors(n_neighbors=k).fit(rows).kneighbors(queries)[1]
    for query, near in zip(queries, rows[numbers], strict=True):
        floor, offset = near.var(axis=0).sum() / 4 / k, query - near.mean(axis=0)
        covariance = np.cov(near.T, bias=True) + floor * np.eye(d)
        expected.append(floor * (1 + offset @ np.linalg.solve(covariance, offset)))
    scores = make_detector("local-mahalanobis").fit(train).score(test)
    np.testing.assert_allclose(scores, expected, rtol=1e-3)


def test_the_default_for_unlabelled_images_flags_what_lies_between_their_modes():
    normal = clusters(300, 0)
    between = features(normal.embeddings[:60] + normal.embeddings[1:61])
    detector = make_detector(ONE_CLASS_DETECTOR).fit(features(normal.embeddings))
    assert auroc(detector.score(clusters(60, 1)), detector.score(between)) > 0.99


@given(st.integers(1, 20_000), st.integers(1, 45), st.integers(0, 99))
def test_the_largest_products_are_a_full_sorts_even_with_ties(n, k, seed):
    random = np.random.default_rng(seed)
    bank, queries = (random.integers(-9, 9, (m, 4)).astype("f4") for m in (n + k, 3))
    products, numbers = largest_products(queries, bank, k)
    np.testing.assert_array_equal(products, -np.sort(-queries @ bank.T)[:, :k])
    np.testing.assert_array_equal(products, np.take_along_axis(queries @ bank.T, numbers, 1))
    assert all(len(set(row)) == k for row in numbers)


def test_a_thousand_classes_need_no_array_of_every_difference():
    random = np.random.default_rng(0)
    train = features(random.normal(size=(5000, 64)), np.arange(5000) % 1000)
    tracemalloc.start()
    scores = make_detector("class-mahalanobis").fit(train).score(train)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(scores) == 5000
    assert peak < 5000 * 1000 * 8


def test_the_dml_family_by_hand():
    head = Head(np.array([[2.0, 0], [0, 1]]), np.array([0.0, 1]))

    def pair(first, second):
        return replace(features(first), head=head, second=replace(features(second), head=head))

    # Held out: cosines 1 and 0.8, second norms 1 and 3. The training rows must not be used.
    held_out = pair([[1, 0], [3, 4]], [[1, 0], [0, 3]])
    train = replace(pair([[9, 9]] * 2, [[9, 9]] * 2), held_out=held_out)
    test = pair([[12, 5]], [[6, 8]])
    for spec, expected in {
        "max-cosine": 12 / 13,
        "mcf": 12 / 13,
        "max-norm": 13,
        "mnc": 10,
        "dml-plus": 12 / 13 / 0.9 + 10 / 2,
        "max-avg-logit": (24 + 12) / 2,
    }.items():
        assert make_detector(spec).fit(train).score(test) == pytest.approx([-expected]), spec


def through_a_cosine_head(rows):
    return replace(features(rows), head=Head(np.diag([2.0, 5]), np.zeros(2), "cosine", 40))


def test_a_cosine_heads_logits_are_read_from_the_raw_feature():
    train, test = through_a_cosine_head([[3.5, 3.5]] * 2), through_a_cosine_head([[3, 4]])
    assert test.logits[0] == pytest.approx([24, 32])
    for spec, expected in {
        "max-logit": 4,
        "max-logit:raw=false": 32,
        "msp": softmax([3, 4])[1],
        "energy": logsumexp([3, 4]),
        "react": logsumexp([3, 3.5]),
        "grad-norm": 7 * np.abs(softmax([3, 4]) - 0.5).sum(),
        "odin": softmax([0.024, 0.032])[1],
    }.items():
        assert make_detector(spec).fit(train).score(test) == pytest.approx([-expected]), spec


def test_a_detector_stored_without_the_raw_option_still_reads_the_heads_outputs(store):
    test, new, old = through_a_cosine_head([[3, 4]] * 2), *(Artifact(store, n) for n in "ab")
    (detector := make_detector("max-logit")).fit(test).save(new)
    about = json_bytes({"options": {}, "fitted_on": ["net", 2]})
    old.write({"detector.json": about, "state.safetensors": new.read("state.safetensors")})
    assert [detector.load(each).score(test)[0] for each in (new, old)] == pytest.approx([-4, -32])


def dml_weight(normal, noise):
    head = Head(np.array([[1.0, 0]]), np.zeros(1))
    train, noise = (replace(features(rows), head=head) for rows in (normal, noise))
    return make_detector("dml").fit(replace(train, noise=noise)).state["lambda"][0]


def test_dml_takes_the_weight_nearest_to_max_logits_that_rejects_noise():
    # Cosine 0 and norm 5 is beaten once λ + 2 > 5: on the grid 2·10^(k/4), from k = 1.
    assert dml_weight([[2, 0]] * 2, [[0, 5]]) == pytest.approx(2 * 10**0.25)
    assert dml_weight([[2, 0]] * 2, [[0, 1]]) == pytest.approx(2)


def test_a_gain_within_the_error_does_not_take_dmls_weight_to_the_end_of_its_grid():
    noise = [[0, 5]] * 89 + [[3, 0]] * 10 + [[0, 1500]]  # Only the last weight rejects the last.
    assert dml_weight([[2, 0]] * 100, noise) == pytest.approx(2 * 10**0.25)


@pytest.mark.parametrize(("spec", "message"), [("msp", "a classifier"), ("mnc", "two networks")])
def test_a_detector_says_what_it_lacks(spec, message):
    with pytest.raises(UserError, match=message):
        check_needs(spec)


def test_a_users_own_file_is_read_again_when_it_changes(tmp_path):
    code = (
        "from dataclasses import dataclass\nfrom ood_models.detectors import Detector\n"
        "@dataclass\nclass Mine(Detector):\n    times: float = 1\n"
        "    def _score(self, features): return self.times * features.embeddings[:, {}]\n"
    )
    file, rows = tmp_path / "mine.py", features([[1, 2], [3, 4]])
    for column in (0, 1):
        file.write_text(code.format(column))
        scores = make_detector(f"{file}:Mine:times=2").fit(rows).score(rows)
        assert list(scores) == list(2 * rows.embeddings[:, column])
    with pytest.raises(UserError, match="must subclass"):
        make_detector(f"{file}:dataclass")
    with pytest.raises(UserError, match="Cannot load"):
        make_detector(f"{tmp_path}/absent.py:Mine")
