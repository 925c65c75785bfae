"""DICOM files, read with pydicom: the first frame, in the modality's units."""

from contextlib import suppress
from typing import IO, Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.filereader import read_partial
from pydicom.pixels import apply_color_lut, apply_modality_lut, get_decoder, pixel_array

from ood_models.data.decoding.depth import PixelRange, Raster
from ood_models.data.decoding.unreadable import UnreadableImage, check_size

LARGE_ELEMENT = 1 << 20  # Those that are longer are read only when used.


def pixel_count(file: IO[bytes]) -> int:
    """The pixels in one frame, from the header alone. An image past the limits is refused."""
    header = _header(file)
    return header.Rows * header.Columns


def read(file: IO[bytes]) -> tuple[Raster, None]:
    """Decode the first frame. The second value is None, as DICOM has no EXIF orientation."""
    header = _header(file)
    try:  # This reads one frame alone, so a stack may be cut short. It needs a regular file.
        stored = pixel_array(file, index=0)  # type: ignore[arg-type]
    except Exception:
        stored = pixel_array(header, index=0)
    bits = header.get("BitsStored", 0)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, header)
        shift = 8 if colours.max() > 255 else 0
        return Raster.of((colours >> shift).astype(np.uint8)), None
    if bits == 1:
        stored, bits = stored * np.uint8(255), 8
    if stored.ndim == 3:  # RGB, to which pydicom has converted any YBR.
        return Raster.of(stored, (0, 2**bits - 1)), None
    return _grey(stored, bits, header), None


def _header(file: IO[bytes]) -> Dataset:
    """Parse the file, deferring large elements, and infer the transfer syntax if it has none.

    Refuses a file that has no image or is past the limits.
    """
    # Zeros after the last element would otherwise be parsed as millions of empty ones.
    header = read_partial(file, lambda tag, *_: tag == 0, LARGE_ELEMENT, force=True)  # type: ignore[arg-type]
    if "TransferSyntaxUID" not in header.file_meta:
        implicit = header.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        header.file_meta.TransferSyntaxUID = syntax
    has_pixels = any(f"{kind}PixelData" in header for kind in ("", "Float", "DoubleFloat"))
    if not has_pixels or "Rows" not in header:
        raise UnreadableImage("a DICOM file that holds no image")
    pixels = header.Rows * header.Columns
    check_size(pixels, pixels * header.SamplesPerPixel * header.BitsAllocated // 8)
    return header


def _grey(stored: np.ndarray, bits: int, header: Dataset) -> Raster:
    """Apply the rescale or modality LUT, and invert an image whose lowest value is white."""
    modality = _first_frame(header, "PixelValueTransformationSequence")
    kind = stored.dtype.kind
    lowest = -(2 ** (bits - 1)) if kind == "i" else 0
    ends = np.array([0, 1] if kind == "f" else [lowest, lowest + 2**bits - 1])
    values, stated = stored, (0.0, float(ends[1])) if kind == "u" and bits <= 16 else None
    slope, intercept = (modality.get(f"Rescale{name}") for name in ("Slope", "Intercept"))
    if modality.get("ModalityLUTSequence"):
        values = apply_modality_lut(stored.astype(int), modality)
        ends = np.array([0, 2 ** modality.ModalityLUTSequence[0].LUTDescriptor[2] - 1])
        stated = (0.0, float(ends[1]))
    elif slope not in (None, 1) or intercept:
        values, ends = (each * float(slope or 1) + float(intercept or 0) for each in (stored, ends))
        stated = (float(ends.min()), float(ends.max())) if stated else None
    stated = _window(_first_frame(header, "FrameVOILUTSequence")) or stated

    inverse = header.get("PresentationLUTShape") == "INVERSE"
    if inverse or header.PhotometricInterpretation == "MONOCHROME1":
        top = ends.sum().item()
        values = top - values
        stated = (top - stated[1], top - stated[0]) if stated else None
    if values.dtype != np.uint8 and isinstance(padding := header.get("PixelPaddingValue"), int):
        values = np.where(stored == np.array(padding).astype(stored.dtype), np.nan, values)
    return Raster.of(values, stated)


def _first_frame(header: Dataset, sequence: str) -> Dataset:
    """The dataset with the first frame's attributes, which enhanced multi-frame files nest."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if header.get(groups) and (nested := header[groups][0].get(sequence)):
            return nested[0]
    return header


def _window(display: Dataset) -> PixelRange | None:
    """The (black, white) values of the file's first display window, if it has a valid one."""
    with suppress(AttributeError, TypeError, ValueError):
        centre, width = (float(np.ravel(v)[0]) for v in (display.WindowCenter, display.WindowWidth))
        if width > 1:
            return centre - width / 2, centre + width / 2 - 1
    return None


# The rest is a pydicom plug-in, for the compressions that pydicom cannot decode with Pillow.
DECODER_DEPENDENCIES = dict.fromkeys(
    [*uid.JPEGTransferSyntaxes[1:], *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes],
    ("imagecodecs",),
)


def is_available(syntax: str) -> bool:
    """Whether this plug-in decodes a transfer syntax. pydicom calls it by this name."""
    return syntax in DECODER_DEPENDENCIES


def decode_frame(frame: bytes, runner: Any) -> bytes:
    """Decompress one JPEG, JPEG-LS or JPEG 2000 frame to interleaved samples, for pydicom."""
    import imagecodecs

    # A frame that is larger than the header said does not fit, and is refused.
    room: Any = bytearray(runner.rows * runner.columns * runner.samples_per_pixel * 4)
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(frame, out=room)
    elif runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(frame, out=room)
    else:  # Naming one colour space for both sides leaves any conversion to pydicom.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space, out=room)
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
        runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return pixels.tobytes()


for _syntax in DECODER_DEPENDENCIES:
    with suppress(NotImplementedError):  # pydicom has no decoder for multi-component JPEG 2000.
        get_decoder(_syntax).add_plugin("mood", (__name__, "decode_frame"))
