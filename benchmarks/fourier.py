"""Whole leakage runs with the Fourier convolution, and with torch's own in its place.

The kernel stays in the package only while it saves such a run 15% of its CPU time or more.
"""

import resource
import subprocess
import sys
import tempfile

from benchmarks.common import Row, overrides

# Long enough for the command's start, about 8 s, not to hide a gain.
JOBS = (
    "study=leakage dataset=cifar10 images=160",
    "study=leakage dataset=cifar10 images=80 inversion=cafe",
)
SWITCHED_OFF = "import vfl_repro.models.kernels.fourier as f; f.LARGEST_MAP = 0"


def cpu_seconds(job: str, switch: str) -> float:
    script = f"from vfl_repro import cli; {switch}; cli.main()"
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", script, *overrides(f"{job} hydra.run.dir={folder}")]
        subprocess.run(command, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def run() -> list[Row]:
    rows = []
    for job in JOBS:
        tuned, plain = (cpu_seconds(job, switch) for switch in ("pass", SWITCHED_OFF))
        seconds = {"tuned_seconds": round(tuned, 1), "plain_seconds": round(plain, 1)}
        rows.append({"job": job, **seconds, "saved": round(1 - tuned / plain, 3)})
    return rows
