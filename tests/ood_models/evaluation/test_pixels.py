import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score

from ood_models.data.datasets import read_path
from ood_models.data.sources.masks import read_masks
from ood_models.evaluation.pixels import PixelMetrics
from samples import encode, plate


def regions(mask):
    """The 8-connected sets of (row, column), by flood fill."""
    left = set(map(tuple, np.argwhere(mask)))
    while left:
        region = [left.pop()]
        for y, x in region:
            near = left & {(y + a, x + b) for a in (-1, 0, 1) for b in (-1, 0, 1)}
            left -= near
            region += near
        yield tuple(np.transpose(region))


def direct_aupro(maps, masks):
    defects = [m[region] for m, mask in zip(maps, masks, strict=True) for region in regions(mask)]
    curve = [(0, 0)] + [
        ((maps[~masks] >= t).mean(), np.mean([(each >= t).mean() for each in defects]))
        for t in np.unique(maps)[::-1]
    ]
    area = 0
    for (x0, y0), (x1, y1) in zip(curve, curve[1:], strict=False):  # noqa: RUF007
        if (width := min(x1, 0.3) - x0) > 0:
            area += width * (y0 + (y1 - y0) * width / (x1 - x0) / 2)
    return area / 0.3


@given(st.integers(0, 999), st.sampled_from([0, 1, 6]))
def test_both_metrics_follow_their_definitions(seed, digits):
    random = np.random.default_rng(seed)
    masks = random.random((3, 7, 9)) < np.array([0.3, 0.1, 0])[:, None, None]
    masks[0, 0, 0] = True
    maps, metrics = (random.normal(size=masks.shape) + masks).round(digits), PixelMetrics()
    for pair in zip(maps, masks, strict=True):
        metrics.add(*pair)
    expected = {"pixel_auroc": roc_auc_score(masks.ravel(), maps.ravel())}
    expected["aupro"] = direct_aupro(maps, masks)
    # Only scores that float16 cannot tell apart may move the figures.
    assert metrics.figures() == pytest.approx(expected, abs=5e-3 if digits == 6 else 1e-9)


def test_without_a_defect_there_are_no_figures():
    (metrics := PixelMetrics()).add(np.ones((2, 2)), np.zeros((2, 2), bool))
    assert metrics.figures() == {}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a_mask.png", lambda mask: encode(mask * np.uint8(255))),
        ("A_GT.PNG", lambda mask: encode(mask * np.uint8(2))),
        ("a.png", lambda mask: encode(Image.fromarray(mask))),
        ("a_mask.png", lambda mask: encode(mask * np.uint16(255))),
        ("a_mask.jpg", lambda mask: encode(mask * np.uint8(255), "JPEG")),
    ],
)
def test_a_mask_is_the_same_however_it_was_saved(tmp_path, name, save):
    mask = np.pad(np.ones((5, 9), bool), 6)
    files = {"test/cut/a.png": encode(plate(0)), "test/cut/b.png": encode(plate(1))}
    for path, data in (files | {f"ground_truth/cut/{name}": save(mask)}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(data)
    found, absent = read_masks(read_path(tmp_path / "test"))
    assert (found == mask).all()
    assert absent is None
