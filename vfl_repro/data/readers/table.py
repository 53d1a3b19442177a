"""A table from CSV, TSV, Excel or Parquet, told apart by content and not by the file's name."""

import io
import warnings
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from vfl_repro.data import limits
from vfl_repro.data.names import has_name, listing
from vfl_repro.data.readers.archives import ZIP_MAGIC, read_document
from vfl_repro.data.readers.delimited import delimited_rows, find_separator, text_lines
from vfl_repro.data.readers.grid import (
    TOP_ROWS,
    Grid,
    build_grid,
    filled,
    named_frame,
    text_column,
)
from vfl_repro.data.readers.streams import reading
from vfl_repro.data.readers.text import find_encoding
from vfl_repro.data.readers.workbook import XLS_MAGIC, visible_sheets
from vfl_repro.errors import UserError, require_choice


def read_table(
    path: Path, label: str, encoding: str | None = None, sheet: str | None = None
) -> Grid:
    """`label` is the name of one column. It marks the header among titles and notes."""
    content = read_document(path)
    if content.startswith((ZIP_MAGIC, XLS_MAGIC)):
        with reading(path, "an Excel workbook"), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # openpyxl's, about styles it skips
            return _read_workbook(content, path, label, sheet)
    if sheet is not None:
        raise UserError(f"{path} is no workbook, so it has no sheets. Leave dataset.sheet out.")
    if content.startswith(b"PAR1\x15"):  # the magic word, then a page header
        with reading(path, "a Parquet file"):
            return _read_parquet(content, path)
    return _read_delimited(content, path, label, encoding)


def _read_delimited(content: bytes, path: Path, label: str, encoding: str | None) -> Grid:
    encoding, guessed = find_encoding(content, path, encoding, known_word=label)
    separator = find_separator(text_lines(content, encoding), label)
    rows = delimited_rows(text_lines(content, encoding), separator, path)
    grid = build_grid(rows, label, str(path), is_text=True)
    if separator == ";":  # the separator of countries that write decimal commas
        grid.decimal = None
    if guessed:
        grid.notes.append(
            f"The file is not UTF-8 and was read as {encoding}. "
            "If names look wrong, set dataset.encoding."
        )
    return grid


def _read_workbook(content: bytes, path: Path, label: str, chosen: str | None) -> Grid:
    sheets = visible_sheets(content)
    if chosen is None:
        tops = {name: list(islice(filled(rows()), TOP_ROWS)) for name, rows in sheets.items()}
        fitting = [
            name for name, top in tops.items() if any(has_name(cells, label) for _, cells in top)
        ]
        if len(fitting) > 1:
            raise UserError(
                f"{path} has a column {label!r} in the sheets {listing(fitting)}. "
                "Choose one with dataset.sheet=NAME."
            )
        chosen = fitting[0] if fitting else max(tops, key=lambda name: len(tops[name]))
    rows = sheets[require_choice("dataset.sheet", chosen, sheets)]()
    return build_grid(rows, label, f"{path}, sheet {chosen!r}", is_text=False)


def _read_parquet(content: bytes, path: Path) -> Grid:
    from pyarrow import parquet

    file = parquet.ParquetFile(io.BytesIO(content))
    about = file.metadata
    limits.require_values(about.num_rows * about.num_columns, path)
    limits.require_bytes(
        sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups)), path
    )
    # A long text that repeats is stored once, so the declared sizes can still be too small.
    batches, size = [], 0
    for batch in file.iter_batches(batch_size=4096, use_threads=False):
        size += batch.nbytes
        limits.require_bytes(size, path)
        batches.append(batch)
    table = pa.Table.from_batches(batches, file.schema_arrow)
    names, columns, notes = [], [], []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        kind = cells.type
        if pa.types.is_nested(kind) or kind in (pa.binary(), pa.large_binary()):
            notes.append(f"Left out the column {name!r}, which holds lists or raw bytes.")
            continue
        names.append(name)
        if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            columns.append(pd.Series(cells.cast(pa.float64()).to_numpy()))
        else:
            columns.append(text_column(cells.cast(pa.large_string())))
    frame = named_frame(names, columns, str(path))
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return Grid(frame, str(path), notes)
