"""A table from CSV, TSV, Excel, Parquet or ARFF, told apart by content and not by name."""

import csv
import datetime
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import pandas as pd

from vfl_repro.data import limits
from vfl_repro.data.names import has_name, listing
from vfl_repro.data.readers.archives import ZIP_MAGIC, read_document, reading
from vfl_repro.data.readers.arff import is_arff, read_arff
from vfl_repro.data.readers.frames import read_parquet
from vfl_repro.data.readers.text import find_encoding, text_lines
from vfl_repro.data.tables.grid import TOP_ROWS, Grid, Row, build_grid
from vfl_repro.errors import UserError, did_you_mean

SEPARATORS = ",;\t|"
SAMPLE_LINES = 100
XLS_MAGIC = b"\xd0\xcf\x11\xe0"


def read_delimited(lines: Callable[[], Iterator[str]], path: Path, label: str | None) -> Grid:
    separator = _find_separator(lines(), label)
    grid = build_grid(_rows(lines(), separator, path), label, str(path), is_text=True)
    if separator == ";":  # the separator of countries that write decimal commas
        grid.decimal = None
    return grid


def _find_separator(lines: Iterable[str], label: str | None) -> str:
    """The separator that sets the label's name apart and gives most rows the same width."""
    sample = list(islice(lines, SAMPLE_LINES))
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?[\r\n]*', sample[0])):
        return declared[1]

    def fit(separator: str) -> tuple[bool, int, bool, int]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(csv.reader(sample, delimiter=separator, skipinitialspace=True))
        rows = [row for row in rows if len(row) > 1]
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        # With decimal commas every line but the header also splits evenly at commas.
        named = label is not None and any(has_name(row, label) for row in rows)
        return named, count, label is None and separator != ",", width

    best = max(SEPARATORS, key=fit)
    # Spaces, which R writes by default, also occur inside cells. So they come last.
    _, even_rows, *_ = fit(best)
    return " " if even_rows < len(sample) / 2 and fit(" ")[:2] > fit(best)[:2] else best


def _rows(lines: Iterable[str], separator: str, path: Path) -> Iterator[Row]:
    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            # Strict parsing refuses a stray space after a quote, so it is kept for rows of
            # several lines, where a quote that never closes would swallow other rows.
            if len(row_lines) > 1:
                list(csv.reader(row_lines, reader.dialect, strict=True))
            yield start, cells
            start = reader.line_num + 1
            row_lines.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start}: a quote is never closed, or a cell is too long ({error}). "
            'Close the quote, and write a quote inside a cell as "".'
        ) from None


def read_workbook(content: bytes, path: Path, label: str | None, chosen: str | None) -> Grid:
    """The `chosen` sheet, or else the visible one that names the label."""
    is_xls = content.startswith(XLS_MAGIC)
    book = pd.ExcelFile(io.BytesIO(content), "calamine" if is_xls else "openpyxl")
    if is_xls:  # the format itself keeps a sheet within the limit
        about = book.book.sheets_metadata
        shown = [sheet.name for sheet in about if sheet.visible == type(sheet.visible).Visible]
        sizes = {name: 0 for name in shown if name in book.sheet_names}
    else:
        sizes = {
            sheet.title: (sheet.max_row or 0) * (sheet.max_column or 0)
            for sheet in book.book.worksheets
            if sheet.sheet_state == "visible"
        }

    def rows(sheet: str, count: int | None = None) -> Iterator[Row]:
        cells = pd.read_excel(book, sheet, header=None, nrows=count, dtype=object, na_filter=False)
        return ((line, list(map(_text, row))) for line, row in enumerate(cells.values, 1))

    if chosen is None:
        tops = {
            name: [cells for _, cells in rows(name, 2 * TOP_ROWS) if any(map(str.strip, cells))]
            for name in sizes
        }
        fitting = [
            name
            for name, top in tops.items()
            if any(not label or has_name(row, label) for row in top)
        ]
        if len(fitting) > 1:
            what = f"a column {label!r}" if label else "cells"
            raise UserError(
                f"{path} has {what} in the sheets {listing(fitting)}. "
                "Choose one with dataset.sheet=NAME."
            )
        chosen = fitting[0] if fitting else max(tops, key=lambda name: len(tops[name]))
    if chosen not in sizes:
        raise UserError(
            f"dataset.sheet={chosen} is not known. Use one of: {', '.join(sizes)}."
            f"{did_you_mean(chosen, sizes)}"
        )
    source = f"{path}, sheet {chosen!r}"
    limits.require_values(sizes[chosen], source, "Delete the rows and columns beside the table.")
    grid = build_grid(rows(chosen), label, source, is_text=False)
    grid.is_retyped = True
    return grid


def _text(value: object) -> str:
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        # A stored number is never in doubt, but the text 1.234 could mean a thousand and more.
        return text + "0" if text[-4:-3] == "." else text
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value)


def read_table(
    path: Path, label: str | None, encoding: str | None = None, sheet: str | None = None
) -> Grid:
    """`label` is the name of one column. It marks the header among titles and notes.

    None says that the file has no header.
    """
    content = read_document(path)
    if content.startswith((ZIP_MAGIC, XLS_MAGIC)):
        with reading(path, "an Excel workbook"), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # openpyxl's, about styles it skips
            return read_workbook(content, path, label, sheet)
    if sheet is not None:
        raise UserError(f"{path} is no workbook, so it has no sheets. Leave dataset.sheet out.")
    if content.startswith(b"PAR1\x15"):  # the magic word, then a page header
        _require_header(label, path)
        with reading(path, "a Parquet file"):
            return read_parquet(content, path)
    found = encoding or find_encoding(content, path)
    lines = partial(text_lines, content, found, path)
    if is_arff(lines()):
        _require_header(label, path)
        grid = read_arff(lines, path)
    else:
        grid = read_delimited(lines, path, label)
    if not encoding and not found.startswith(("utf", "ascii")):
        grid.notes.append(
            f"The file is not UTF-8 and was read as {found}. "
            "If names look wrong, set dataset.encoding."
        )
    return grid


def _require_header(label: str | None, path: Path) -> None:
    if label is None:
        raise UserError(f"{path} has names for its columns. Leave dataset.header out.")
