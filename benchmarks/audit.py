"""An audit's time, as a command on all cores from an empty cache. The whole ones' records are kept.

With `--against CHECKOUT`, the audit with four checks is also run from that folder, for a ratio.
"""

import compileall
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import Row
from benchmarks.processes import ROOT
from vfl_repro.errors import UserError

RECORDS = Path("outputs/benchmarks")
TASKS = {
    "breast": "dataset=parties dataset.id=id dataset.label=y "
    "dataset.files={guest:breast_hetero_guest.csv,host:breast_hetero_host.csv}",
    "credit": "dataset=credit data_root=.",
}
FOUR_CHECKS = "checks=[evasion,labels,features,gradients]"
FINDING = re.compile(r"\[\d+:\d\d\] (Broken|No flip found|Not broken|Not tested): ")


def run() -> list[Row]:
    other = os.environ.get("VFL_REPRO_AGAINST")
    if other and not Path(other, "vfl_repro").is_dir():
        raise UserError(f"{other} has no folder vfl_repro. Give --against the root of a checkout.")
    rows = []
    for name, task in TASKS.items():
        with tempfile.TemporaryDirectory() as scratch:
            four = measure(ROOT, f"{task} {FOUR_CHECKS}", Path(scratch, "ours"))
            if other:
                theirs = measure(Path(other), f"{task} {FOUR_CHECKS}", Path(scratch, "theirs"))
                four["other_seconds"] = theirs["seconds"]
                four["other_cpu_seconds"] = theirs["cpu_seconds"]
                four["speedup"] = round(theirs["seconds"] / four["seconds"], 2)
        rows.append({"task": name, "checks": "four", **four})
        print(rows[-1], flush=True)  # the next may take many minutes
        whole = measure(ROOT, task, RECORDS.resolve() / f"audit_{name}")
        rows.append({"task": name, "checks": "all", **whole})
        print(rows[-1], flush=True)
    return rows


def measure(checkout: Path, job: str, folder: Path) -> Row:
    """Start-up is included. A checkout that tells no finding early tells its first at the end."""
    compileall.compile_dir(checkout / "vfl_repro", quiet=1)  # as an installation would
    command = [sys.executable, "-P", "-m", "vfl_repro", "study=audit", *job.split()]
    command += ["examples=0", "logger=none", f"hydra.run.dir='{folder}'"]
    unlimited = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    lines = []
    first_finding = None
    cpu_before = _cpu_of_children()
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(
            command,
            # From the data's folder, so that the commands on the page name no path of this machine.
            cwd=os.environ.get("VFL_REPRO_DATA", "."),
            env=unlimited | {"VFL_REPRO_HOME": home, "PYTHONPATH": str(checkout)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        for line in process.stdout or ():
            lines.append(line)
            if first_finding is None and FINDING.match(line):
                first_finding = time.monotonic() - started
    seconds = time.monotonic() - started
    if process.returncode:
        raise UserError(f"The audit from {checkout} failed:\n{''.join(lines[-20:])}")
    return {
        "cores": os.cpu_count(),
        "first_finding_seconds": round(first_finding or seconds, 1),
        "seconds": round(seconds, 1),
        "cpu_seconds": round(_cpu_of_children() - cpu_before, 1),
    }


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
