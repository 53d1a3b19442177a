"""The paper's sweep from a cold store, against the straightforward loop; and a pool's error.

3 bandits × 10 seeds × 750 rounds on the paper's FashionMNIST model. A pool of 256 takes one to
three hours; SWEEP_POOL measures a smaller one, from which 256 is then extrapolated.
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import SMALL, WIDE, Row, overrides, victim
from benchmarks.processes import command_cost
from benchmarks.speed import BATCH, straightforward_rate
from vfl_repro.evasion import Nes, Server, Threat
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.support import cache

JOBS = 30
ROUNDS = 750
BUDGET = 2000
POOL = 256
SWEEP = f"{WIDE} bandit=ets,ts,random seed=range(10) threat.goal=targeted threat.beta=0.15"


def run() -> list[Row]:
    pool = int(os.environ.get("SWEEP_POOL", POOL))
    target = victim(WIDE)
    baseline = JOBS * ROUNDS * BATCH * BUDGET / straightforward_rate(target, steps=3)
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(cache.folder("weights"), Path(home, "weights"))
        cold = _sweep_seconds(Path(home), "cold", pool)
        warm = _sweep_seconds(Path(home), "warm", pool)
    rows = [{"what": "baseline, extrapolated", "cpu_seconds": round(baseline)}]
    rows.append({"what": "warm store", "cpu_seconds": round(warm)})
    for size in sorted({pool, POOL, len(target.labels)}):
        seconds = warm + (cold - warm) * size / pool
        what = f"cold store, pool of {size}" + ("" if size == pool else ", extrapolated")
        rows.append(
            {"what": what, "cpu_seconds": round(seconds), "ratio": round(baseline / seconds)}
        )
    return [*rows, _pool_error()]


def _sweep_seconds(home: Path, name: str, pool: int) -> float:
    arguments = overrides(f"{SWEEP} pool={pool} plots=false hydra.sweep.dir={home / name}")
    return command_cost(["-m", *arguments], home=home).cpu_seconds


def _pool_error() -> Row:
    """On the small model, where the whole test set is affordable: 1,000 pools against it."""
    attacker = Attacker(victim(SMALL), Server(), Nes(), Threat(), RoundSettings())
    samples = np.flatnonzero(attacker.attackable)
    wins = np.array([attacker.outcomes(arm, samples).success for arm in range(attacker.arms.count)])
    truth = wins.mean(1)
    rng = np.random.default_rng(0)
    sizes = rng.binomial(POOL, attacker.attackable.mean(), 1000)
    drawn = [rng.choice(len(samples), size, replace=False) for size in sizes]
    pools = np.array([wins[:, pool].mean(1) for pool in drawn])
    return {
        "what": f"error of a pool of {POOL}, small model",
        "asr_rms_error": round(float(np.sqrt(((pools - truth) ** 2).mean())), 4),
        "finds_best_arm": float((pools.argmax(1) == truth.argmax()).mean()),
    }
