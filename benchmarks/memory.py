"""Peak memory of a one-round run as B, n and Q grow, each in a fresh process."""

import tempfile

from benchmarks.common import Row, overrides
from benchmarks.processes import command_cost

TASK = "dataset=credit model=small"
# The samples in a round, the probes of NES, and the budget.
CASES = ((128, 20, 100), (6000, 20, 100), (128, 20_000, 20_002), (16, 20, 50_000))


def run() -> list[Row]:
    rows = []
    for batch, population, budget in CASES:
        sizes = f"batch_size={batch} attack.population={population} threat.queries={budget}"
        with tempfile.TemporaryDirectory() as folder:
            job = f"{TASK} {sizes} threat.beta=0.01 rounds=1 store=false hydra.run.dir={folder}"
            cost = command_cost(overrides(job))
        rows.append({"B": batch, "n": population, "Q": budget, "peak_mb": round(cost.peak_mb)})
    return rows
