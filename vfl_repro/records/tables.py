"""CSV files in which users' text stays text, also when a spreadsheet opens them."""

from collections.abc import Callable, Collection
from pathlib import Path

import pandas as pd

from vfl_repro.support.files import write_text

# A spreadsheet runs a cell that starts with one of these. The apostrophe is our own escape.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def write_table(path: Path, table: pd.DataFrame) -> None:
    text = _map_text(table, _escape).to_csv(index=False, lineterminator="\n", float_format="%.10g")
    write_text(path, text)


def text_columns(table: pd.DataFrame) -> list[str]:
    """The columns that `read_table` must be told to keep as text: those that hold any."""
    return [
        name
        for name in table.select_dtypes(exclude=["number", "bool"])
        if isinstance(name, str) and any(isinstance(cell, str) for cell in table[name])
    ]


def read_table(path: Path, text: Collection[str] = ()) -> pd.DataFrame:
    """The columns named in `text` stay as written, also where every cell looks like a number."""
    try:
        table = pd.read_csv(
            path,
            dtype={_escape(name): str for name in text},
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
        )
    except pd.errors.EmptyDataError:
        return pd.DataFrame()
    return _map_text(table, lambda text: text.removeprefix("'"))


def _escape(text: str) -> str:
    risky = text.startswith(FORMULA_STARTS) or text.lstrip().startswith(FORMULA_STARTS)
    return "'" + text if risky else text


def _map_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    def cell(value: object) -> object:
        return change(value) if isinstance(value, str) else value

    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(cell)
    return table.rename(columns=cell)
