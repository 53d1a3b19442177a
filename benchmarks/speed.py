"""NES's query rate against the bare top model's, and against the straightforward loop."""

import copy
import os
import tempfile
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import SMALL, WIDE, Row, timed, victim
from vfl_repro.evasion import Nes, Server, Threat
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.victim import Victim

BATCH = 128
BETA = 0.15
POPULATION = 20
REPEATS = 5
CLIENTS = (0, 6)
TABLE_POOL = 256
TABLE_ARMS = (0, 1)
BRIEFLY = "dataset.samples=4000 model.epochs=1"  # the weights' values do not change the speed


class Case(NamedTuple):
    overrides: str
    batch_sizes: tuple[int, ...]  # of the bare model, which gets its best one
    rows: int  # that the bare model is timed on
    steps: int  # of NES


MODELS = {
    "small": Case(SMALL, batch_sizes=(256, 512, 1024, 2048, 4096), rows=500_000, steps=95),
    "paper": Case(f"{WIDE} {BRIEFLY}", batch_sizes=(128, 256, 512), rows=4096, steps=1),
}


def bare_rate(target: Victim, size: int, rows: int) -> float:
    """Forward passes a second in batches of `size`, with nothing else done."""
    batch = target.embeddings[:size]
    calls = max(1, rows // size)
    with torch.no_grad():
        seconds = timed(lambda: [target.top.model(batch) for _ in range(calls)])[1]
    return calls * len(batch) / seconds


def straightforward_rate(target: Victim, steps: int) -> float:
    """NES with one forward per probe over the whole batch, autograd on, finished samples kept."""
    model = copy.deepcopy(target.top.model).requires_grad_(True)
    clean = target.embeddings[:BATCH]
    columns = target.columns(CLIENTS)
    goals = torch.as_tensor((target.labels[:BATCH, None] + 1) % target.classes)
    own = clean[:, columns]
    bound = BETA * (own.amax(1, keepdim=True) - own.amin(1, keepdim=True))
    generator = torch.Generator().manual_seed(0)

    def loss(offsets: torch.Tensor) -> torch.Tensor:
        rows = clean.clone()
        rows[:, columns] += offsets.clamp(-bound, bound)
        scores = model(rows).log_softmax(1)
        rival = scores.scatter(1, goals, -torch.inf).amax(1, keepdim=True)
        return (rival - scores.gather(1, goals)).detach()

    def attack() -> None:
        offsets = torch.zeros_like(own)
        for _ in range(steps):
            loss(offsets)
            gradient = torch.zeros_like(own)
            for _ in range(POPULATION // 2):
                noise = torch.randn(own.shape, generator=generator)
                probe = 0.1 * bound * noise
                gradient += noise * (loss(offsets + probe) - loss(offsets - probe))
            offsets = (offsets - 0.25 * bound * gradient.sign()).clamp(-bound, bound)

    return steps * (POPULATION + 1) * BATCH / timed(attack)[1]


def table_rate(target: Victim, threat: Threat) -> float:
    """Queries a second while some arms of an empty store are filled, its files included."""
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, VFL_REPRO_HOME=home):
        attacker = Attacker(target, Server(), Nes(), threat, RoundSettings(pool=TABLE_POOL))
        samples = np.flatnonzero(attacker.attackable)
        found, seconds = timed(lambda: [attacker.outcomes(arm, samples) for arm in TABLE_ARMS])
    return sum(outcomes.queries.sum() for outcomes in found) / seconds


def run() -> list[Row]:
    return [_measure(name, case) for name, case in MODELS.items()]


def _measure(name: str, case: Case) -> Row:
    """They take turns, and each keeps its median. Nothing comes from the store."""
    target = victim(case.overrides)
    queries = case.steps * (POPULATION + 1)
    # Chosen first and then timed afresh: the best of many short timings is partly luck.
    size = max(case.batch_sizes, key=lambda size: bare_rate(target, size, case.rows))
    threat = Threat("targeted", beta=BETA, queries=queries + 1)
    rates = []
    for _ in range(REPEATS):
        attacker = Attacker(target, Server(), Nes(), threat, RoundSettings(pool=BATCH, store=False))
        arm = attacker.arms.number(CLIENTS)
        samples = np.flatnonzero(attacker.attackable)
        found, seconds = timed(partial(attacker.outcomes, arm, samples))
        table = table_rate(target, threat)
        bare = bare_rate(target, size, case.rows)
        baseline = straightforward_rate(target, case.steps)
        rates.append((bare, baseline, found.queries.sum() / seconds, 1 / seconds, table))
    bare, baseline, nes, rounds, table = np.median(rates, axis=0)
    return {
        "model": name,
        "bare_per_second": round(bare),
        "baseline_per_second": round(baseline),
        "nes_per_second": round(nes),
        "nes_over_bare": round(nes / bare, 3),
        "table_per_second": round(table),
        "table_over_bare": round(table / bare, 3),
        "round_speedup": round(rounds * queries * BATCH / baseline, 2),
    }
