"""One small table, as text and as HTML."""

import abc
import html
import textwrap
from typing import NamedTuple

ESTIMATE_NOTE = "~ marks an estimate."
SUMMARY_NOTE = (
    "MMDs are measured against a much larger summary of the sample, and are slightly too high."
)
_NOTE_WIDTH = 88
_COLUMN_SEPARATOR = "   "


class TableData(NamedTuple):
    title: str
    rows: list[list[str]]
    """The first is the header. Later rows may be shorter."""
    notes: list[str]


class TableDisplayMixin(abc.ABC):
    """Prints as a table, and renders as one in notebooks."""

    @abc.abstractmethod
    def _build_table(self) -> TableData: ...

    def __repr__(self) -> str:
        title, rows, notes = self._build_table()
        rows = _pad_rows(rows)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [_COLUMN_SEPARATOR.join(map(str.ljust, row, widths)).rstrip() for row in rows]
        paragraphs = [textwrap.fill(note, _NOTE_WIDTH) for note in notes]
        return "\n\n".join([title, "\n".join(lines), *paragraphs])

    def _repr_html_(self) -> str:
        title, rows, notes = self._build_table()
        header, *body = _pad_rows(rows)
        body_html = "".join(_format_html_row("td", row) for row in body)
        notes_html = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        # The classes stop MathJax from typesetting names that have dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(title)}</b>'
            f"<table><thead>{_format_html_row('th', header)}</thead>"
            f"<tbody>{body_html}</tbody></table>{notes_html}</div>"
        )


def _pad_rows(rows: list[list[str]]) -> list[list[str]]:
    return [row + [""] * (len(rows[0]) - len(row)) for row in rows]


def _format_html_row(tag: str, cells: list[str]) -> str:
    style = "text-align:left;white-space:pre"
    cells_html = "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{cells_html}</tr>"


def format_discrepancy(value: float, *, is_estimated: bool) -> str:
    return f"~{value:.2e}" if is_estimated else f"{value:.2e}"


def format_draw_count(draw_count: float) -> str:
    """An estimate, to two significant digits."""
    rounded_count = float(f"{draw_count:.2g}")
    return f"~{rounded_count:,.10g}"
