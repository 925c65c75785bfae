import numpy as np
import pytest
from PIL import Image

from ood_models.data.decode import UnreadableImage, decode
from samples import SHARED, encode, needs_real_data

RAMP = np.tile(np.arange(256, dtype=np.uint8), (40, 1))
GREY = Image.fromarray(RAMP)


def rotated_with_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(GREY.transpose(Image.Transpose.ROTATE_90), exif=exif)


COPIES = {
    "grey": encode(GREY),
    "16-bit": encode(RAMP.astype(np.uint16) * 257),
    "16-bit big-endian": encode((RAMP.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
    "16-bit PGM": encode(RAMP.astype(np.uint16) * 257, "PPM"),
    "32-bit": encode(RAMP.astype(np.int32), "TIFF"),
    "float": encode(RAMP.astype(np.float32) / 255, "TIFF"),
    "palette": encode(GREY.convert("P")),
    "grey with alpha": encode(GREY.convert("LA")),
    "RGBA": encode(GREY.convert("RGBA")),
    "CMYK": encode(GREY.convert("CMYK"), "TIFF"),
    "EXIF-rotated": rotated_with_exif(),
    "WebP": encode(GREY, "WEBP", lossless=True),
    "BMP": encode(GREY, "BMP"),
    "GIF": encode(GREY, "GIF"),
}


@pytest.mark.parametrize("kind", COPIES)
def test_every_copy_decodes_to_the_same_pixels(kind):
    np.testing.assert_array_equal(decode(COPIES[kind]), np.dstack([RAMP] * 3))


def test_transparency_is_white_whatever_colour_it_hides():
    assert (decode(encode(Image.new("RGBA", (4, 4), (9, 200, 9, 0)))) == 255).all()


def test_a_large_jpeg_is_reduced_but_keeps_twice_the_needed_side():
    assert decode(encode(Image.new("RGB", (2000, 1000)), "JPEG"), 224).shape == (500, 1000, 3)


UNREADABLE = {
    "empty file": b"",
    "damaged image": encode(RAMP, "JPEG")[:-300],
    "not a readable": b"\0\0\0\x18ftypheic",
    "no known white level": encode(RAMP.astype(np.float32) - 99.5, "TIFF"),
    "larger than the limit": b"P5 12000 11000 255 ",
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("reason", UNREADABLE)
def test_an_unreadable_image_gives_its_reason(reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(UNREADABLE[reason])


@needs_real_data
def test_real_files_of_every_png_type_and_orientation():
    for path in (SHARED / "image-formats/pngsuite").glob("*.png"):
        assert decode(path.read_bytes()).shape[2] == 3
    photos = [decode(p.read_bytes(), 64) for p in (SHARED / "image-formats/exif").glob("*.jpg")]
    assert len(photos) == 4
    assert all(np.abs(photo.astype(int) - photos[0]).mean() < 3 for photo in photos)
