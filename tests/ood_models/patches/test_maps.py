"""Detectors with patches, as Python callers and `mood score` use them."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image

from ood_models import OODDetector
from ood_models.errors import UserError
from ood_models.patches import learning
from ood_models.patches.heatmap import BOX
from ood_models.serving.batch import score_files
from ood_models.serving.gallery import Gallery
from ood_models.settings import ScoreSettings
from samples import encode, picture, plate, write_parquet

SHAPE, SPOT = (64, 400), (300, 20, 316, 36)


def plates(seeds, spot=None):
    return [plate(seed, SHAPE, spot) for seed in seeds]


@pytest.fixture(scope="module")
def make(backbone):
    return lambda **settings: OODDetector(backbone=backbone, precision="float32", **settings)


@pytest.fixture(scope="module")
def detector(make):
    return make().fit(plates(range(40)))


def test_the_default_finds_and_places_a_small_defect_and_still_a_wrong_image(detector):
    assert "Patches are scored too" in str(detector)
    spotted, wrong = detector.rows([*plates([99], SPOT), picture(2, 0)])
    assert spotted["is_ood"] and wrong["is_ood"]
    assert [spotted[key] for key in BOX] == pytest.approx(SPOT, abs=16)
    good, bad, longer = detector.maps([*plates([98]), *plates([99], SPOT), plate(0, (70, 901))])
    assert (good.shape, longer.shape, bad.dtype) == (SHAPE, (70, 901), np.float32)
    assert bad[28, 308] > 3 > 1.5 > max(good.max(), bad[:, :250].max())


@pytest.mark.parametrize("patches", ["bank", "gaussians"])
def test_false_alarms_are_as_promised(make, patches):
    detectors = (make(patches=patches, tpr=0.8, seed=seed) for seed in range(3))
    flagged = [
        each.fit([plate(1000 * n + k, (48, 48)) for k in range(40)]).predict(
            [plate(1000 * n + k, (48, 48)) for k in range(100, 200)]
        )
        for n, each in enumerate(detectors)
    ]
    assert 0.05 < np.mean(flagged) < 0.3


def test_a_score_depends_on_neither_its_batch_nor_the_files_order(make, detector):
    images = [*plates([50, 51]), b"text", *plates([52], SPOT)]
    together = detector.rows(images)
    assert "error" in together.pop(2)
    alone = [detector.score([each])[0] for each in images if not isinstance(each, bytes)]
    assert alone == pytest.approx([row["score"] for row in together], abs=1e-2)
    reversed_ = make().fit(plates(range(40))[::-1])
    assert reversed_.score(plates([50, 51])) == pytest.approx(alone[:2], abs=1e-2)


def test_a_defect_among_the_training_images_does_not_become_normal(make, detector):
    dirty = make().fit([*plates(range(40)), *plates([77], SPOT)])
    clean, found = (each.maps(plates([99], SPOT))[0].max() for each in (detector, dirty))
    assert found > 0.7 * clean
    assert dirty.predict(plates([99], SPOT)).all()


def test_copies_do_not_lower_the_threshold(make):
    copies = [encode(each, "JPEG", quality=q) for each in plates(range(30)) for q in (99, 100)]
    fresh = [encode(each, "JPEG", quality=100) for each in plates(range(100, 130))]
    assert make().fit(copies).predict(fresh).mean() < 0.25


def test_images_beyond_the_sample_and_separate_ones_calibrate(make, monkeypatch):
    monkeypatch.setattr(learning, "MOST_PATCHES", 1)
    monkeypatch.setattr(learning, "FEWEST_IMAGES", 5)
    for calibration in None, plates(range(200, 225)):
        fitted = make().fit(plates(range(25)), calibration=calibration)
        assert len(fitted._fitted.calibration.scores) == 25
        assert fitted.predict(plates(range(50, 70))).mean() < 0.3
        assert fitted.predict(plates([99], SPOT)).all()


def test_deep_images_keep_their_pixel_range(make):
    def deep(images):
        return [each[..., 0] * np.uint16(4) + 3000 for each in images]

    with pytest.warns(UserWarning, match="black to white"):
        fitted = make().fit(deep(plates(range(25))))
    (found,) = fitted.maps(deep(plates([99], SPOT)))
    assert np.unravel_index(found.argmax(), SHAPE) == pytest.approx((28, 308), abs=10)


def test_small_images_and_a_named_detector_have_no_patches_unless_asked(make):
    small = [picture(0, seed) for seed in range(20)]
    for fitted in make().fit(small), make(detector="knn").fit(plates(range(20))):
        assert list(fitted.rows(small[0])[0]) == ["path", "score", "p_value", "is_ood"]
        with pytest.raises(UserError, match="--patches bank"):
            fitted.maps(small[0])
    assert make(patches="bank", detector="knn").fit(small).maps(small[0])[0].shape == (32, 32)


def test_the_maps_folder_the_table_and_the_gallery(detector, tmp_path, store):
    detector.save(saved := tmp_path / "detector")
    (new := tmp_path / "data/new").mkdir(parents=True)
    turned = Image.Exif()
    turned[274] = 3
    (new / "a.png").write_bytes(encode(plates([99], SPOT)[0][::-1, ::-1], exif=turned))
    (new / "b.png").write_bytes(b"text")
    table = write_parquet(tmp_path / "data/rows.parquet", list(map(encode, plates([1, 2]))))
    given = {"detector": saved, "paths": [str(new), str(table)], "out": tmp_path / "s.csv"}
    pages = {"gallery": tmp_path / "g.html", "normal": table}
    for more in {}, pages:  # The second run replaces the first one's files.
        score_files(ScoreSettings.of(**given, maps=tmp_path / "maps", **more), store)
    assert sorted(str(p.relative_to(tmp_path / "maps")) for p in tmp_path.glob("maps/**/*.*")) == [
        f"{name}.{end}"
        for name in ("new/a.png", "rows.parquet#0", "rows.parquet#1")
        for end in ("map.npy", "overlay.jpg")
    ]
    expected = detector.maps(plates([99], SPOT))[0]
    np.testing.assert_allclose(np.load(tmp_path / "maps/new/a.png.map.npy"), expected, atol=1e-3)
    spotted, unreadable, *_ = csv.DictReader((tmp_path / "s.csv").read_text().splitlines())
    assert [int(spotted[key]) for key in BOX] == pytest.approx(SPOT, abs=16)
    assert unreadable["box_left"] == ""
    with pytest.raises(UserError, match="among the images"):
        score_files(ScoreSettings.of(**given, maps=new / "maps"), store)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("patches", ["bank", "gaussians"])
def test_a_gpu_makes_the_cpus_maps(make, patches, tmp_path):
    make(patches=patches, device="cuda").fit(plates(range(20))).save(tmp_path / "d")
    loaded = (OODDetector.load(tmp_path / "d", device=each) for each in ("cuda", "cpu"))
    found, expected = (each.maps(plates([99], SPOT))[0] for each in loaded)
    np.testing.assert_allclose(found, expected, atol=0.02 * expected.max())


def test_the_gallery_gets_each_images_own_heatmap(detector, tmp_path, store, monkeypatch):
    detector.save(saved := tmp_path / "detector")
    images = [*map(encode, plates([1])), b"text", *map(encode, plates([99, 98], SPOT))]
    table, shown = write_parquet(tmp_path / "rows.parquet", images), []
    monkeypatch.setattr(Gallery, "write", lambda self, title, unusual, *_: shown.extend(unusual))
    given = {"out": tmp_path / "s.csv", "gallery": tmp_path / "g.html", "normal": table}
    score_files(ScoreSettings.of(detector=saved, paths=[str(table)], **given), store)
    assert len(shown) == 3
    for _, image, (heatmap,) in shown:
        np.testing.assert_allclose(heatmap.pixels(), detector.maps(image)[0], atol=1e-3)
