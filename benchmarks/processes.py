"""What a piece of work costs in a process of its own, where nothing else counts."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COMMAND = """
from benchmarks.processes import cost_so_far, report
from vfl_repro import cli

{setup}
cli.main()
report(cost_so_far())
"""


class Cost(NamedTuple):
    cpu_seconds: float
    peak_mb: float


def cost_so_far() -> Cost:
    """Of this process, since it started."""
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, ru_maxrss starts from the parent's size
        peak_bytes = 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Cost(time.process_time(), peak_bytes / 1e6)


def report(result: object) -> None:
    """Hand a result to the process that called `run_python`."""
    print(json.dumps(result))


def run_python(code: str, arguments: Sequence[object], home: Path | None = None) -> Any:
    """What `code` reports in a new process. `home` replaces the user's cache."""
    environment = dict(os.environ)
    if home:
        environment["VFL_REPRO_HOME"] = str(home)
    command = [sys.executable, "-c", code, *map(str, arguments)]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr)
    return json.loads(finished.stdout.splitlines()[-1])


def command_cost(arguments: Sequence[str], setup: str = "", home: Path | None = None) -> Cost:
    """Of `vfl-repro ARGUMENTS`, start-up included. `setup` is Python that runs before it."""
    return Cost(*run_python(COMMAND.format(setup=setup), arguments, home))
