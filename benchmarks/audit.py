"""The time of a full audit with its defaults, from an empty cache. Its records are kept."""

import os
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from benchmarks.common import Row, timed
from vfl_repro.studies.configs import compose
from vfl_repro.studies.runner import run_job

RECORDS = Path("outputs/benchmarks")
TASKS = {
    "breast": "dataset=parties dataset.id=id dataset.label=y "
    "dataset.files={guest:breast_hetero_guest.csv,host:breast_hetero_host.csv}",
    "credit": "dataset=credit data_root=.",
}


def run() -> list[Row]:
    return [measure(name) for name in TASKS]


def measure(name: str) -> Row:
    overrides = ["study=audit", *TASKS[name].split()]
    folder = RECORDS.resolve() / f"audit_{name}"
    config, choices = compose([*overrides, "examples=0", "logger=none"])
    # From the data's folder, so that the commands on the page name no path of this machine.
    with (
        tempfile.TemporaryDirectory() as home,
        patch.dict(os.environ, VFL_REPRO_HOME=home),
        chdir(os.environ.get("VFL_REPRO_DATA", ".")),
    ):
        record, seconds = timed(lambda: run_job(config, folder, choices, overrides))
    assert record is not None
    findings = record.tables["findings"]
    return {
        "task": name,
        "parties": len(record.details["client_names"]),
        "findings": len(findings),
        "fixes": findings["fix"].count(),
        "seconds": round(seconds),
    }
