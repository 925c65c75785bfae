"""The report: one self-contained HTML page."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader

from ood_models.reports.tables import LEGEND, Table


def render_page(
    summary: Mapping[str, Any],
    tables: Sequence[Table],
    figures: Mapping[str, bytes],
) -> bytes:
    pages = Environment(loader=PackageLoader("ood_models.reports", "."), autoescape=True)
    encoded = {caption: b64encode(png).decode() for caption, png in figures.items()}
    page = pages.get_template("page.html").render(
        headline=summary["headline"], summary=summary, tables=tables, figures=encoded, legend=LEGEND
    )
    return page.encode()
