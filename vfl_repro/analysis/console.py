"""Results in the terminal."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vfl_repro.analysis.comparison import Comparison
from vfl_repro.analysis.formatting import headline, show
from vfl_repro.analysis.pages import audit
from vfl_repro.analysis.pages.evasion import by_class
from vfl_repro.records.record import Record

PIPED_WIDTH = 200
PRINTED_CLASSES = 10


def print_table(table: pd.DataFrame) -> None:
    # Text, unlike a plain string, is never read as markup.
    view = Table(box=box.SIMPLE_HEAD)
    for name in table:
        view.add_column(Text(str(name)), overflow="fold")
    for row in table.itertuples(index=False):
        view.add_row(*(Text(show(cell)) for cell in row))
    Console(width=None if Console().is_terminal else PIPED_WIDTH).print(view)


def print_comparison(records: Sequence[Record], metrics: Sequence[str] = ()) -> None:
    """How a sweep ends: its groups' main metrics and `metrics`, then its notes and warnings."""
    comparison = Comparison(records)
    comparison.compared = list(dict.fromkeys([*metrics, *comparison.compared]))
    print_table(comparison.short_table())
    for note in comparison.notes:
        print(f"Note: {note}")
    for warning in comparison.warnings():
        print(f"Warning: {warning}")


def print_result(record: Record, folder: Path) -> None:
    table = headline(record)
    if record.study == "audit":  # whose summary says what was not tested
        print_table(table[table["Value"] != show(None)])
        print(*audit.spoken(record), sep="\n", end="\n\n")
    else:
        print_table(table)
    if record.study == "evasion" and "classes" in record.tables:
        classes = by_class(record, PRINTED_CLASSES).table
        assert classes is not None
        print_table(classes)
        if (count := len(record.tables["classes"])) > PRINTED_CLASSES:
            print(f"The {PRINTED_CLASSES} most exposed of {count:,} classes.")
    for note in record.notes:
        print(f"Note: {note}")
    print(f"Report: {folder / 'report.html'}", flush=True)
