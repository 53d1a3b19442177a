"""CPU seconds to load a table of each format, and how they grow with ten times the rows.

A table has an ID, eight numbers, a date, a time of day, a category and a label. Each figure is the
fastest of three loads, from the file to the scaled splits.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.data import Libsvm, Table

ROWS = 10_000
WORKBOOK_ROWS = 1_000  # which are slow to write
NUMBERS = [f"x{column}" for column in range(8)]


def make_table(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    moments = pd.Timestamp("1990") + pd.to_timedelta(rng.integers(0, 10**7, rows), "min")
    frame = pd.DataFrame(rng.normal(size=(rows, len(NUMBERS))).round(4), columns=NUMBERS)
    return frame.assign(
        id=np.arange(rows) // 2,
        opened=moments.strftime("%d.%m.%y"),
        arrival=moments.strftime("%H:%M"),
        city=rng.choice(["Paris", "Oslo", "Rome"], rows),
        y=rng.integers(0, 2, rows),
    )


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    frame.to_csv(path, index=False)


def write_decimal_commas(frame: pd.DataFrame, path: Path) -> None:
    frame.to_csv(path, index=False, sep=";", decimal=",")


def write_workbook(frame: pd.DataFrame, path: Path) -> None:
    frame.to_excel(path, index=False)


def write_arff(frame: pd.DataFrame, path: Path) -> None:
    types = dict.fromkeys(frame.columns, "numeric")
    types.update(opened="date dd.MM.yy", arrival="string", city="{Paris,Oslo,Rome}", y="{0,1}")
    head = "".join(f"@attribute {name} {kind}\n" for name, kind in types.items())
    rows = frame.to_csv(index=False, header=False)
    path.write_text(f"@relation table\n{head}@data\n{rows}", encoding="utf-8")


def write_libsvm(frame: pd.DataFrame, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for label, values in zip(frame["y"], frame[NUMBERS].to_numpy().tolist(), strict=True):
            pairs = (f"{index}:{value}" for index, value in enumerate(values, start=1))
            print(label, *pairs, file=file)


WRITERS: dict[str, Callable[[pd.DataFrame, Path], None]] = {
    "table.csv": write_csv,
    "decimal_commas.csv": write_decimal_commas,
    "table.xlsx": write_workbook,
    "table.parquet": pd.DataFrame.to_parquet,
    "table.arff": write_arff,
    "table.libsvm": write_libsvm,
}


def seconds_to_load(path: Path) -> float:
    dataset = Libsvm(path=path) if path.suffix == ".libsvm" else Table(path=path, label="y")
    times = []
    for _ in range(3):
        started = time.process_time()
        dataset.load()
        times.append(time.process_time() - started)
    return min(times)


def run() -> list[dict[str, Any]]:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            path = Path(folder) / name
            rows = WORKBOOK_ROWS if path.suffix == ".xlsx" else ROWS
            write(make_table(rows), path)
            few = seconds_to_load(path)
            write(make_table(10 * rows), path)
            many = seconds_to_load(path)
            results.append(
                {
                    "file": name,
                    "rows": rows,
                    "seconds": round(few, 3),
                    "seconds_at_ten_times": round(many, 3),
                    "growth": round(many / few, 1),
                }
            )
    return results
