"""The report: one self-contained HTML page."""

import io
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.decoding.depth import PixelRange
from ood_models.data.imageset import ImageSet
from ood_models.reports.tables import Table

GENERATOR = b'<meta name="generator" content="mood">'
THUMBNAIL = 160


@dataclass(frozen=True)
class Strip:
    """A row of (caption, base64 JPEG). If it `leads`, the first picture is set apart."""

    title: str
    pictures: list[tuple[str, str]]
    leads: bool = False


def thumbnails(
    images: ImageSet, rows: Iterable[int], pixel_range: PixelRange | None
) -> list[Image.Image]:
    """In the order of `rows`. A file that has gone since it was scored is grey."""
    wanted, position = np.unique(np.fromiter(rows, int), return_inverse=True)
    made = []
    for data in images.take(wanted).encoded():
        try:
            pixels = decode(data if isinstance(data, bytes) else b"", THUMBNAIL, pixel_range)
            made.append(Image.fromarray(pixels))
        except UnreadableImage:
            made.append(Image.new("RGB", (1, 1), "grey"))
        made[-1].thumbnail((THUMBNAIL, THUMBNAIL))
    return [made[each] for each in position]


def pictures(
    images: ImageSet, rows: Iterable[int], captions: Iterable[str], pixel_range: PixelRange | None
) -> list[tuple[str, str]]:
    shown = []
    for caption, image in zip(captions, thumbnails(images, rows, pixel_range), strict=True):
        image.save(jpeg := io.BytesIO(), "JPEG", quality=90)
        shown.append((caption, b64encode(jpeg.getvalue()).decode()))
    return shown


def render_page(
    summary: Mapping[str, Any],
    tables: Sequence[Table],
    figures: Mapping[str, bytes],
    galleries: Mapping[str, Sequence[Strip]] | None = None,
) -> bytes:
    pages = Environment(loader=PackageLoader("ood_models.reports", "."), autoescape=True)
    encoded = {caption: b64encode(png).decode() for caption, png in figures.items()}
    page = pages.get_template("page.html").render(
        summary=summary, tables=tables, figures=encoded, galleries=galleries or {}
    )
    return page.encode()
