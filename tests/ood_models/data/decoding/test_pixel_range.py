"""The pixel range that a detector learns, and images that are given as arrays."""

import numpy as np
import pytest
import torch

from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.decoding.depth import BY_SAMPLE_TYPE
from ood_models.data.decoding.pixel_range import estimate_pixel_range
from ood_models.data.inputs import encode, encoded_images, separate_images
from ood_models.data.sources.folders import file_set
from ood_models.errors import UserError


def plate(seed):
    """Grey levels from about 90 to 170, before they are rounded to 8 bits."""
    return np.linspace(100, 160, 48) + np.random.default_rng(seed).normal(0, 3, (40, 48))


PLATES = [plate(seed) for seed in range(24)]
GREY = PLATES[0].round().astype(np.uint8)
RGB = np.dstack([GREY, GREY // 2, ~GREY])


@pytest.fixture
def learn(tmp_path):
    def learned(arrays):
        paths = [tmp_path / str(number) for number in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            path.write_bytes(encode(array))
        return estimate_pixel_range(file_set(paths, paths, np.zeros(len(paths), int), [""]))

    return learned


def shown(array, pixel_range):
    return decode(encode(array), None, pixel_range)[..., 0].astype(int)


def with_pixel(array, value):
    changed = array.copy()
    changed[5, 5] = value
    return changed


COPIES = [(257, "u2"), (256, "u2"), (16, "u2"), (4, "u2"), (1, "u2"), (1, "i4"), (1, "f4")]


@pytest.mark.parametrize(("gain", "dtype"), [*COPIES, (1 / 255, "f4"), (1 / 255, "f2")])
def test_a_deep_copy_of_8_bit_images_comes_out_as_those(learn, gain, dtype):
    copies = [(each.round() * gain).astype(dtype) for each in PLATES]
    np.testing.assert_array_equal(shown(copies[0], learn(copies)), GREY)


CAMERAS = {
    "10 bits": lambda x: (x * 4).astype("u2"),
    "12 bits": lambda x: (x * 16).astype("u2"),
    "14 bits, left-aligned": lambda x: (x * 64).astype("u2") << 2,
    "12 bits of colour": lambda x: np.dstack([x * 16] * 3).astype("u2"),
    "thermal": lambda x: (29000 + x * 8).astype("u2"),
    "CT": lambda x: (x * 8 - 1000).astype("i2"),
    "int32": lambda x: (2e9 + x * 9).astype("i4"),
    "tiny floats": lambda x: (x * 1e-9).astype("f4"),
    "large floats": lambda x: x * 1e12,
}


@pytest.mark.parametrize("kind", CAMERAS)
def test_a_faint_scratch_and_a_bright_defect_stay_visible(learn, kind):
    camera = CAMERAS[kind]
    pixel_range = learn([camera(each) for each in PLATES])
    normal, scratched = (shown(camera(plate(99) + depth), pixel_range) for depth in (0, -4))
    assert (normal - scratched).min() >= 3
    assert shown(camera((plate(99) + 90).clip(0, 255)), pixel_range).min() >= normal.max() + 10


@pytest.mark.parametrize("kind", CAMERAS)
def test_no_pixel_or_stray_or_order_moves_the_range(learn, kind):
    camera = CAMERAS[kind]
    expected = learn([camera(each) for each in PLATES])
    hot = [camera(with_pixel(each, 250)) for each in PLATES]
    assert learn(hot[::-1]) == learn(hot)
    with_strays = learn([camera(PLATES[0] * 0), *hot, camera(PLATES[1] + 80)])
    assert with_strays == pytest.approx(expected, abs=np.ptp(expected) / 4)  # One rounding step.


@pytest.mark.parametrize("fill", [np.nan, np.inf, -9999, 0])
def test_a_border_of_no_data_does_not_move_the_range(learn, fill):
    thermal = [29000 + each * 8 for each in PLATES]
    bordered = [np.pad(each, 4, constant_values=fill) for each in thermal]
    pixel_range = learn(thermal)
    assert learn(bordered) == pixel_range
    inside = shown(bordered[0], pixel_range)[4:-4, 4:-4]
    np.testing.assert_array_equal(inside, shown(thermal[0], pixel_range))


def test_one_deep_file_among_8_bit_ones_sets_no_range_but_several_do(learn):
    plain = [each.round().astype("u1") for each in PLATES]
    deep = [each.astype("u2") * 16 for each in plain]
    assert learn(plain) == learn([*plain, deep[0]]) == learn([]) == BY_SAMPLE_TYPE
    assert learn([*plain, *deep[:3]]) == learn(deep[:1]) == (0, 4080)


@pytest.mark.parametrize(
    ("gain", "dtype", "hot"),
    [(1, "i4", 256), (1, "f4", 60000), (1 / 255, "f4", 9), (1 / 255, "f4", -1), (257, "u2", 0)],
)
def test_one_pixel_changes_no_other_for_an_8_bit_detector(gain, dtype, hot):
    found = shown(with_pixel((GREY * float(gain)).astype(dtype), hot), BY_SAMPLE_TYPE)
    np.testing.assert_array_equal(with_pixel(found, 0), with_pixel(GREY, 0))


@pytest.mark.parametrize(
    ("array", "pixel_range", "cause"),
    [
        (GREY / 255, (0, 4095), "another scale"),
        (GREY.astype("u2") * 16, (0, 1), "another scale"),
        ((GREY / 255 - 0.485) / 0.229, BY_SAMPLE_TYPE, "normalised"),
        ((GREY / 255 - 0.2) / 0.229, BY_SAMPLE_TYPE, "normalised"),
        (CAMERAS["CT"](PLATES[0]), BY_SAMPLE_TYPE, "no known white level"),
    ],
)
def test_values_on_another_scale_are_refused(array, pixel_range, cause):
    with pytest.raises(UnreadableImage, match=cause):
        shown(array, pixel_range)


def test_a_dark_frame_is_read_so_that_it_can_be_flagged():
    assert shown(GREY.astype("u2") % 2, (0, 4095)).max() == 0


TENSOR = torch.from_numpy(RGB).permute(2, 0, 1)
ARRAYS = {
    "channels last": (RGB, [RGB]),
    "channels first": (TENSOR.numpy(), [RGB]),
    "tensor": (TENSOR, [RGB]),
    "one channel": (TENSOR[:1], [GREY]),
    "needs grad": ((TENSOR / 255).requires_grad_(), [RGB]),
    "bfloat16": (TENSOR.bfloat16(), [RGB]),
    "batch": (torch.stack([TENSOR] * 3) / 255, [RGB] * 3),
    "list": ([TENSOR, TENSOR[None], GREY], [RGB, RGB, GREY]),
    "grey batch": (np.stack([GREY] * 2), [GREY] * 2),
    "grey": (GREY / 255, [GREY]),
    "uint16": (RGB.astype("u2") * 257, [RGB]),
    "mask": (GREY > 128, [(GREY > 128) * 255]),
}


@pytest.mark.parametrize("pixel_range", [None, BY_SAMPLE_TYPE])
@pytest.mark.parametrize("kind", ARRAYS)
def test_an_array_is_the_images_that_it_holds(kind, pixel_range):
    given, expected = ARRAYS[kind]
    for data, pixels in zip(encoded_images(given)[1], expected, strict=True):
        assert (decode(data, None, pixel_range) == np.atleast_3d(pixels)).all()


def test_format_1_still_rounds_a_deep_colour_array():
    assert (decode(encode(np.full((5, 5, 3), 200, "u2"))) == 1).all()


NOISE = np.random.default_rng(0).normal(size=(100, 384))


@pytest.mark.parametrize(
    "array", [NOISE, NOISE.clip(0), NOISE.clip(0) / 20, torch.tensor(NOISE) / 20, NOISE[0]]
)
def test_embeddings_are_refused_by_their_shape(array):
    with pytest.raises(UserError, match=r"384,?\)"):
        separate_images(array)


@pytest.mark.parametrize(
    "array", [128 + NOISE, NOISE.cumsum(1), (NOISE * 9).astype("i2"), (NOISE % 1)[:48, :64]]
)
def test_a_grey_image_of_any_scale_is_not_taken_for_embeddings(array):
    assert len(separate_images(array)) == 1
