"""Time and memory against the number of rows, on synthetic files.

Each figure comes from a fresh process with one thread and an empty cache. A reader's figures are
the fastest of three and leave out Python's start and the imports. A whole run's include everything.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.common import Row
from benchmarks.processes import Cost, command_cost, run_python

REAL_SIM_ROWS = 72_309
REAL_SIM_WIDTH = 20_958
REAL_SIM_PER_ROW = 52  # a sample of 3,000 real rows has 48 values a row
SHORT_RUN = ("rounds=5", "threat.queries=100", "model.epochs=1", "logger=none", "threads=1")
TABLE_SIZES = (30_000, 300_000)
LIBSVM_SIZES = (7_231, REAL_SIM_ROWS)
TRIES = 3
READ = """
import sys
from benchmarks.processes import cost_so_far, report
from vfl_repro.data import Libsvm, Table

def load(path):
    dataset = Table(path=path, label="y") if sys.argv[1] == "table" else Libsvm(path=path)
    dataset.load()

load(sys.argv[2])  # a tiny file, which triggers the imports
before = cost_so_far()
load(sys.argv[3])
after = cost_so_far()
report([after.cpu_seconds - before.cpu_seconds, after.peak_mb - before.peak_mb])
"""


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = _measure(folder, "table", write_table, TABLE_SIZES)
        rows += _measure(folder, "libsvm", write_libsvm, LIBSVM_SIZES)
        cost = short_run(folder / f"libsvm_{REAL_SIM_ROWS}", ["dataset=real_sim", "model=paper"])
    job = "model=paper, 1 epoch, synthetic file of Real-sim's shape"
    return rows + compared(job, {REAL_SIM_ROWS: cost})


def _measure(
    folder: Path, kind: str, write: Callable[[Path, int], None], sizes: Sequence[int]
) -> list[Row]:
    tiny = folder / f"{kind}_tiny"
    write(tiny, 40)
    dataset = ["dataset=table", "dataset.label=y"] if kind == "table" else ["dataset=libsvm"]
    reading = {}
    running = {}
    for size in sizes:
        path = folder / f"{kind}_{size}"
        write(path, size)
        reading[size] = min(reader_cost(kind, tiny, path) for _ in range(TRIES))
        running[size] = short_run(path, dataset)
    rows = compared(f"{kind} reader, synthetic", reading)
    return rows + compared(f"{kind} short run, synthetic", running)


def write_table(path: Path, rows: int) -> None:
    """An ID, 20 numbers, a category and a label."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(rows, 20)).round(4)
    cities = rng.integers(0, 8, rows)
    with path.open("w", encoding="utf-8") as file:
        print("id", *(f"x{column}" for column in range(20)), "city", "y", sep=",", file=file)
        for row, (values, city) in enumerate(zip(numbers.tolist(), cities, strict=True)):
            print(row, *values, f"city {city}", int(sum(values) > 0), sep=",", file=file)


def write_libsvm(path: Path, rows: int) -> None:
    """Rows of length 1 with Real-sim's width and density, and a label that is linear in them."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=REAL_SIM_WIDTH)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(rows):
            columns = np.sort(rng.choice(REAL_SIM_WIDTH, REAL_SIM_PER_ROW, replace=False))
            values = rng.random(REAL_SIM_PER_ROW)
            values /= np.linalg.norm(values)
            pairs = zip((columns + 1).tolist(), values.tolist(), strict=True)
            label = 1 if values @ weights[columns] > 0 else -1
            print(label, " ".join(f"{index}:{value:.16g}" for index, value in pairs), file=file)


def reader_cost(kind: str, tiny: Path, path: Path) -> Cost:
    with tempfile.TemporaryDirectory() as home:
        return Cost(*run_python(READ, [kind, tiny, path], Path(home)))


def short_run(path: Path, dataset: Sequence[str]) -> Cost:
    with tempfile.TemporaryDirectory() as home:
        arguments = [*dataset, f"dataset.path='{path}'", *SHORT_RUN, f"hydra.run.dir={home}/run"]
        return command_cost(arguments, home=Path(home))


def compared(job: str, costs: Mapping[int, Cost]) -> list[Row]:
    """A row for each size of file, with its cost also as a multiple of the smallest one's."""
    smallest = costs[min(costs)]
    return [
        {
            "job": job,
            "rows": size,
            "cpu_seconds": round(cost.cpu_seconds, 2),
            "peak_mb": round(cost.peak_mb),
            "time_ratio": round(cost.cpu_seconds / smallest.cpu_seconds, 1),
            "memory_ratio": round(cost.peak_mb / smallest.peak_mb, 1),
        }
        for size, cost in costs.items()
    ]
