"""What a TIFF or DICOM file says about its pixels, and files too large to read whole."""

import io
import os
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from ood_models.data.decoding.decode import UnreadableImage, decode, is_image, read_file
from ood_models.data.decoding.depth import BY_SAMPLE_TYPE
from samples import encode

RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
GREY = RGB[..., 0]
RGB_12, GREY_12 = ((each * (4095 / 255)).round().astype("u2") for each in (RGB, GREY))
RGB_16, GREY_16 = (each.astype("u2") * 257 for each in (RGB, GREY))
HOUNSFIELD = GREY.astype("i2") * 8 - 1000
TWELVE, CT = (0, 4095), (-1000, 1040)
PALETTE = np.random.default_rng(1).integers(0, 256, (4096, 3), np.uint8)


def tiff(pixels, photometric="minisblack", **options):
    tifffile.imwrite(out := io.BytesIO(), pixels, photometric=photometric, **options)
    return out.getvalue()


def thumbnail_first(pixels, **options):
    with tifffile.TiffWriter(out := io.BytesIO()) as writer:
        writer.write(pixels[::4, ::4], subfiletype=1, **options)
        writer.write(pixels)
    return out.getvalue()


def dicom(pixels, photometric="MONOCHROME2", bits=None, frame=None, preamble=True, **tags):
    """`frame` is a transfer syntax, and the pixels compressed in it."""
    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.SOPClassUID = uid.SecondaryCaptureImageStorage
    data.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
    if frame:
        data.file_meta.TransferSyntaxUID, data.PixelData = frame[0], encapsulate([bytes(frame[1])])
    for name, value in tags.items():
        setattr(data, name, value)
    if not preamble:
        del data.file_meta
    data.save_as(out := io.BytesIO(), enforce_file_format=preamble, implicit_vr=not preamble)
    return out.getvalue()


def item(**tags):
    data = Dataset()
    data.update(tags)
    return [data]


def lossless_jpeg(pixels, bits, **options):
    data = imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=bits, **options)
    return uid.JPEGLosslessSV1, data


def planes(pixels):
    return np.moveaxis(pixels, 2, 0)


