"""One description of a result table, which the terminal, the page and the CSV files share."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FORMULA_STARTS = ("=", "+", "-", "@")
HEADINGS = {
    "auroc": "AUROC",
    "interval": "95% interval",
    "aupr_in": "AUPR-in",
    "aupr_out": "AUPR-out",
    "fpr95": "FPR95",
    "fpr95_ood": "FPR95-OOD",
    "tpr": "ID kept",
    "ood_rejected": "OOD rejected",
}
LEGEND = (
    "Percentages. FPR95 is the OOD let through when 95% of ID is kept; FPR95-OOD is the ID "
    "rejected when 95% of OOD is caught. ID kept and OOD rejected are at the calibrated threshold."
)
LATEX_ESCAPES = {char: rf"\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Table:
    """A table of results whose cells are already formatted as text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    totals: int = 0  # how many of the last rows are means
    labels: int = 1  # how many of the first columns are names, not figures
    note: str = ""


def percent(figures: Mapping[str, Any], key: str) -> str:
    """Format the metric `key` as a percentage, with ± its deviation over seeds if it has one.

    The key `interval` gives the AUROC's confidence interval.
    """
    if key == "interval":
        return f"{100 * figures['auroc_low']:.2f}–{100 * figures['auroc_high']:.2f}"
    digits = 2 if key == "auroc" else 1
    value, deviation = f"{100 * figures[key]:.{digits}f}", 100 * figures.get(f"{key}_sd", 0)
    if deviation < 1e-9:  # The seed did not matter.
        return value
    under = "" if round(deviation, digits) else "<"
    return f"{value} ± {under}{max(deviation, 0.1**digits):.{digits}f}"


def metric_table(
    title: str,
    first: str,
    rows: Iterable[tuple[str, Mapping[str, Any]]],
    keys: Sequence[str],
    totals: int,
) -> Table:
    """A table with a row for each (name, metrics) and a column for each of `keys`.

    `first` heads the column of names, and the last `totals` rows are means.
    """
    cells = [[name, *(percent(figures, key) for key in keys)] for name, figures in rows]
    return Table(title, [first, *(HEADINGS[key] for key in keys)], cells, totals, note=LEGEND)


def markdown(tables: Iterable[Table], headline: str, notes: Sequence[str] = ()) -> str:
    """The headline, notes and tables as one Markdown document."""

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(map(escape_markdown, cells)) + " |"

    lines = [
        f"**{escape_markdown(headline)}**",
        *(f"\n> {escape_markdown(note)}" for note in notes),
    ]
    for table in tables:
        rule = "|---" * table.labels + "|--:" * (len(table.header) - table.labels) + "|"
        lines += ["", f"### {escape_markdown(table.title)}", "", line(table.header), rule]
        lines += [
            *map(line, table.rows),
            *(["", escape_markdown(table.note)] if table.note else []),
        ]
    return "\n".join(lines) + "\n"


def latex(tables: Iterable[Table], notes: Sequence[str] = ()) -> str:
    """The tables as LaTeX for booktabs. Every caption has the notes, as one may be copied alone."""

    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(_escape_latex, cells)) + r" \\"

    lines = []
    for table in tables:
        columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
        caption = _escape_latex(" ".join([f"{table.title}.", table.note, *notes]))
        lines += [r"\begin{table}", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(table.header), r"\midrule"]
        lines += [*map(line, table.rows), r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def table_files(tables: Sequence[Table], summary: Mapping[str, Any]) -> dict[str, bytes]:
    """The tables as Markdown and LaTeX files, by file name."""
    return {
        "tables.md": markdown(tables, summary["headline"], summary["notes"]).encode(),
        "tables.tex": latex(tables, summary["notes"]).encode(),
    }


def _escape_latex(text: str) -> str:
    """The text on one line, with LaTeX's special characters escaped."""
    return " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))


def escape_markdown(text: str) -> str:
    """The text on one line, with Markdown's special characters escaped."""
    return re.sub(r"[\\`*_\[\]<>|&$~#!]", r"\\\g<0>", " ".join(text.split()))


def csv_bytes(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """The rows as CSV, formulas escaped. A byte-order mark tells spreadsheets that it is UTF-8."""
    out = io.StringIO()
    csv.writer(out).writerows(map(escape_formula, row) for row in (header, *rows))
    return out.getvalue().encode("utf-8-sig")


def escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
