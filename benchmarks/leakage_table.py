"""python -m benchmarks.leakage_table RUNS OUT.csv: a row for each finished leakage run."""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

from vfl_repro.records.record import SUMMARY, Record, read_record
from vfl_repro.records.tables import write_table

GROUPS = ("dataset", "model", "federation", "inversion", "defense")
KEYS = ("images", "batch_size", "learning_rate", "optimizer", "trained_rounds", "accuracy_rounds")


def row(record: Record) -> dict[str, Any]:
    """A run's parts, settings, scores and findings."""
    config = record.config
    settings = [
        f"{group}.{key}={value}"
        for group in ("federation", "inversion", "defense")
        for key, value in config[group].items()
        if key != "_target_"
    ]
    return {
        **{group: record.choices[group] for group in GROUPS},
        **{key: config[key] for key in (*KEYS, "rounds", "seed")},
        **{name: round(value, 4) for name, value in record.metrics.items() if value is not None},
        "settings": " ".join(settings),
        "findings": " ".join(record.details["findings"]),
        "data_checksum": str(record.data_checksum)[:12],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    records = [read_record(path.parent) for path in sorted(arguments.runs.rglob(SUMMARY))]
    rows = [row(record) for record in records if record.study == "leakage"]
    write_table(arguments.out, pd.DataFrame(rows))


if __name__ == "__main__":
    main()
