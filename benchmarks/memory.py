"""Peak memory of a one-round run as B, n and Q grow, each in a fresh process."""

import os
import subprocess
import sys
import tempfile

from benchmarks.common import SMALL, Row, overrides

CASES = ((128, 20, 100), (10_000, 20, 100), (128, 20_000, 20_002), (16, 20, 50_000))


def run() -> list[Row]:
    rows = []
    for batch, population, budget in CASES:
        sizes = f"batch_size={batch} attack.population={population} threat.queries={budget}"
        with tempfile.TemporaryDirectory() as folder:
            text = f"{SMALL} {sizes} threat.beta=0.01 rounds=1 store=false hydra.run.dir={folder}"
            command = [sys.executable, "-m", "vfl_repro", *overrides(text)]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        rows.append({"B": batch, "n": population, "Q": budget, "peak_mb": usage.ru_maxrss // 1024})
    return rows
