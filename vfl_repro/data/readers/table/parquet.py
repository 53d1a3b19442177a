"""A Parquet file."""

import io
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from vfl_repro.data import limits
from vfl_repro.data.tables.grid import Grid, named_frame, text_column


def read_parquet(content: bytes, path: Path) -> Grid:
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
