import io
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from ood_models.data.decoding.decode import UnreadableImage, decode, is_image
from ood_models.data.decoding.depth import BY_SAMPLE_TYPE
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
    "AVIF": encode(GREY, "AVIF", quality=100),
    "JPEG 2000": encode(GREY, "JPEG2000"),
    "16-bit JPEG 2000": encode(RAMP.astype(np.uint16) * 257, "JPEG2000"),
    "QOI": encode(GREY.convert("RGB"), "QOI"),
    "TGA": encode(GREY, "TGA"),
}


@pytest.mark.parametrize("pixel_range", [None, BY_SAMPLE_TYPE])
@pytest.mark.parametrize("kind", COPIES)
def test_every_copy_decodes_to_the_same_pixels(kind, pixel_range):
    np.testing.assert_array_equal(decode(COPIES[kind], None, pixel_range), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("kind", sorted(set(COPIES) - {"TGA"}))
def test_an_image_is_known_by_its_content(kind, tmp_path):
    (tmp_path / "x").write_bytes(COPIES[kind])
    assert is_image(tmp_path / "x")


@pytest.mark.parametrize("data", [b"", b"path,label\n", b"BMW parts\n" * 9, b"%!PS-Adobe-3.0 EPSF"])
def test_other_files_are_not_images(data, tmp_path):
    (tmp_path / "x").write_bytes(data)
    assert not is_image(tmp_path / "x")
    with pytest.raises(UnreadableImage):
        decode(data)


COLOUR = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])
TWELVE = (COLOUR * (4095 / 255)).round().astype(np.uint16)
DEEP_COLOUR = {
    "PNG": imagecodecs.png_encode(TWELVE),
    "PNG, alpha": imagecodecs.png_encode(np.dstack([TWELVE, np.full(RAMP.shape, 65535, "u2")])),
    "PPM": b"P6 256 40 65535\n" + TWELVE.astype(">u2").tobytes(),
    "PPM of 12 bits": b"P6 256 40 4095\n" + TWELVE.astype(">u2").tobytes(),
    "PPM as text": b"P3 256 40 4095\n" + " ".join(map(str, TWELVE.ravel())).encode(),
    "JPEG 2000": imagecodecs.jpeg2k_encode(TWELVE, bitspersample=12, reversible=True),
}


@pytest.mark.parametrize("kind", DEEP_COLOUR)
def test_deep_colour_keeps_its_low_byte(kind):
    np.testing.assert_array_equal(decode(DEEP_COLOUR[kind], None, (0, 4095)), COLOUR)


def test_format_1_still_takes_the_top_byte_and_each_images_own_white():
    np.testing.assert_array_equal(decode(DEEP_COLOUR["PNG"]), TWELVE >> 8)
    assert decode(encode(RAMP.astype(np.int32) + 1, "TIFF")).max() == 1


def test_8_bit_files_ignore_the_range():
    np.testing.assert_array_equal(decode(encode(COLOUR), None, (29000, 31000)), COLOUR)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(orientation, format, dtype):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = np.arange(12, dtype=np.uint8).reshape(3, 4)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encode(pixels, exif=exif))))
    data = encode(pixels.astype(dtype), format, exif=exif)
    np.testing.assert_array_equal(decode(data, None, (0, 255))[..., 0], expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize("damage", [b"nonsense", b"MM\0*\xff\xff\xff\xff", b"MM\0+\0\0\0\x08"])
def test_exif_that_cannot_be_parsed_is_ignored(format, damage):
    exif = Image.Exif()
    exif[0x010F] = "camera"
    sound = encode(COLOUR, format, exif=exif)
    damaged = sound.replace(exif.tobytes()[6:14], damage)
    assert damaged != sound
    np.testing.assert_array_equal(decode(damaged, None, BY_SAMPLE_TYPE), decode(sound))


def test_a_png_with_an_oversized_colour_profile_is_read():
    chunk, data = b"iCCPname\0\0" + zlib.compress(bytes(1 << 22)), encode(COLOUR)
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    np.testing.assert_array_equal(decode(data[:33] + chunk + data[33:]), COLOUR)


def test_ordinary_files_import_no_other_decoder():
    code = f"""
import sys
from ood_models.data.decoding.decode import decode
for data in {[encode(RAMP[:2, :2], format) for format in ("JPEG", "PNG", "TIFF")]}:
    decode(data, None, {BY_SAMPLE_TYPE})
print({{"tifffile", "pydicom", "imagecodecs"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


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
