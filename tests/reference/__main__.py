"""Shows that a change leaves every result as it was.

    python -m tests.reference [PREFIX ...]            compares with the stored numbers
    python -m tests.reference --store [PREFIX ...]    stores today's

Another processor or release of torch rounds differently, and a training carries that into its
results. There, store the numbers before the change, and compare after it.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr
from io import StringIO
from pathlib import Path

STORED = Path(__file__).parent / "records"


def numbers_of(record):
    """Every metric and table, but for times and commands."""
    tables = {"rounds": record.rounds, **record.tables}
    found = {name: value for name, value in record.metrics.items() if "seconds" not in name}
    for name, table in tables.items():
        for column in table.select_dtypes(["number", "bool"]).dropna(axis=1, how="all"):
            if "seconds" not in column:
                found[f"{name}.{column}"] = " ".join(f"{cell:.6g}" for cell in table[column])
        if "status" in table:
            found[f"{name}.status"] = ", ".join(table["status"])
    return json.loads(json.dumps(found))


def run(name):
    from tests.reference.cases import CALLS, COMMANDS
    from vfl_repro.studies.configs import compose
    from vfl_repro.studies.runner import run_job

    if name in CALLS:
        return CALLS[name]()
    overrides = [*COMMANDS[name].split(), "logger=none", "plots=false"]
    config, choices = compose(overrides)
    return run_job(config, Path(name), choices, overrides)


def differences(name, now):
    before = json.loads((STORED / f"{name}.json").read_text())
    changed = [key for key in before if before[key] != now.get(key)]
    return [f"  {key}: {before[key]} is now {now.get(key)}"[:200] for key in changed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", action="store_true")
    parser.add_argument("prefixes", nargs="*", default=[""])
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from tests.reference.cases import CALLS, COMMANDS, table

    names = [name for name in COMMANDS | CALLS if name.startswith(tuple(arguments.prefixes))]
    failed = False
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["VFL_REPRO_HOME"] = folder
        table().to_csv("table.csv", index=False)
        for name in names:
            started = time.process_time()
            with redirect_stderr(StringIO()):
                numbers = numbers_of(run(name))
            if arguments.store:
                (STORED / f"{name}.json").write_text(json.dumps(numbers, indent=0) + "\n")
            found = differences(name, numbers)
            failed |= bool(found)
            verdict = "DIFFERS" if found else "equal"
            print(f"{name}: {verdict} ({time.process_time() - started:.1f} s)", *found, sep="\n")
    sys.exit(failed)


main()
