"""A detector fitted, saved, loaded and run over files, without any service."""

import csv
import io
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from ood_models import OODDetector, features_of
from ood_models.data.datasets import locate, open_dataset
from ood_models.detectors import make_detector
from ood_models.errors import UserError
from ood_models.evaluation.normal_set import NormalSet
from ood_models.serving import batch
from ood_models.serving.batch import score_files
from ood_models.settings import ScoreSettings
from ood_models.storage.artifact import Artifact
from samples import SHARED, encode, flat_folder, needs_real_data, picture, tiny_backbone


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Fitted on 30 red images, with a backbone that is then deleted."""
    root = tmp_path_factory.mktemp("saved")
    detector = OODDetector(backbone=tiny_backbone(root / "backbone"), precision="float32")
    detector.fit(flat_folder(root / "normal", 0, 30)).save(root / "detector")
    shutil.rmtree(root / "backbone")
    return (root / "detector").rename(root / "moved")


@pytest.fixture
def score(saved, tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*paths, out="scores.csv", **more):
        summary = score_files(ScoreSettings.of(detector=saved, paths=paths, out=out, **more), store)
        with (tmp_path / "scores.csv").open(encoding="utf-8") as file:
            return summary, list(csv.DictReader(file))

    return run


def test_a_saved_detector_stands_alone_and_gives_verdicts(saved):
    assert {path.suffix for path in saved.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    detector = OODDetector.load(saved)
    assert detector.predict([picture(1, seed) for seed in range(20)]).all()
    assert detector.predict([picture(0, seed) for seed in range(100)]).mean() < 0.15
    with pytest.raises(UserError, match="takes 99 calibration images"):
        detector.predict(picture(0, 0), tpr=0.99)


def test_a_loaded_detector_is_fitted_again_as_what_it_was(backbone, tmp_path):
    red, green = ([picture(kind, seed) for seed in range(12)] for kind in (0, 1))
    stated = {"backbone": backbone, "detector": "knn:k=2", "tpr": 0.8, "precision": "float32"}
    OODDetector(**stated).fit(red).save(tmp_path)
    again, expected = OODDetector.load(tmp_path).fit(green), OODDetector(**stated).fit(green)
    assert again.rows(red + green) == expected.rows(red + green)


def test_a_new_extraction_version_reuses_nothing(backbone, tmp_path, monkeypatch):
    for version in (1, 1, 2):
        monkeypatch.setattr("ood_models.features.extraction.VERSION", version)
        OODDetector(tmp_path, backbone=backbone).fit([picture(0, seed) for seed in range(20)])
    kinds = "features", "detectors", "calibrations"
    assert [len(list((tmp_path / kind).iterdir())) for kind in kinds] == [2, 2, 2]


def test_the_pixel_range_is_saved_with_the_detector(backbone, tmp_path):
    def twelve_bit(kind, seed):
        noise = np.random.default_rng(seed).integers(200, size=(32, 32), dtype="u2")
        return noise + np.uint16(1000 + 300 * kind)

    with pytest.warns(match="are read as black to white"):
        OODDetector(backbone=backbone).fit([twelve_bit(0, n) for n in range(40)]).save(tmp_path)
    detector = OODDetector.load(tmp_path)
    assert detector.predict([twelve_bit(1, n) for n in range(50, 60)]).all()
    assert detector.predict([twelve_bit(0, n) for n in range(50, 90)]).mean() < 0.2


def test_every_form_of_an_image_scores_alike(saved, tmp_path):
    (file := tmp_path / "no extension").write_bytes(data := picture(0, 5))
    pixels = np.array(image := Image.open(io.BytesIO(data)))
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = Image.open(io.BytesIO(encode(np.rot90(pixels), exif=exif)))
    forms = [file, str(file), data, image, turned, pixels, pixels / 255, pixels.astype("u2") * 257]
    detector = OODDetector.load(saved)
    np.testing.assert_allclose(detector.score(forms), detector.score(pixels)[0], rtol=1e-3)
    assert len(detector.score(np.stack([pixels] * 2))) == 2
    with pytest.raises(UserError, match=r"image 1 \(pixel values from -"):
        detector.predict([pixels, pixels - 300.5])


def test_too_few_images_or_groups_say_how_many_it_takes(backbone):
    images = [picture(0, seed) for seed in range(30)]
    with pytest.raises(UserError, match=r"30 distinct .* it takes 99"):
        OODDetector(backbone=backbone, tpr=0.99).fit(images)
    with pytest.raises(UserError, match=r"15 distinct .* it takes 19"):
        OODDetector(backbone=backbone).fit(images, groups=np.arange(30) // 2)
    as_bitmaps = [encode(Image.open(io.BytesIO(each)), "BMP") for each in images[:15]]
    with pytest.raises(UserError, match=r"15 distinct .* it takes 19"):
        OODDetector(backbone=backbone, precision="float32").fit(images[:15] + as_bitmaps)


def test_nothing_is_overwritten_unasked_and_damage_is_noticed(saved, tmp_path):
    detector = OODDetector.load(saved)
    detector.save(copy := tmp_path / "copy")
    with pytest.raises(UserError, match="--overwrite"):
        detector.save(copy)
    OODDetector.load(copy).save(copy, overwrite=True)
    (copy / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        detector.save(copy, overwrite=True)
    (copy / "state/state.safetensors").write_bytes(b"x")
    with pytest.raises(UserError, match="is damaged"):
        OODDetector.load(copy)


def test_a_guarded_classifier_needs_unseen_images_and_trust(tmp_path):
    (code := tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))\n"
    )
    torch.save({"2.weight": torch.eye(3), "2.bias": torch.zeros(3)}, file := tmp_path / "net.pth")
    stated = {"image_size": 32, "mean": 0.5, "std": 0.5, "class_order": ["r", "g", "b"]}
    detector = OODDetector(arch=f"{code}:net", checkpoint=file, detector="msp", **stated)
    train, fresh = ([picture(n % 3, n) for n in range(s, s + 21)] for s in (0, 50))
    for calibration, message in (None, "never saw"), (train, "21 images in --calibration"):
        with pytest.raises(UserError, match=message):
            detector.fit(train, calibration=calibration)
    with pytest.raises(UserError, match="near chance"):
        detector.fit(train, labels=list("gbr") * 7, calibration=fresh)
    detector.fit(train, calibration=fresh).save(tmp_path / "out")
    code.unlink()
    with pytest.raises(UserError, match="--trust-code"):
        OODDetector.load(tmp_path / "out")
    green, yellow = OODDetector.load(tmp_path / "out", trust_code=True).rows(
        [picture(1, 99), picture(3, 0)]
    )
    assert (green["class"], yellow["is_ood"]) == ("g", True)


def test_every_image_gets_a_row_and_names_stay_text(score, tmp_path):
    folder = flat_folder(tmp_path / "=in", 1, 2)
    for name, data in {
        "<b>猫.JPG": picture(2, 0),
        "half.png": picture(0, 0)[:900],
        "x.heic": b"ftyp",
        "notes.txt": b"",
        ".DS_Store": b"",
    }.items():
        (folder / name).write_bytes(data)
    summary, rows = score("=in", gallery="page.html")
    assert [row["path"] for row in rows] == [
        f"./=in/{n}" for n in ("2000.png", "2001.png", "<b>猫.JPG", "half.png", "x.heic")
    ]
    assert [(row["is_ood"], bool(row["error"])) for row in rows] == [("True", False)] * 3 + [
        ("", True)
    ] * 2
    assert (summary["flagged"], summary["unreadable"], summary["rate"]) == (3, 2, 1)
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<img"), "<b>" in page, "&lt;b&gt;猫" in page) == (15, False, True)
    score("=in", out="scores.parquet")
    assert pq.read_table("scores.parquet")["score"][0].as_py() == float(rows[0]["score"])


def test_an_interrupted_run_continues_and_notices_changed_files(score, tmp_path, monkeypatch):
    folder, write, calls = flat_folder(tmp_path / "in", 0, 10), Artifact.write, []
    monkeypatch.setattr(batch, "CHUNK", 2)

    def dies(self, files):
        calls.append(self)
        if len(calls) == 4:
            raise KeyboardInterrupt
        write(self, files)

    monkeypatch.setattr(Artifact, "write", dies)
    with pytest.raises(KeyboardInterrupt):
        score("in")
    assert not (tmp_path / "scores.csv").exists()
    (folder / "2000.png").write_bytes(picture(1, 0))
    summary, rows = score("in")
    assert (summary["scored_now"], len(rows), rows[0]["is_ood"]) == (6, 10, "True")
    assert not list(tmp_path.glob(".*"))


def test_only_an_earlier_table_of_scores_is_replaced(score, tmp_path):
    flat_folder(tmp_path / "in", 0, 1)
    (tmp_path / "list.csv").write_text("path\nin/2000.png\n")
    assert score("list.csv")[1] == score("in")[1]
    with pytest.raises(UserError, match="not a table of scores"):
        score("list.csv", out="list.csv")


@needs_real_data
def test_every_real_format_is_read_and_exif_copies_score_alike(score):
    summary, rows = score(SHARED / "image-formats")
    turned = [float(row["score"]) for row in rows if "Landscape" in row["path"]]
    assert (summary["unreadable"], len(turned)) == (0, 4)
    assert np.ptp(turned) < 0.02 * np.mean(turned)


@pytest.mark.parametrize("count", [30, 200])
def test_fresh_images_are_flagged_at_about_the_requested_rate(tmp_path, backbone, count):
    images = open_dataset(locate("digits", tmp_path)).train
    assert len(images.digests) > 1000
    features, random, rates = features_of(images, backbone=backbone), np.random.default_rng(0), []
    for seed in range(60):
        chosen, fresh = np.split(random.permutation(len(images)), [count])
        normal = NormalSet.of(features.take(chosen), images.groups[chosen], 0.95)
        detector = normal.fit(make_detector("mahalanobis"), seed)
        threshold = normal.calibrate(detector, seed).threshold(0.95)
        rates.append(np.mean(detector.score(features.take(fresh)) > threshold))
    assert 0.015 < np.mean(rates) < 0.05 + 2 * np.std(rates) / 60**0.5
