"""Tables whose columns have types: a pandas frame, and a Parquet file."""

import io
import re
import struct
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype
from pyarrow import parquet

from vfl_repro.data import limits
from vfl_repro.data.names import tidy
from vfl_repro.data.tables.grid import NUMBERED, UNNAMED, Grid, named_frame, text_column
from vfl_repro.data.tables.numbers import LARGEST_EXACT
from vfl_repro.data.tables.schema import ColumnSchema, ColumnType

# By pandas's name for what a column holds.
FRACTIONS = ("floating", "decimal", "mixed-integer-float")
TYPES: dict[str, ColumnType] = {
    "integer": "number",
    "boolean": "category",
    "categorical": "category",
    "interval": "category",
    "date": "date",
    "datetime": "date",
    "datetime64": "date",
    "period": "date",
    "time": "time",
    "timedelta": "time",
    "timedelta64": "time",
}
DAYS_PER_MONTH = 30


def read_frame(frame: pd.DataFrame, source: str, has_header: bool = True) -> Grid:
    """A user's frame. Pandas has guessed its types, so a number may stand for a code."""
    if not has_header:
        frame = frame.rename(columns=_numbered)
    grid = _typed_grid(frame.rename(columns=_as_in_the_file), source)
    grid.is_retyped = True
    grid.has_nan = {tidy(str(name)) for name, cells in frame.items() if cells.hasnans}
    return grid


def read_parquet(content: bytes, path: Path) -> Grid:
    file = parquet.ParquetFile(io.BytesIO(content))
    about = file.metadata
    limits.require_values(about.num_rows * about.num_columns, path)
    sizes = (about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    limits.require_bytes(sum(sizes), path)
    # A long text that repeats is stored once, so the declared sizes can still be too small.
    batches = []
    size = 0
    for batch in file.iter_batches(batch_size=4096, use_threads=False):
        size += batch.nbytes
        limits.require_bytes(size, path)
        batches.append(batch)
    table = pa.Table.from_batches(batches, file.schema_arrow)
    frame = table.to_pandas(integer_object_nulls=True, use_threads=False)
    for stored in file.schema:  # the two types that Arrow may hand over as raw bytes
        decode = {"UUID": _uuid, "INTERVAL": _interval}.get(stored.logical_type.type)
        if decode and stored.path in frame:
            frame[stored.path] = frame[stored.path].map(decode, na_action="ignore")
    for entry in (table.schema.pandas_metadata or {}).get("columns", ()):
        if entry["pandas_type"] == "categorical" and entry["name"] in frame:
            # Arrow restores only categories of text.
            frame[entry["name"]] = frame[entry["name"]].astype("category")
    grid = _typed_grid(frame, str(path))
    grid.is_exact = True
    return grid


def _typed_grid(frame: pd.DataFrame, source: str) -> Grid:
    """The frame's columns, after those levels of its index that have a name."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    named = [(name, frame.index.get_level_values(name).to_series()) for name in levels]
    named += frame.items()
    declared = {}
    columns = []
    for name, values in named:
        cells, column = _convert(values.reset_index(drop=True), tidy(str(name)))
        is_measured = column.type in ("date", "time") or infer_dtype(values) in FRACTIONS
        if name in levels and column.role == "feature" and not is_measured:
            column = replace(column, role="id", reason="the table's index")
        if infer_dtype(values) != "mixed-integer":  # as pandas reads a long column of 007 and A7
            declared[column.name] = column
        columns.append(cells)
    table = named_frame([str(name) for name, _ in named], columns, source)
    table.index = pd.RangeIndex(1, len(table) + 1)
    return Grid(table, source, declared=declared)


def _convert(values: pd.Series, name: str) -> tuple[pd.Series, ColumnSchema]:
    """The cells as a grid holds them, and what their type declares."""
    known = values.dropna()
    kind = infer_dtype(known)
    fits_a_float = kind == "integer" and (known.astype(np.float64).abs() < LARGEST_EXACT).all()
    if kind in FRACTIONS or fits_a_float:
        numbers = known.astype(np.float64).reindex(values.index)
        return numbers, ColumnSchema(name, type="number")
    column = ColumnSchema(name, type=TYPES.get(kind, "text"))
    first = known.iloc[0] if len(known) else ""
    if isinstance(first, uuid.UUID):
        column = replace(column, role="id", reason="the file declares UUIDs")
    elif isinstance(first, bytes | list | dict | np.ndarray):
        column = replace(column, role="left out", reason="it holds lists or raw bytes")
        known = known.iloc[:0]
    if kind == "period":
        known = known.dt.start_time
    texts = known.astype(str).str.lower() if kind == "boolean" else known.astype(str)
    filled = texts.astype(object).reindex(values.index, fill_value="")
    return text_column(pa.chunked_array([pa.array(filled, pa.large_string())])), column


def _uuid(value: object) -> object:
    return uuid.UUID(bytes=value) if isinstance(value, bytes) else value


def _interval(value: bytes) -> pd.Timedelta:
    months, days, milliseconds = struct.unpack("<III", value)
    return pd.Timedelta(days=DAYS_PER_MONTH * months + days, milliseconds=milliseconds)


def _numbered(name: object) -> object:
    """Without a header pandas counts columns from 0, and we count from 1."""
    return f"{NUMBERED} {name + 1}" if isinstance(name, int | np.integer) else name


def _as_in_the_file(name: object) -> object:
    unnamed = re.fullmatch(r"Unnamed: (\d+)", str(name))
    return f"{UNNAMED} {int(unnamed[1]) + 1}" if unnamed else name
