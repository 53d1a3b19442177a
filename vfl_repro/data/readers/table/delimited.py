"""A CSV or TSV file."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from vfl_repro.data.names import has_name
from vfl_repro.data.tables.grid import Grid, Row, build_grid
from vfl_repro.errors import UserError

SEPARATORS = ",;\t|"
SAMPLE_LINES = 100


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

    return max(SEPARATORS, key=fit)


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
