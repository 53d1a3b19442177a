"""Whole leakage runs with the Fourier convolution, and with torch's own in its place.

The kernel stays in the package only while it saves such a run 15% of its CPU time or more.
"""

import tempfile

from benchmarks.common import Row, overrides
from benchmarks.processes import command_cost

# Long enough for the command's start not to hide a gain.
JOBS = (
    "study=leakage dataset=cifar10 images=160",
    "study=leakage dataset=cifar10 images=80 inversion=cafe",
)
# `patch` fails if the name has moved, where an assignment would switch nothing off.
SWITCH_OFF = """
from unittest.mock import patch
patch("vfl_repro.models.fourier.LARGEST_MAP", 0).start()
"""


def run() -> list[Row]:
    rows = []
    for job in JOBS:
        tuned = _cpu_seconds(job)
        plain = _cpu_seconds(job, SWITCH_OFF)
        rows.append(
            {
                "job": job,
                "tuned_seconds": round(tuned, 1),
                "plain_seconds": round(plain, 1),
                "saved": round(1 - tuned / plain, 3),
            }
        )
    return rows


def _cpu_seconds(job: str, setup: str = "") -> float:
    with tempfile.TemporaryDirectory() as folder:
        return command_cost(overrides(f"{job} hydra.run.dir={folder}"), setup).cpu_seconds
