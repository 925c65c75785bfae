"""Updating a saved detector, against a fit on all the images and against its promise."""

import shutil

import numpy as np
import pytest

from ood_models import OODDetector
from ood_models.errors import UserError
from samples import flat_folder, picture, plate

SHAPE, SPOT = (48, 48), (8, 8, 24, 24)


def plates(seeds, spot=None):
    return [plate(seed, SHAPE, spot) for seed in seeds]


def pictures(kind, seeds):
    return [picture(kind, seed) for seed in seeds]


@pytest.fixture(scope="module")
def make(backbone):
    return lambda **settings: OODDetector(backbone=backbone, precision="float32", **settings)


@pytest.fixture(scope="module")
def patched(make):
    return make(patches="bank:size=512", tpr=0.8).fit(plates(range(40)))


def test_adding_and_removing_give_the_fit_on_those_images_without_the_originals(make, tmp_path):
    old, new = flat_folder(tmp_path / "old", 0, 30), flat_folder(tmp_path / "new", 0, 25, first=0)
    first, probe = make(trim=False).fit(old), [*pictures(0, range(50, 60)), picture(1, 0)]
    whole = make(trim=False).fit([old, new])
    first.save(tmp_path / "first")
    shutil.rmtree(old)
    OODDetector.load(tmp_path / "first").update(add=new).save(tmp_path / "second")
    second = OODDetector.load(tmp_path / "second")
    for found, expected in (second, whole), (second.update(remove=new), first):
        assert found.score(probe) == pytest.approx(expected.score(probe), rel=1e-3)
        assert found.info()["threshold"] == pytest.approx(expected.info()["threshold"], rel=1e-3)
    about = second.info()
    assert (about["parent"], about["images"], about["added"]) == (first.info()["id"], 55, 25)
    assert second.update(remove=old / "2000.png").info()["images"] == 54  # It is no longer there.


def test_a_new_product_passes_once_it_is_added_and_not_once_it_is_removed(patched):
    product, fresh = pictures(1, range(20)), pictures(1, range(20, 50))
    updated = patched.update(add=product, label="green")
    assert patched.predict(fresh).all() and updated.predict(fresh).mean() < 0.4
    assert updated.predict([*plates([99], SPOT), picture(2, 0)]).all()
    assert updated.info()["classes"] == {"": 40, "green": 20}
    assert updated.update(remove=product).predict(fresh).all()


@pytest.mark.parametrize(
    "patches", ["bank:size=512", pytest.param("gaussians:size=16", marks=pytest.mark.slow)]
)
def test_false_alarms_stay_as_promised(make, patches):
    flagged = []
    for start in 0, 1000, 2000:
        first = make(patches=patches, tpr=0.8).fit(plates(range(start, start + 15)))
        updated = first.update(add=plates(range(start + 100, start + 125)))
        flagged.append(updated.predict(plates(range(start + 200, start + 240))))
    assert 0.04 < np.mean(flagged) < 0.28


def test_an_added_false_alarm_is_learned_and_its_parent_is_unchanged(patched):
    alarms, before = plates([98, 99], SPOT), patched.score(plates([98], SPOT))
    assert patched.update(add=alarms).score(alarms[0]) < 0.5 * before
    assert patched.score(alarms[0]) == before


def test_what_cannot_be_done_is_refused(make, patched):
    with pytest.raises(UserError, match="over a tenth"):
        patched.update(remove=plates(range(15)))
    with pytest.raises(UserError, match="fitted on no image"):
        patched.update(remove=plates([77]))
    with pytest.raises(UserError, match="already fitted"):
        patched.update(add=plates([1]))
    with pytest.raises(UserError, match="No image to add is readable"):
        patched.update(add=[b"text"])
    with pytest.raises(UserError, match="keeps no features"):
        make(detector="mahalanobis").fit(pictures(0, range(20))).update(add=picture(0, 99))
