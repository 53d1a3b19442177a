"""The page of one run. A built-in study has a module of its name, with `sections(record)`."""

import importlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vfl_repro.analysis.style import new_axes
from vfl_repro.records.declaration import Curve, Declared, built_in_studies
from vfl_repro.records.record import Record

SHOWN_ROWS = 50


@dataclass(frozen=True)
class Section:
    """A heading with any of: a sentence, a plot, a uint8 picture, a table."""

    title: str
    text: str = ""
    figure: Figure | None = None
    image: np.ndarray | None = None
    table: pd.DataFrame | None = None


def sections_of(record: Record) -> list[Section]:
    """A study without a module here gets its declared curves, its tables and its images."""
    has_module = Path(__file__).with_name(f"{record.study}.py").is_file()
    if record.study in built_in_studies() and has_module:
        return importlib.import_module(f"{__name__}.{record.study}").sections(record)
    sections = curve_sections(record)
    for name, table in record.tables.items():
        shown = f"The first {SHOWN_ROWS} rows." if len(table) > SHOWN_ROWS else ""
        sections.append(Section(name, shown, table=table.head(SHOWN_ROWS)))
    return sections + [Section(name, image=image) for name, image in record.images.items()]


def table_of(record: Record, curve: Curve) -> pd.DataFrame | None:
    """The table that holds this curve, if the run has it."""
    table = record.rounds if curve.table == "rounds" else record.tables.get(curve.table)
    return None if table is None or table.empty or curve.y not in table else table


def curve_sections(record: Record, *names: str) -> list[Section]:
    """A plot of each declared curve that the run has, or of those with these names."""
    sections = []
    for curve in Declared.of(record).curves:
        table = table_of(record, curve)
        if table is not None and (not names or curve.y in names):
            figure, axes = new_axes(curve.xlabel, curve.ylabel, (7.0, 2.6))
            axes.plot(table[curve.x], table[curve.y])
            axes.set_ylim(bottom=min(0, table[curve.y].min()))
            sections.append(Section(curve.ylabel, figure=figure))
    return sections
