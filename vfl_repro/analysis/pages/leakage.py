"""The report of a leakage run."""

import numpy as np
import pandas as pd

from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.style import new_axes
from vfl_repro.records.record import Record

CELLS = ("cell_accuracy", "baseline_cell_accuracy", "peer_cell_accuracy")
SHOWN_ROWS = 6
SHOWN_COLUMNS = 60
TITLES = dict(zip(CELLS, ("Recovered", "By guessing", "By TabLeak's method"), strict=True))


def sections(record: Record) -> list[Section]:
    return _table(record) if "cells" in record.tables else _images(record)


def _table(record: Record) -> list[Section]:
    rows = record.tables["rows"]
    columns = record.tables["columns"]
    chosen = {"first": rows.head(SHOWN_ROWS), "worst": rows.nsmallest(SHOWN_ROWS, "cell_accuracy")}
    cut = f" Only {SHOWN_COLUMNS} columns are shown." if len(columns) > SHOWN_COLUMNS else ""
    text = f"Each true row is above its recovery.{cut} cells.csv has them all."
    found = [
        Section(f"The {name} rows", text, table=_pairs(record.tables["cells"], some["row"]))
        for name, some in chosen.items()
    ]
    if record.metrics["cell_accuracy"] is None:
        return found
    rule = (
        "The share of right cells, after pairing the rows by optimal assignment. A category must "
        "be equal, and a number within 0.319 of its column's standard deviation."
    )
    tables = {"party": record.tables["parties"], "column": columns.head(SHOWN_COLUMNS)}
    names = TITLES | {"party": "Party", "column": "Column"}
    return found + [
        Section(f"By {what}", rule if what == "party" else cut, table=table.rename(columns=names))
        for what, table in tables.items()
    ]


def _pairs(cells: pd.DataFrame, rows: pd.Series) -> pd.DataFrame:
    def written(cell: object) -> str:
        if isinstance(cell, float):
            return "" if np.isnan(cell) else f"{cell:.0f}" if cell % 1 == 0 else f"{cell:.5g}"
        return str(cell)

    pairs = pd.concat([cells[cells["row"] == row] for row in rows])
    return pairs.iloc[:, : 2 + SHOWN_COLUMNS].map(written)


def _images(record: Record) -> list[Section]:
    scores = record.tables["images"]["psnr"]
    shown = {"first": scores, "worst": scores.sort_values()}
    paired = "" if record.details["ordered"] else " They are paired by optimal assignment."
    pictures = [
        Section(
            f"The {name} images",
            f"Originals above, recoveries below.{paired} PSNR in dB, from the left: "
            + ", ".join(f"{value:.0f}" for value in values.head(record.details["shown"]))
            + ".",
            image=record.images[name],
        )
        for name, values in shown.items()
    ]
    return [*pictures, _over_time(record.tables["timeline"]), _spread(scores)]


def _over_time(timeline: pd.DataFrame) -> Section:
    figure, axes = new_axes("Seconds spent by the attacker", "PSNR (dB)")
    marker = "o" if len(timeline) < 10 else None
    for column, label in (("psnr", "Mean"), ("psnr_min", "Worst image")):
        axes.plot(timeline["attack_seconds"], timeline[column], label=label, marker=marker)
    axes.legend()
    return Section("PSNR over time", figure=figure)


def _spread(scores: pd.Series) -> Section:
    figure, axes = new_axes("PSNR (dB)", "Images")
    top = min(100, 10 * np.ceil(scores.max() / 10) + 10)
    axes.hist(scores, bins=50, range=(0, top))
    return Section("Spread of PSNR", "PSNR is capped at 100 dB.", figure=figure)
