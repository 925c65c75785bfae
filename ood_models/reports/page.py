"""The report: one self-contained HTML page."""

import io
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.decoding.depth import PixelRange
from ood_models.data.imageset import ImageSet
from ood_models.patches.heatmap import Heatmap
from ood_models.reports.reading import COLUMNS
from ood_models.reports.tables import LEGEND, Table

GENERATOR = b'<meta name="generator" content="mood">'
THUMBNAIL_SIDE = 160


@dataclass(frozen=True)
class ImageRow:
    """A titled row of (caption, base64 JPEG) pictures. With `leads`, the first is set apart."""

    title: str
    pictures: list[tuple[str, str]]
    leads: bool = False
    reading: str = ""  # shown once, above a gallery's first row


class Picture(NamedTuple):
    """A figure as PNG, with a line on how to read it."""

    caption: str
    reading: str
    png: bytes


def thumbnails(
    images: ImageSet, rows: Iterable[int], pixel_range: PixelRange | None
) -> list[Image.Image]:
    """Small copies of the images at `rows`, in that order. A missing or unreadable one is grey."""
    wanted, position = np.unique(np.fromiter(rows, int), return_inverse=True)
    thumbs = []
    for data in images.take(wanted).encoded():
        try:
            thumbs.append(Image.fromarray(decode(data, THUMBNAIL_SIDE, pixel_range)))
        except UnreadableImage:
            thumbs.append(Image.new("RGB", (1, 1), "grey"))
        thumbs[-1].thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return [thumbs[each] for each in position]


def pictures(
    images: ImageSet,
    rows: Iterable[int],
    captions: Iterable[str],
    pixel_range: PixelRange | None,
    heatmaps: Iterable[Heatmap | None] = (),
) -> list[tuple[str, str]]:
    """(caption, base64 JPEG thumbnail) for each of `rows`, with any heatmap laid over it."""
    shown, heatmaps = [], iter(heatmaps)
    for caption, image in zip(captions, thumbnails(images, rows, pixel_range), strict=True):
        if heatmap := next(heatmaps, None):
            image = heatmap.over(image)
        image.save(jpeg := io.BytesIO(), "JPEG", quality=90)
        shown.append((caption, b64encode(jpeg.getvalue()).decode()))
    return shown


def render_page(
    summary: Mapping[str, Any],
    tables: Sequence[Table],
    figures: Sequence[Picture],
    galleries: Mapping[str, Sequence[ImageRow]],
) -> bytes:
    """The page as UTF-8 HTML. `galleries` maps headings to strips.

    A metric is explained below the first table that has it.
    """
    pages = Environment(loader=PackageLoader("ood_models.reports", "."), autoescape=True)
    pages.filters["base64"] = lambda data: b64encode(data).decode()
    left = dict(COLUMNS)
    meanings = [{n: left.pop(n) for n in (t.title, *t.header) if n in left} for t in tables]
    page = pages.get_template("page.html").render(
        summary=summary,
        tables=zip(tables, meanings, strict=True),
        figures=figures,
        galleries=galleries,
        legend=LEGEND,
    )
    return page.encode()
