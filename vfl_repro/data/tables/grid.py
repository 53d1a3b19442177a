"""Finding the table among a file's rows: below titles, above totals, without empty rows.

Regular expressions over a column of text.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from vfl_repro.data import limits
from vfl_repro.data.names import has_name, listing, tidy
from vfl_repro.errors import UserError


def matching(cells: pd.Series, pattern: str) -> np.ndarray:
    """Which cells match as a whole.

    Always by Arrow's engine, which takes linear time and knows only ASCII digits. Pandas would
    switch to Python's for some patterns.
    """
    found = compute.match_substring_regex(pa.array(cells.array), f"^(?:{pattern})$")
    return found.to_numpy(zero_copy_only=False)


TOP_ROWS = 50
CHUNK_CELLS = 200_000
TEXT = pd.StringDtype("pyarrow")
UNNAMED = "unnamed column"
NUMBERED = "column"  # before the number that stands for a name
NO_HEADER = (
    " If the file has no header row, add one, or use dataset=table with dataset.header=false."
)
TOTAL = re.compile(r"(grand )?totals?|sum(me|a)?|gesamt|totale|average|mean|合计|合計|итого")

Row = tuple[int, list[str]]  # the line on which it starts, and its cells


@dataclass
class Grid:
    """`cells` is indexed by line number. A column is tidy text, or floats if stored as such."""

    cells: pd.DataFrame
    source: str
    notes: list[str] = field(default_factory=list)
    unit: str = "row"
    decimal: str | None = "point"  # what 1.234 means if nothing else in the file tells
    categorical: set[str] = field(default_factory=set)  # as the file itself declares
    has_header: bool = True

    def where(self, line: object, column: object) -> str:
        return f"{self.source}, {self.unit} {line}, column {column!r}"


def filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row[1])))


def _count(cells: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def find_header(top: Sequence[Row], label: str) -> int:
    """The fullest row that names the label, or else the first one that is as full as most."""
    counts = [_count(cells) for _, cells in top]
    naming = [place for place, (_, cells) in enumerate(top) if has_name(cells, label)]
    usual = sorted(counts)[len(counts) // 2]
    if naming:
        return max(naming, key=lambda place: counts[place])
    return next(place for place, count in enumerate(counts) if count >= usual)


def build_grid(rows: Iterator[Row], label: str | None, source: str, *, is_text: bool) -> Grid:
    """`label` marks the header. Without one there is no header, and the columns are numbered.

    In a text file every row must be as wide as the header.
    """
    rows = filled(rows)
    unit = "line" if is_text else "row"
    top = list(islice(rows, TOP_ROWS))
    if not top:
        raise UserError(f"{source} is empty. Save or download it again.")
    if label is None:
        place = next((place for place, (_, cells) in enumerate(top) if _count(cells) > 1), 0)
        usual = sorted(len(cells) for _, cells in top[place:])[len(top[place:]) // 2]
        header = [f"{NUMBERED} {number}" for number in range(1, usual + 1)]
        above = f"the first row of data in {unit} {top[place][0]}"
        below = top[place:]
    else:
        place = find_header(top, label)
        header_line, header = top[place]
        while not is_text and not header[-1]:  # so that a cell beside the table is no column
            header.pop()
        above = f"the header in {unit} {header_line}"
        below = top[place + 1 :]
        if not has_name(header, label):
            rows = iter(())  # only the names are needed, for the message
            below = []
        elif label.isdecimal() and place > 1 and _count(top[place - 2][1]) >= _count(header):
            raise UserError(f"{label} is a value in {source}, not a column's name.{NO_HEADER}")
    notes = [f"Skipped what stands above {above}."] if place else []
    body = _even_rows(chain(below, rows), header, source, is_text, notes)
    lines: list[np.ndarray] = []
    chunks: list[list[pa.Array]] = [[] for _ in header]
    while chunk := list(islice(body, max(100, CHUNK_CELLS // len(header)))):
        numbers, cells = zip(*chunk, strict=True)
        lines.append(np.array(numbers))
        limits.require_values(sum(map(len, lines)) * len(header), source)
        for parts, column in zip(chunks, zip(*cells, strict=True), strict=True):
            parts.append(pa.array(column, pa.large_string()))
    columns = [text_column(pa.chunked_array(parts, pa.large_string())) for parts in chunks]
    frame = named_frame(header, columns, source)
    frame.index = np.concatenate(lines) if lines else []
    return Grid(
        _without_total(frame, unit, notes), source, notes, unit, has_header=label is not None
    )


def text_column(cells: pa.ChunkedArray) -> pd.Series:
    column = pd.Series(pd.array(cells.fill_null(""), dtype=TEXT))
    untidy = ~matching(column, "(?:[!-~]+(?: [!-~]+)*)?")
    if untidy.any():
        column[untidy] = pd.array([tidy(cell) for cell in column[untidy]], dtype=TEXT)
    return column


def named_frame(header: Sequence[str], columns: Sequence[pd.Series], source: str) -> pd.DataFrame:
    named = {}
    for number, (name, column) in enumerate(zip(map(tidy, header), columns, strict=True), start=1):
        if not name and (column == "").all():
            continue
        if name in named:
            raise UserError(
                f"{source} has two columns called {name!r}. Rename one of them.{NO_HEADER}"
            )
        named[name or f"{UNNAMED} {number}"] = column
    return pd.DataFrame(named)


def _even_rows(
    rows: Iterator[Row], header: list[str], source: str, is_text: bool, notes: list[str]
) -> Iterator[Row]:
    width = len(header)
    named = max(number for number, name in enumerate(header, start=1) if name.strip())
    remarks: list[Row] = []  # lone cells: a footer if no data follows them
    for line, cells in rows:
        if len(cells) != width:
            if is_text and len(cells) == 1 < named:
                if not cells[0].startswith("#"):
                    remarks.append((line, cells))
                continue
            if (is_text and len(cells) < named) or any(map(str.strip, cells[width:])):
                raise _wrong_width(source, "line" if is_text else "row", line, cells, named)
            cells = (cells + [""] * width)[:width]
        if remarks:
            raise _wrong_width(source, "line", *remarks[0], named)
        if cells != header:  # files joined end to end repeat it
            yield line, cells
    if remarks:
        texts = listing([cells[0] for _, cells in remarks], 3)
        notes.append(f"Skipped the text below the table, from line {remarks[0][0]}: {texts}.")


def _wrong_width(source: str, unit: str, line: int, cells: list[str], width: int) -> UserError:
    return UserError(
        f"{source}, {unit} {line} has {len(cells)} cells, but the table has {width} columns. "
        "Give each row a cell for each, quote cells that hold the separator, and check that the "
        "file is not truncated."
    )


def _without_total(frame: pd.DataFrame, unit: str, notes: list[str]) -> pd.DataFrame:
    while len(frame):
        name, text = next(((name, text) for name, text in frame.iloc[-1].items() if text), ("", ""))
        if not TOTAL.fullmatch(text.casefold().rstrip(":")) or (frame[name] == text).sum() > 1:
            break
        notes.append(f"Skipped the row {text!r} below the table, in {unit} {frame.index[-1]}.")
        frame = frame.iloc[:-1]
    return frame
