"""An Excel workbook."""

import datetime
import io
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from vfl_repro.data import limits
from vfl_repro.data.names import has_name, listing
from vfl_repro.data.tables.grid import TOP_ROWS, Grid, Row, build_grid, filled
from vfl_repro.errors import UserError, require_choice

XLS_MAGIC = b"\xd0\xcf\x11\xe0"


def read_workbook(content: bytes, path: Path, label: str | None, chosen: str | None) -> Grid:
    """The `chosen` sheet, or else the visible one that names the label."""
    is_xls = content.startswith(XLS_MAGIC)
    book = pd.ExcelFile(io.BytesIO(content), "calamine" if is_xls else "openpyxl")
    if is_xls:  # the format itself keeps a sheet within the limit
        shown = [s for s in book.book.sheets_metadata if s.visible == type(s.visible).Visible]
        sizes = {s.name: 0 for s in shown if s.name in book.sheet_names}
    else:
        shown = [s for s in book.book.worksheets if s.sheet_state == "visible"]
        sizes = {s.title: (s.max_row or 0) * (s.max_column or 0) for s in shown}

    def rows(sheet: str, count: int | None = None) -> Iterator[Row]:
        cells = pd.read_excel(book, sheet, header=None, nrows=count, dtype=object, na_filter=False)
        return filled((line, list(map(_text, row))) for line, row in enumerate(cells.values, 1))

    if chosen is None:
        tops = {name: [cells for _, cells in rows(name, 2 * TOP_ROWS)] for name in sizes}
        fitting = [
            name for name, top in tops.items() if any(not label or has_name(r, label) for r in top)
        ]
        if len(fitting) > 1:
            what = f"a column {label!r}" if label else "cells"
            raise UserError(
                f"{path} has {what} in the sheets {listing(fitting)}. "
                "Choose one with dataset.sheet=NAME."
            )
        chosen = fitting[0] if fitting else max(tops, key=lambda name: len(tops[name]))
    source = f"{path}, sheet {require_choice('dataset.sheet', chosen, sizes)!r}"
    limits.require_values(sizes[chosen], source, "Delete the rows and columns beside the table.")
    return build_grid(rows(chosen), label, source, is_text=False)


def _text(value: object) -> str:
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        # A stored number is never in doubt, but the text 1.234 could mean a thousand and more.
        return text + "0" if text[-4:-3] == "." else text
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value)