RESCALE = {"RescaleSlope": 8, "RescaleIntercept": -1000}
PALETTE_TAGS = {
    f"{colour}PaletteColorLookupTable{name}": value
    for colour, table in zip(("Red", "Green", "Blue"), PALETTE[:256].T, strict=True)
    for name, value in {
        "Descriptor": [256, 0, 16],
        "Data": (table * np.uint16(257)).tobytes(),
    }.items()
}
# Each file, the range to read it with, and the picture that it holds.
FILES = {
    "TIFF, RGB": (tiff(RGB_12, "rgb"), TWELVE, RGB),
    "TIFF, planar": (tiff(planes(RGB_12), "rgb", planarconfig="separate"), TWELVE, RGB),
    "TIFF, planar, 8-bit": (tiff(planes(RGB), "rgb", planarconfig="separate"), TWELVE, RGB),
    "TIFF, LZW": (tiff(RGB_12, "rgb", compression="lzw", predictor=True), TWELVE, RGB),
    "TIFF, tiles": (tiff(GREY_12, compression="zlib", tile=(16, 16)), TWELVE, GREY),
    "TIFF, big": (tiff(GREY_12, bigtiff=True, byteorder=">"), TWELVE, GREY),
    "TIFF, big, 8-bit": (tiff(GREY, bigtiff=True, byteorder=">"), TWELVE, GREY),
    "TIFF, packed": (tiff(GREY_12, bitspersample=12), BY_SAMPLE_TYPE, GREY),
    "TIFF, white is zero": (tiff(~GREY_16, "miniswhite"), BY_SAMPLE_TYPE, GREY),
    "TIFF, white is zero, 8-bit": (tiff(~GREY, "miniswhite"), TWELVE, GREY),
    "TIFF, white is zero, float": (tiff(1 - GREY / 255, "miniswhite"), BY_SAMPLE_TYPE, GREY),
    "TIFF, int8": (tiff((GREY.astype(int) - 128).astype("i1")), (-128, 127), GREY),
    "TIFF, int16": (tiff(HOUNSFIELD), CT, GREY),
    "TIFF, uint32": (tiff(GREY + np.uint32(4e9)), (4e9, 4e9 + 255), GREY),
    "TIFF, float16": (tiff((RGB / 255).astype("f2"), "rgb"), BY_SAMPLE_TYPE, RGB),
    "TIFF, float64": (tiff(RGB / 255, "rgb"), BY_SAMPLE_TYPE, RGB),
    "TIFF, CMYK": (tiff(np.dstack([~RGB_16, 0 * GREY_16]), "separated"), BY_SAMPLE_TYPE, RGB),
    "TIFF, palette": (
        tiff(GREY_12, "palette", colormap=np.resize(PALETTE, (65536, 3)).T * np.uint16(257)),
        TWELVE,
        PALETTE[GREY_12],
    ),
    "TIFF, a fourth band": (
        tiff(np.dstack([RGB_12, GREY_12]), "rgb", extrasamples=[0]),
        TWELVE,
        RGB,
    ),
    "TIFF, alpha": (
        tiff(np.dstack([GREY_12, (GREY > 99) * np.uint16(65535)]), extrasamples=[2]),
        TWELVE,
        np.where(GREY > 99, GREY, 255),
    ),
    "TIFF, associated alpha": (
        tiff(np.dstack([GREY / 255 * 0.2, np.full(GREY.shape, 0.2)]), extrasamples=[1]),
        (0, 1),
        (GREY * 0.2 + 204).round(),
    ),
    "TIFF, no data": (
        tiff(np.where(GREY, GREY_12, 9999), extratags=[(42113, "s", 0, "9999")]),
        TWELVE,
        GREY,
    ),
    "TIFF, stack": (tiff(np.stack([GREY_12, ~GREY_12, ~GREY_12])), TWELVE, GREY),
    "TIFF, thumbnail first": (thumbnail_first(GREY), TWELVE, GREY),
    "TIFF, image under its thumbnail": (thumbnail_first(GREY_12, subifds=1), TWELVE, GREY),
    "DICOM, 8-bit": (dicom(GREY), TWELVE, GREY),
    "DICOM, bits stored": (dicom(GREY_12, bits=12), BY_SAMPLE_TYPE, GREY),
    "DICOM, unused bits": (dicom(GREY_12 | 0x8000, BitsStored=12, HighBit=11), TWELVE, GREY),
    "DICOM, MONOCHROME1": (dicom(4095 - GREY_12, "MONOCHROME1", 12), TWELVE, GREY),
    "DICOM, MONOCHROME1, 8-bit": (dicom(~GREY, "MONOCHROME1"), TWELVE, GREY),
    "DICOM, signed": (dicom(HOUNSFIELD, bits=12), CT, GREY),
    "DICOM, rescaled": (dicom(GREY.astype("u2"), **RESCALE), CT, GREY),
    "DICOM, enhanced": (
        dicom(
            np.stack([GREY, ~GREY]).astype("u2"),
            SharedFunctionalGroupsSequence=item(PixelValueTransformationSequence=item(**RESCALE)),
        ),
        CT,
        GREY,
    ),
    "DICOM, modality LUT": (
        dicom(
            (~GREY).astype("u2"),
            ModalityLUTSequence=item(
                LUTDescriptor=[256, 0, 16], LUTData=np.arange(255, -1, -1, "i2").tobytes()
            ),
        ),
        (0, 255),
        GREY,
    ),
    "DICOM, window": (dicom(HOUNSFIELD, WindowCenter=20.5, WindowWidth=2041), BY_SAMPLE_TYPE, GREY),
    "DICOM, range over window": (dicom(HOUNSFIELD, WindowCenter=40, WindowWidth=80), CT, GREY),
    "DICOM, palette": (dicom(GREY, "PALETTE COLOR", **PALETTE_TAGS), TWELVE, PALETTE[GREY]),
    "DICOM, planar": (
        dicom(RGB, "RGB", PlanarConfiguration=1, PixelData=planes(RGB).tobytes()),
        TWELVE,
        RGB,
    ),
    "DICOM, YBR": (
        dicom(convert_color_space(np.dstack([GREY] * 3), "RGB", "YBR_FULL"), "YBR_FULL"),
        TWELVE,
        GREY,
    ),
    "DICOM, no preamble": (dicom(GREY_12, preamble=False), TWELVE, GREY),
    "DICOM, lossless JPEG": (
        dicom(GREY_12, bits=12, frame=lossless_jpeg(GREY_12, 12)),
        TWELVE,
        GREY,
    ),
    "DICOM, lossless JPEG, signed": (
        dicom(HOUNSFIELD, bits=12, frame=lossless_jpeg(HOUNSFIELD.view("u2") & 4095, 12)),
        CT,
        GREY,
    ),
    "DICOM, JPEG-LS": (
        dicom(GREY_12, frame=(uid.JPEGLSLossless, imagecodecs.jpegls_encode(GREY_12))),
        TWELVE,
        GREY,
    ),
    "DICOM, JPEG 2000": (
        dicom(RGB_12, "RGB", frame=(uid.JPEG2000, imagecodecs.jpeg2k_encode(RGB_12, mct=False))),
        TWELVE,
        RGB,
    ),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_as_it_describes_itself(kind, tmp_path):
    data, pixel_range, expected = FILES[kind]
    expected = np.broadcast_to(np.atleast_3d(expected), RGB.shape)
    np.testing.assert_array_equal(decode(data, None, pixel_range), expected)
    (tmp_path / "IM0001").write_bytes(data)
    assert is_image(tmp_path / "IM0001")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (tiff(GREY_12)[:-99], "truncated"),
        (dicom(GREY_12)[:-99], "damaged image"),
        (dicom(GREY_12).partition(b"\xe0\x7f\x10\x00")[0], "holds no image"),
        (tiff(GREY.astype("c8")), "complex"),
    ],
    ids=["short TIFF", "short DICOM", "no pixels", "complex"],
)
def test_what_cannot_be_shown_gives_its_reason(data, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(data, None, TWELVE)


def read_as_3_gb(path, start):
    """`read_file` of a sparse file that begins with `start`, which must take little memory."""
    path.write_bytes(start)
    os.truncate(path, 3 << 30)
    tracemalloc.start()
    try:
        found = read_file(path)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    return found


def claiming_side(data, side):
    with tifffile.TiffFile(file := io.BytesIO(data)) as opened:
        for name in ("ImageWidth", "ImageLength"):
            opened.pages.first.tags[name].overwrite(side)
    return file.getvalue()


HUGE = {
    "TIFF": (claiming_side(tiff(GREY_12), 40000), "120,000,000 pixels"),
    "TIFF of wide samples": (claiming_side(tiff(RGB / 255, "rgb"), 10000), "1 GiB"),
    "DICOM": (dicom(GREY_12, Rows=40000, Columns=40000), "120,000,000 pixels"),
    "PPM": (b"P6 32000 32000 255\n", "120,000,000 pixels"),
    "WebP": (encode(GREY, "WEBP"), "1 GiB"),
    "no image": (b"text", "not a readable image"),
}


@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_file_is_refused_from_its_header(kind, tmp_path):
    start, reason = HUGE[kind]
    found = read_as_3_gb(tmp_path / "huge.tif", start)
    assert isinstance(found, UnreadableImage) and reason in str(found)


def endless_dicom():
    start, tag, rest = dicom(GREY_12, NumberOfFrames=1 << 19).partition(b"\xe0\x7f\x10\x00OW\0\0")
    return start + tag + (GREY_12.nbytes << 19).to_bytes(4, "little") + rest[4:]


@pytest.mark.parametrize("start", [FILES["TIFF, stack"][0], endless_dicom()], ids=["TIFF", "DICOM"])
def test_a_huge_stack_gives_its_first_frame(start, tmp_path):
    data = read_as_3_gb(tmp_path / "stack", start)
    np.testing.assert_array_equal(decode(data, None, TWELVE)[..., 0], GREY)
