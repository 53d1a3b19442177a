"""python -m benchmarks [NAME ...] [--data-root DIR] [--out DIR] [--against CHECKOUT]"""

import argparse
import importlib
import os
import sys
from pathlib import Path

import pandas as pd

from vfl_repro.analysis.console import print_table
from vfl_repro.errors import UserError
from vfl_repro.records.tables import write_table

NAMES = (
    "tasks",
    "attacks",
    "wide_attacks",
    "defenses",
    "bandits",
    "regret",
    "speed",
    "sweep",
    "resume",
    "memory",
    "scaling",
    "readers",
    "leakage",
    "fourier",
    "inference",
    "membership",
    "votes",
    "backdoor",
    "certificates",
    "trees",
    "graphs",
    "tree_fixes",
    "audit",
    "ranking",
    "cuda",
)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run benchmarks, and write a CSV file for each.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--data-root", help="a folder with the datasets; default: download them")
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"))
    parser.add_argument("--against", type=Path, help="another checkout, for `audit` to time too")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(unknown)}. Use: {' '.join(NAMES)}")
    if arguments.data_root:
        os.environ["VFL_REPRO_DATA"] = str(Path(arguments.data_root).resolve())
    if arguments.against:
        os.environ["VFL_REPRO_AGAINST"] = str(arguments.against.resolve())
    # One thread and CPU time make ratios repeatable on a busy machine.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    for name in arguments.names or NAMES:
        path = arguments.out / f"{name}.csv"
        if path.exists():
            print(f"{path} exists. Delete it to measure again.")
            continue
        module = importlib.import_module(f"benchmarks.{name}")
        try:
            table = pd.DataFrame(module.run())
        except UserError as error:
            sys.exit(f"Error in {name}: {error}")
        write_table(path, table)
        if hasattr(module, "draw"):
            module.draw(table, path.with_suffix(".png"))
        print_table(table)


if __name__ == "__main__":
    main()
