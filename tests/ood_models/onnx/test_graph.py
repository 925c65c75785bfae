"""ONNX Runtime's answers against the detector's own, at sizes that the export never saw."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from ood_models import OODDetector
from ood_models.data.decoding.decode import decode
from ood_models.detectors import DETECTORS, make_detector
from ood_models.errors import UserError
from ood_models.networks.preprocessing import Preprocessing
from ood_models.onnx import whole
from ood_models.onnx.graph import Graph
from samples import features, picture, plate


def bar(seed, shape=(90, 120)):
    """A tapering part at some angle on a plain background."""
    pixels = plate(seed, (120, 120))
    pixels[52:68, 20:50], pixels[57:63, 50:100] = 20, 30
    turned = Image.fromarray(pixels).rotate(37 * seed, Image.BILINEAR, fillcolor=(128,) * 3)
    return np.array(turned.resize(shape[::-1]))


@pytest.fixture(scope="module")
def make(backbone):
    return lambda **settings: OODDetector(backbone=backbone, precision="float32", **settings)


@pytest.fixture(scope="module")
def cases(make):
    """Fitted detectors, each with images to compare on."""
    classes = [0] * 40 + [1] * 12 + [2] * 12
    plates = [plate(seed, (48, 80)) for seed in range(20)]
    spotted = [plate(seed, (48, 80), (8, 8, 16, 16)) for seed in range(50, 53)]
    return {
        "whole": (
            make().fit([picture(kind, n) for n, kind in enumerate(classes)], labels=classes),
            [*(decode(picture(kind, 99)) for kind in range(4)), plate(0, (75, 20))],
        ),
        "tiles": (
            make(patches="bank:size=256").fit(plates, bad=spotted[:2]),
            [plate(99, (48, 80)), spotted[2], plate(1, (150, 61)), plate(2, (40, 40))],
        ),
        "aligned": (
            make(patches="gaussians:size=16", align="always").fit(list(map(bar, range(20)))),
            [bar(30), bar(31, (200, 210))],
        ),
    }


def assert_same(detector, images, run):
    for image, row in zip(images, detector.rows(images), strict=True):
        score, p_value, is_ood, *maps = map(np.asarray, run(image))
        assert score == pytest.approx(row["score"], rel=0.01, abs=0.03)
        assert (p_value, is_ood) == (pytest.approx(row["p_value"], abs=0.05), row["is_ood"])
        for found in maps:
            expected = detector.maps(image)[0]
            assert np.abs(found - expected).mean() < 0.01 * max(1, expected.max())


@pytest.mark.parametrize("name", ["whole", "tiles", "aligned"])
@torch.no_grad()
def test_the_graph_scores_as_the_detector_does(cases, name):
    graph = Graph(cases[name][0]._fitted)
    assert_same(*cases[name], lambda image: graph(torch.from_numpy(image)))


@pytest.mark.parametrize(
    "name", ["whole", *(pytest.param(n, marks=pytest.mark.slow) for n in ("tiles", "aligned"))]
)
def test_so_does_onnx_runtime(cases, name, tmp_path):
    cases[name][0].export_onnx(file := tmp_path / "d.onnx")
    session = onnxruntime.InferenceSession(file)
    assert_same(*cases[name], lambda image: session.run(None, {"image": image}))
    assert b".py" not in file.read_bytes()[:100_000]
    with pytest.raises(UserError, match="--overwrite"):
        cases[name][0].export_onnx(file)


@pytest.mark.parametrize("name", [n for n, kind in DETECTORS.items() if kind in whole.SCORES])
def test_each_detectors_formula(name):
    rows = np.random.default_rng(0).normal(1, 1, (200, 24))
    detector = make_detector(name).fit(features(rows[5:], np.arange(195) % 4))
    state = {key: torch.tensor(each) for key, each in detector.state.items()}
    found = [whole.SCORES[type(detector)](detector, state, torch.tensor(row)) for row in rows[:5]]
    assert np.array(found) == pytest.approx(detector.score(features(rows[:5])), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("shape", [(32, 32), (40, 60), (8, 8), (301, 200)])
@pytest.mark.parametrize(
    "more",
    [{"interpolation": "dct"}, {"interpolation": "bilinear", "crop": True}, {"width": 56}],
)
def test_preprocessing(shape, more):
    steps, pixels = Preprocessing(84, (0.5,) * 3, (0.5,) * 3, **more), plate(0, shape)
    expected = steps.normalise(steps.centre(steps.squares([pixels], steps.scaled_side)))
    found = whole.network_input(torch.from_numpy(pixels).permute(2, 0, 1).float(), steps)
    assert (found - expected).abs().max() < 2.1 / 127.5
    assert (found - expected).abs().mean() < 0.05 / 127.5


def test_what_it_cannot_hold_is_refused_by_name(make, tmp_path):
    deep = [np.random.default_rng(n).integers(900, size=(8, 8), dtype="u2") for n in range(20)]
    with pytest.warns(UserWarning), pytest.raises(UserError, match="deeper than 8 bits"):
        make().fit(deep).export_onnx(tmp_path / "d.onnx")
    (tmp_path / "own.py").write_text(
        "from ood_models.detectors.knn import KNN\nclass Own(KNN): pass"
    )
    own = make(detector=f"{tmp_path}/own.py:Own").fit([picture(0, n) for n in range(20)])
    with pytest.raises(UserError, match="Own cannot be exported"):
        own.export_onnx(tmp_path / "d.onnx")
