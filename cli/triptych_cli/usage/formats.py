"""Totals as a table, JSON or CSV. Callers choose their `user`, and in each format it stays text."""

import csv
import json
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.cells import cell_len

from triptych_cli.usage.totals import FIGURES, Sums, Totals

_FORMULA_STARTS = tuple("=+-@＝＋－＠\t\r\n")
_TEXT_MARK = "'"
_MAX_COLUMN_WIDTH = 64  # A longer name pushes only its own row aside.
_NO_VALUE = "(none)"


def write_json(totals: Totals, output: TextIO) -> None:
    """A list, with an object on each line."""
    names = (*totals.by, *FIGURES)
    output.write("[")
    for index, (values, sums) in enumerate(totals.rows()):
        row = dict(zip(names, (*values, *sums.figures()), strict=True))
        output.write((",\n " if index else "") + json.dumps(row))
    output.write("]\n")


def write_csv(totals: Totals, output: TextIO) -> None:
    """It has no row for the total, which a spreadsheet's sum would count again."""
    as_cell = (lambda value: _printable(_no_formula(value))) if output.isatty() else _no_formula
    writer = csv.writer(output)
    writer.writerow((*totals.by, *FIGURES))
    writer.writerows((*map(as_cell, values), *sums.figures()) for values, sums in totals.rows())


def write_table(totals: Totals, output: TextIO) -> None:
    """Plain columns. rich's Table would hold every row in memory, and cut figures short to fit the terminal."""
    num_keys = len(totals.by)
    header = [*totals.by, *(name.removesuffix("_tokens").replace("_seconds", " (s)") for name in FIGURES)]
    footer = ["total", *[""] * (num_keys - 1), *_figures(totals.overall())]
    widths = [max(len(above), len(below)) for above, below in zip(header, footer, strict=True)]
    for cells in _body(totals):
        widths = [max(width, min(cell_len(cell), _MAX_COLUMN_WIDTH)) for width, cell in zip(widths, cells, strict=True)]

    def write_row(cells: Sequence[str]) -> None:
        left = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells[:num_keys], widths, strict=False))
        right = map(str.rjust, cells[num_keys:], widths[num_keys:])
        output.write("  ".join((*left, *right)) + "\n")

    rule = ["-" * width for width in widths]
    write_row(header)
    write_row(rule)
    for cells in _body(totals):
        write_row(cells)
    write_row(rule)
    write_row(footer)


def _body(totals: Totals) -> Iterator[list[str]]:
    for values, sums in totals.rows():
        yield [*(_printable(value) or _NO_VALUE for value in values), *_figures(sums)]


def _figures(sums: Sums) -> list[str]:
    *counts, audio_s = sums.figures()
    return [*(f"{count:,}" for count in counts), f"{audio_s:,.1f}"]


def _printable(text: str) -> str:
    """With escapes for the characters that a terminal would obey or hide."""
    return text if text.isprintable() else repr(text)[1:-1]


def _no_formula(text: str) -> str:
    """Marks what a spreadsheet would compute. A text that starts with the mark is marked too, so none become equal."""
    is_marked = text.startswith((*_FORMULA_STARTS, _TEXT_MARK)) or text.lstrip().startswith(_FORMULA_STARTS)
    return _TEXT_MARK + text if is_marked else text
