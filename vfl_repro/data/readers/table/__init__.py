"""A table from CSV, TSV, Excel or Parquet, told apart by content and not by the file's name."""

import warnings
from pathlib import Path

from vfl_repro.data.readers.archives import ZIP_MAGIC, read_document
from vfl_repro.data.readers.streams import reading
from vfl_repro.data.readers.table.delimited import read_delimited
from vfl_repro.data.readers.table.parquet import read_parquet
from vfl_repro.data.readers.table.workbook import XLS_MAGIC, read_workbook
from vfl_repro.data.tables.grid import Grid
from vfl_repro.errors import UserError


def read_table(
    path: Path, label: str, encoding: str | None = None, sheet: str | None = None
) -> Grid:
    """`label` is the name of one column. It marks the header among titles and notes."""
    content = read_document(path)
    if content.startswith((ZIP_MAGIC, XLS_MAGIC)):
        with reading(path, "an Excel workbook"), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # openpyxl's, about styles it skips
            return read_workbook(content, path, label, sheet)
    if sheet is not None:
        raise UserError(f"{path} is no workbook, so it has no sheets. Leave dataset.sheet out.")
    if content.startswith(b"PAR1\x15"):  # the magic word, then a page header
        with reading(path, "a Parquet file"):
            return read_parquet(content, path)
    return read_delimited(content, path, label, encoding)
