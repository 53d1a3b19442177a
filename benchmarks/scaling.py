"""Time and memory against the number of rows, on synthetic files.

Each figure comes from a fresh process with one thread and an empty cache. A reader's figures are
the fastest of three and leave out Python's start and the imports. A whole run's include everything.
"""

import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

REAL_SIM_ROWS = 72_309
REAL_SIM_WIDTH = 20_958
REAL_SIM_PER_ROW = 52  # a sample of 3,000 real rows has 48 values a row
SHORT_RUN = ("rounds=5", "threat.queries=100", "model.epochs=1", "logger=none", "threads=1")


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


def peak_mb() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, ru_maxrss starts from the parent's size
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure_here(job: str, *arguments: str) -> None:
    """Do one job and print its CPU seconds and peak megabytes as the last line."""
    seconds = megabytes = 0.0
    if job == "command":
        sys.argv = ["vfl-repro", *arguments]
        try:
            runpy.run_module("vfl_repro", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
    else:
        from vfl_repro.data import Libsvm, Table

        tiny, full = (
            Table(path=path, label="y") if job == "table" else Libsvm(path=path)
            for path in arguments
        )
        tiny.load()  # triggers the imports
        seconds = time.process_time()
        megabytes = peak_mb()
        full.load()
    print(json.dumps([time.process_time() - seconds, peak_mb() - megabytes]))


def measure(folder: Path, *arguments: object) -> dict:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        env = os.environ | {"VFL_REPRO_HOME": scratch, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, Path(__file__).resolve(), *map(str, arguments)]
        result = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    seconds, megabytes = json.loads(result.stdout.splitlines()[-1])
    return {"cpu_seconds": round(seconds, 2), "peak_mb": round(megabytes)}


def fastest(folder: Path, *arguments: object) -> dict:
    tries = (measure(folder, *arguments) for _ in range(3))
    return min(tries, key=lambda figure: figure["cpu_seconds"])


def compared(job: str, sizes: tuple[int, ...], figures: list[dict]) -> list[dict]:
    """Result rows, each with its cost as a multiple of the first one's."""
    return [
        {"job": job, "rows": rows, **figure}
        | {
            "time_ratio": round(figure["cpu_seconds"] / figures[0]["cpu_seconds"], 1),
            "memory_ratio": round(figure["peak_mb"] / figures[0]["peak_mb"], 1),
        }
        for rows, figure in zip(sizes, figures, strict=True)
    ]


def run() -> list[dict]:
    results = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, write, sizes, keys in (
            ("table", write_table, (30_000, 300_000), ("dataset.label=y",)),
            ("libsvm", write_libsvm, (7_231, REAL_SIM_ROWS), ()),
        ):
            tiny, *paths = (folder / f"{kind}_{rows}" for rows in (40, *sizes))
            for path, rows in zip((tiny, *paths), (40, *sizes), strict=True):
                write(path, rows)
            figures = [fastest(folder, kind, tiny, path) for path in paths]
            results += compared(f"{kind} reader, synthetic", sizes, figures)
            command = ("command", f"dataset={kind}", *keys, *SHORT_RUN)
            figures = [measure(folder, *command, f"dataset.path='{path}'") for path in paths]
            results += compared(f"{kind} short run, synthetic", sizes, figures)
        path = folder / f"libsvm_{REAL_SIM_ROWS}"
        command = ("command", "dataset=real_sim", "model=paper", *SHORT_RUN)
        figure = measure(folder, *command, f"dataset.path='{path}'")
        job = "model=paper, 1 epoch, synthetic file of Real-sim's shape"
        results += compared(job, (REAL_SIM_ROWS,), [figure])
    return results


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_here(*sys.argv[1:])
    else:
        print(*run(), sep="\n")
