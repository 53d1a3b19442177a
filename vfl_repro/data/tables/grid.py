"""A table's cells, found among a file's rows: below titles, above totals, without gaps."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from vfl_repro.data import limits
from vfl_repro.data.names import has_name, listing, tidy, words
from vfl_repro.data.tables.schema import ColumnSchema, DecimalMark
from vfl_repro.errors import UserError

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
    """The cells of one table, and what its file says about them.

    Args:
        cells: Indexed by line number. A column is tidy text, or floats if it is stored as such.
        source: How messages name the table.
        notes: What was skipped or assumed.
        unit: What messages call a line of the table.
        decimal: What 1.234 means if nothing else in the file tells.
        has_header: False if the columns are numbered.
        declared: The type that the file gives a column, and its role if the file implies one.
        is_exact: Whether the format marks missing cells itself, so that any text is a value.
        is_retyped: Whether a program has made numbers of what looked like them, such as 007.
        has_nan: The columns of a frame in which pandas may have taken a text for a missing cell.
        empty_rows: The lines of rows that were skipped as empty, and have data below them.
    """

    cells: pd.DataFrame
    source: str
    notes: list[str] = field(default_factory=list)
    unit: str = "row"
    decimal: DecimalMark | None = "point"
    has_header: bool = True
    declared: dict[str, ColumnSchema] = field(default_factory=dict)
    is_exact: bool = False
    is_retyped: bool = False
    has_nan: set[str] = field(default_factory=set)
    empty_rows: list[int] = field(default_factory=list)

    def where(self, line: object, column: object) -> str:
        return f"{self.source}, {self.unit} {line}, column {column!r}"

    def text(self, name: str) -> pd.Series:
        """A column's cells as text, also if it is stored as numbers. A missing one is empty."""
        cells = self.cells[name]
        if cells.dtype == TEXT:
            return cells
        codes, distinct = pd.factorize(cells + 0.0)  # adding 0 turns -0 into 0
        texts = [repr(number).removesuffix(".0") for number in distinct.tolist()]
        return pd.Series(pd.array([*texts, ""], dtype=TEXT)[codes], cells.index, name=name)

    def rename(self, names: Mapping[str, str]) -> None:
        self.cells = self.cells.rename(columns=names)
        for old, new in names.items():
            if old in self.declared:
                self.declared[new] = replace(self.declared.pop(old), name=new)
            if old in self.has_nan:
                self.has_nan.add(new)


def matching(cells: pd.Series, pattern: str) -> np.ndarray:
    """Which cells match as a whole.

    Always by Arrow's engine, which takes linear time and knows only ASCII digits. Pandas would
    switch to Python's for some patterns.
    """
    found = compute.match_substring_regex(pa.array(cells.array), f"^(?:{pattern})$")
    return found.to_numpy(zero_copy_only=False)


def _filled(rows: Iterator[Row], skipped: dict[int, int]) -> Iterator[Row]:
    """The rows that hold something. `skipped` gets the line and the width of each other one."""
    for line, cells in rows:
        if any(map(str.strip, cells)):
            yield line, cells
        else:
            skipped[line] = len(cells)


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
    skipped: dict[int, int] = {}
    rows = _filled(rows, skipped)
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
        header_line = top[place - 1][0] if place else 0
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
    has_row_names = is_text and label is not None and _is_one_name_short(header, below)
    names = ["", *header] if has_row_names else header
    body = _even_rows(chain(below, rows), names, source, is_text, notes)
    frame = text_frame(names, body, source)
    if has_row_names:
        _require_row_names(frame, source)
        notes.append("The header is one name short, so the first column is taken for row names.")
    frame = _without_total(frame, unit, notes)
    last_line = frame.index[-1] if len(frame) else 0
    # A blank line is no row, unless the table has just one column.
    empty_rows = [line for line, width in skipped.items() if width > 1 or len(names) == 1]
    return Grid(
        cells=frame,
        empty_rows=[line for line in empty_rows if header_line < line < last_line],
        source=source,
        notes=notes,
        unit=unit,
        has_header=label is not None,
    )


def text_frame(header: Sequence[str], rows: Iterator[Row], source: str) -> pd.DataFrame:
    """Rows that are as wide as the header, as columns of text. The index is their line numbers."""
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in header]
    while chunk := list(islice(rows, max(100, CHUNK_CELLS // len(header)))):
        numbers, cells = zip(*chunk, strict=True)
        lines += numbers
        limits.require_values(len(lines) * len(header), source)
        for parts, column in zip(chunks, zip(*cells, strict=True), strict=True):
            parts.append(pa.array(column, pa.large_string()))
    columns = [text_column(pa.chunked_array(parts, pa.large_string())) for parts in chunks]
    frame = named_frame(header, columns, source)
    frame.index = np.array(lines, dtype=np.int64)
    return frame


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


def _is_one_name_short(header: Sequence[str], rows: Sequence[Row]) -> bool:
    """As R writes a table: each row starts with its name, for which the header has no cell."""
    wide = [cells for _, cells in rows if len(cells) > 1]
    one_more = all(len(cells) == len(header) + 1 for cells in wide)
    return one_more and any(cells[-1].strip() for cells in wide)


def _require_row_names(frame: pd.DataFrame, source: str) -> None:
    """Otherwise the name may be lacking anywhere, and every column would be misnamed."""
    first = frame.iloc[:, 0]
    are_names = first.is_unique and not matching(first, r"[+-]?\d*[.,]\d+").any()
    has_own_name = words(frame.columns[1]).endswith("id") and not frame.iloc[:, 1].is_unique
    if not are_names or has_own_name:
        raise UserError(
            f"The header of {source} is one name short, and the first column does not look like "
            "row names. Add the name that is lacking, and quote cells that hold the separator."
        )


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
        last = frame.iloc[-1]
        name = (last != "").idxmax()  # of its first cell that is not empty
        text = last[name]
        if not TOTAL.fullmatch(text.casefold().rstrip(":")) or (frame[name] == text).sum() > 1:
            break
        notes.append(f"Skipped the row {text!r} below the table, in {unit} {frame.index[-1]}.")
        frame = frame.iloc[:-1]
    return frame
