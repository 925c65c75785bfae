"""Views, tiles and heatmaps: what is seen, and that it is put back where it came from."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from ood_models.patches import pose
from ood_models.patches.heatmap import Heatmap
from ood_models.patches.tiles import Tiling
from ood_models.patches.view import MOST_PIXELS, Sample, View
from samples import plate


def nail(angle, shift=(0, 0), dot=False):
    """A dark nail on a light ground, with a red dot near its tip if asked."""
    draw = ImageDraw.Draw(image := Image.new("RGB", (240, 200), (200, 200, 200)))
    draw.polygon([(50, 80), (50, 120), (190, 100)], (40, 40, 40))
    if dot:
        draw.ellipse((147, 97, 153, 103), (90, 20, 20))
    return np.array(image.rotate(angle, translate=shift, fillcolor=(200, 200, 200)))


def chosen(images, align=None):
    thumbnails = [pose.thumbnail(torch.from_numpy(each).permute(2, 0, 1)) for each in images]
    sample = Sample(np.array([each.shape[:2] for each in images]), thumbnails)
    return View.choose(sample, 224, 2.5, None, align)


@given(st.integers(224, 1500), st.integers(224, 700), st.sampled_from([16, 14, 7]))
def test_tiles_put_every_cell_back_in_its_place(height, width, cells):
    tiling = Tiling(224, cells)
    grid, side = tiling.grid((height, width)), 224 // cells
    assert np.multiply(grid, side) == pytest.approx([height, width], rel=0.2)
    expected = torch.rand(3, *grid, generator=torch.Generator().manual_seed(0))
    view = expected.repeat_interleave(side, 1).repeat_interleave(side, 2)
    found = tiling.features(view, grid, lambda t: t[..., ::side, ::side].movedim(1, -1), 3)
    torch.testing.assert_close(found, expected.movedim(0, -1))


def test_overlapping_tiles_blend_without_a_step():
    marks = iter([0.0, 1.0])
    found = Tiling(32, 16).features(
        torch.zeros(3, 32, 60), (16, 30), lambda _: torch.full((1, 16, 16, 1), next(marks)), 1
    )
    assert found[5, 13:17, 0].tolist() == [0, 0.25, 0.75, 1]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((130, 130), (224, 224)),
        ((256, 256), (420, 420)),
        ((1024, 1024), (420, 420)),
        ((1000, 1500), (420, 630)),
        ((256, 4096), (224, 3584)),
        ((3000, 3000), (1204, 1204)),
    ],
)
def test_the_view_keeps_an_images_shape_and_detail(shape, expected):
    view = View.choose(Sample(np.array([shape]), [torch.rand(3, 9, 9)]), 224, 2.5, None, False)
    assert view.shape() == expected
    assert view.shape(3) == (view.side, 3 * view.side)
    assert np.prod(view.shape(1e-6)) == pytest.approx(MOST_PIXELS, rel=1e-3)


def test_only_parts_that_turn_are_aligned():
    assert chosen([nail(angle) for angle in range(0, 360, 30)]).window
    assert not chosen([nail(angle / 10) for angle in range(12)]).window
    assert not chosen([plate(seed) for seed in range(12)]).window
    assert not chosen([np.zeros((200, 200, 3), np.uint8)] * 12).window


@given(st.integers(0, 359), st.integers(-15, 15))
def test_a_mark_on_a_turned_part_is_seen_in_one_place_and_mapped_back(angle, shift):
    view, image = chosen([nail(0)], align=True), nail(angle, (shift, 0), dot=True)
    seen, frame = view.render(image, [40, 110])
    redness = (seen[0] - seen[1]).numpy()
    assert np.argwhere(redness > 25).mean(0) == pytest.approx([19.5, 76], abs=4)
    heatmap, dot = Heatmap(redness, frame, image.shape[:2]), np.argwhere(image[..., 0] == 90)
    assert np.argwhere(heatmap.pixels() > 25).mean(0) == pytest.approx(dot.mean(0), abs=1)
    box = [*dot.min(0)[::-1], *dot.max(0)[::-1] + 1]
    assert list(heatmap.box().values()) == pytest.approx(box, abs=2)


def test_an_overlay_leaves_normal_regions_as_they_are():
    cells = np.array([[0.5, 0, 0, 0, 3]], np.float32)
    shown = np.array(Heatmap(cells, np.eye(2, 3), (9, 50)).over(Image.new("RGB", (50, 9), "grey")))
    assert (shown[:, :35] == 128).all()
    assert (shown[:, 45:, 0] > 2 * shown[:, 45:, 1].astype(int)).all()
