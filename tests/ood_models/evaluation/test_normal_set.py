"""The threshold's promise, on training sets as people have them."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ood_models import OODDetector
from ood_models.data.datasets import TRAIN, Source, open_images
from ood_models.data.packs import pack_encoded
from ood_models.data.split import hold_out
from ood_models.detectors import make_detector
from ood_models.errors import UserError
from ood_models.evaluation.calibration import Calibration
from ood_models.evaluation.normal_set import NormalSet
from ood_models.features.neighbours import near_copies
from ood_models.storage.artifact import Artifact
from samples import SHARED, encode, features, needs_real_data

WIDTH, DRAWS = 64, 20
CENTRES = 2.5 * np.random.default_rng(1).normal(size=(4, WIDTH))


def draw(random, *counts, spread=1.0):
    """Rows around the first few CENTRES, so many of each."""
    kinds = np.repeat(range(len(counts)), counts)
    return CENTRES[kinds] + spread * random.normal(size=(len(kinds), WIDTH)), kinds


def fitted(rows, labels=None, spec="local-mahalanobis", seed=0):
    """The normal set, and a function from rows to whether each is flagged."""
    images = pack_encoded([], "")
    names = np.arange(len(rows)).astype(str).astype(object)
    images = replace(images, ids=names, known_digests=names)
    normal = NormalSet.of(features(rows, labels), images.groups, 0.95)
    detector = normal.fit(make_detector(spec), seed)
    calibration = normal.calibrate(detector, seed)

    def flags(fresh):
        return calibration.decide(detector.score(features(fresh)), features(fresh), 0.95)["is_ood"]

    return normal, flags


@pytest.mark.parametrize("copies", [2, 5])
def test_near_copies_do_not_tighten_the_threshold(copies):
    random, rates = np.random.default_rng(0), []
    for _ in range(DRAWS):
        rows = np.repeat(draw(random, 60)[0], copies, axis=0)
        _, flags = fitted(rows + 0.2 * random.normal(size=rows.shape))
        rates.append(flags(draw(random, 200)[0]).mean())
    assert np.mean(rates) < 0.06


def test_copies_are_found_among_more_rows_than_are_compared_exactly():
    random = np.random.default_rng(0)
    rows = draw(random, 3000, 3000)[0]
    numbers = near_copies(features(np.vstack([rows, rows + 0.1 * random.normal(size=rows.shape)])))
    assert np.mean(numbers[:6000] == numbers[6000:]) > 0.97
    assert len(set(numbers[:6000])) > 5950


@pytest.mark.parametrize(("count", "outliers"), [(30, 1), (60, 1), (160, 2), (190, 10)])
def test_a_few_outliers_are_named_and_do_not_make_their_kind_normal(count, outliers):
    random, caught, alarms = np.random.default_rng(0), [], []
    for _ in range(DRAWS):
        rows, kinds = draw(random, count, outliers)
        normal, flags = fitted(rows)
        assert normal.strays[kinds == 1].all()
        caught.append(flags(draw(random, 0, 100)[0]).mean())
        alarms.append(flags(draw(random, 100)[0]).mean())
    assert (np.mean(caught) > 0.95, np.mean(alarms) < 0.06) == (True, True)


@pytest.mark.parametrize(("counts", "labelled"), [((170, 30), False), ((190, 10), True)])
def test_a_sizeable_mode_or_a_labelled_class_stays_normal(counts, labelled):
    random, alarms = np.random.default_rng(0), []
    for _ in range(DRAWS):
        rows, kinds = draw(random, *counts)
        alarms.append(fitted(rows, kinds if labelled else None)[1](draw(random, 0, 100)[0]).mean())
    assert np.mean(alarms) < 0.2


@pytest.mark.parametrize(
    ("common", "rare", "most"), [(300, 15, 0.09), (300, 5, 0.22), (1200, 25, 0.07)]
)
def test_a_rare_class_keeps_the_rate_that_its_count_allows(common, rare, most):
    random, alarms = np.random.default_rng(0), []
    for _ in range(DRAWS):
        rows = np.vstack([draw(random, common)[0], draw(random, 0, rare, spread=1.5)[0]])
        _, flags = fitted(rows, np.repeat([0, 1], [common, rare]), "class-mahalanobis")
        alarms.append(flags(draw(random, 0, 100, spread=1.5)[0]).mean())
    assert np.mean(alarms) < most


@pytest.mark.parametrize("count", [30, 64, 70])
def test_the_rate_holds_without_shrinkage_near_as_many_images_as_dimensions(count):
    random = np.random.default_rng(0)
    rates = [
        fitted(draw(random, count)[0], spec="mahalanobis:shrinkage=0")[1](
            draw(random, 200)[0]
        ).mean()
        for _ in range(3 * DRAWS)
    ]
    assert np.mean(rates) < 0.06


def test_class_thresholds_are_saved(store):
    means, queries = np.eye(2, dtype="f4"), features([[1, 0], [0, 1], [0, 1]])
    Calibration(np.arange(19.0), means, {1: np.array([20.0, 30])}).save(Artifact(store, "c"))
    found = Calibration.load(Artifact(store, "c")).decide(np.array([25.0, 25, 31]), queries, 0.95)
    assert found["is_ood"].tolist() == [True, False, True]
    assert found["p_value"].tolist() == pytest.approx([1 / 20, 2 / 3, 1 / 3])


def scenes(seeds):
    blocks = (
        np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype="u1") for seed in seeds
    )
    return [Image.fromarray(each).resize((48, 48)) for each in blocks]


def test_a_network_never_trains_on_a_copy_of_what_calibrates_it(store):
    originals = scenes(range(40))
    copies = [encode(each.transpose(Image.FLIP_LEFT_RIGHT), "JPEG") for each in originals]
    images = replace(
        pack_encoded([*map(encode, originals), *copies], store), ids=np.arange(80) % 40
    )
    train, held_out = hold_out(images, 0, 0.95)
    assert (len(set(held_out.ids)), set(train.ids) & set(held_out.ids)) == (19, set())


def test_calibration_images_that_copy_training_ones_are_left_out(backbone):
    train, fresh = scenes(range(30)), scenes(range(100, 120))
    copies = [encode(each, "JPEG") for each in train]
    with pytest.raises(UserError, match="30 images in --calibration are near-copies"):
        OODDetector(backbone=backbone).fit(train, calibration=copies)
    with pytest.warns(match="near-copies of training images, and are left out"):
        OODDetector(backbone=backbone).fit(train, calibration=copies + fresh)


@needs_real_data
@pytest.mark.slow
def test_resaved_photographs_leave_fresh_ones_normal():
    photos = list(open_images(Source.at(str(SHARED / "clothing")), TRAIN).encoded())
    train, fresh = photos[::10], photos[5::10]
    copies = [encode(Image.open(io.BytesIO(each)), "JPEG", quality=85) for each in train]
    assert OODDetector(preset="fast").fit(train + copies).predict(fresh).mean() <= 0.12
