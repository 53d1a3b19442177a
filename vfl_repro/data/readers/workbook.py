"""The rows of an Excel workbook, as text."""

import datetime
import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from vfl_repro.data.readers.delimited import Row

XLS_MAGIC = b"\xd0\xcf\x11\xe0"

Sheet = Callable[[], Iterator[Row]]


def visible_sheets(content: bytes) -> dict[str, Sheet]:
    """By name, a function that reads the sheet from its top."""
    if content.startswith(XLS_MAGIC):
        import xlrd

        book = xlrd.open_workbook(file_contents=content, logfile=io.StringIO())
        return {s.name: partial(_xls_rows, s) for s in book.sheets() if not s.visibility}
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    return {s.title: partial(_xlsx_rows, s) for s in book.worksheets if s.sheet_state == "visible"}


def _xlsx_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs declare too few rows
    return _numbered(sheet.values)


def _xls_rows(sheet: Any) -> Iterator[Row]:
    import xlrd

    def value(cell: Any) -> object:
        if cell.ctype == xlrd.XL_CELL_DATE:
            return xlrd.xldate_as_datetime(cell.value, sheet.book.datemode)
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code[cell.value]
        return bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value

    return _numbered(map(value, row) for row in sheet.get_rows())


def _numbered(rows: Iterable[Iterable[object]]) -> Iterator[Row]:
    return ((number, [_text(cell) for cell in row]) for number, row in enumerate(rows, start=1))


def _text(value: object) -> str:
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        # A stored number is never in doubt, but the text 1.234 could mean a thousand and more.
        return text + "0" if text[-4:-3] == "." else text
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)
