"""A table from CSV, TSV, Excel, Parquet or ARFF, told apart by content and not by name."""

import warnings
from functools import partial
from pathlib import Path

from vfl_repro.data.readers.archives import ZIP_MAGIC, read_document
from vfl_repro.data.readers.streams import reading
from vfl_repro.data.readers.table.arff import is_arff, read_arff
from vfl_repro.data.readers.table.delimited import read_delimited
from vfl_repro.data.readers.table.parquet import read_parquet
from vfl_repro.data.readers.table.workbook import XLS_MAGIC, read_workbook
from vfl_repro.data.readers.text import find_encoding, text_lines
from vfl_repro.data.tables.grid import Grid
from vfl_repro.errors import UserError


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
    found = encoding or find_encoding(content, path, known_word=label or "")
    lines = partial(text_lines, content, found, path)
    if is_arff(lines()):
        grid = read_arff(lines, path, _require_header(label, path))
    else:
        grid = read_delimited(lines, path, label)
    if not encoding and not found.startswith(("utf", "ascii")):
        grid.notes.append(
            f"The file is not UTF-8 and was read as {found}. "
            "If names look wrong, set dataset.encoding."
        )
    return grid


def _require_header(label: str | None, path: Path) -> str:
    if label is None:
        raise UserError(f"{path} has names for its columns. Leave dataset.header out.")
    return label
