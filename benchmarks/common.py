"""What the benchmarks share: jobs, victims, timed runs and intervals over seeds."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from vfl_repro.analysis.statistics import in_range, student
from vfl_repro.evasion import Attack, Server, Threat
from vfl_repro.evasion.oracle import Outcomes
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.victim import Victim, victim_of
from vfl_repro.records.record import Record
from vfl_repro.studies.configs import compose
from vfl_repro.studies.job import Job
from vfl_repro.studies.runner import run_job

T = TypeVar("T")
Row = dict[str, Any]

SEEDS = range(5)
TUNING_SEED = 100
SMALL = "dataset=fashion_mnist model=small"
WIDE = "dataset=fashion_mnist model=paper"
CREDIT = "dataset=credit model=paper"
IMDB = (
    "dataset=imdb model=paper dataset.samples=2000 "
    "dataset.encoder=sentence-transformers/all-MiniLM-L6-v2"
)


def overrides(text: str) -> list[str]:
    root = os.environ.get("VFL_REPRO_DATA")
    arguments = [*text.split(), "logger=none"]
    if root:
        arguments.append(f"data_root='{root}'")
    return arguments


def grid(**choices: tuple[Any, ...]) -> list[dict[str, Any]]:
    """Every combination of the choices, as keywords."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def spelt(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def record(text: str) -> Record:
    config, choices = compose(overrides(text))
    with tempfile.TemporaryDirectory() as folder:
        result = run_job(config, Path(folder), choices, [])
    assert result is not None
    return result


@cache
def victim(text: str, split: str = "test") -> Victim:
    config, choices = compose(overrides(f"{text} split={split}"))
    subject = Job(config, Path(), choices).subject()
    return victim_of(subject.frozen(split), subject.clients)


def attack_outer_pair(
    target: Victim,
    attack: Attack,
    threat: Threat,
    *,
    seed: int,
    pool: int,
    batch: int = 128,
    server: Server | None = None,
) -> Outcomes:
    """A fresh run on the first and last client. The seed draws samples, targets and noise."""
    settings = RoundSettings(pool=pool, pool_seed=seed, attack_seed=seed)
    attacker = Attacker(target, server or Server(), attack, threat, settings)
    arm = attacker.arms.number([0, attacker.arms.clients - 1])
    samples = np.flatnonzero(attacker.attackable)
    size = batch if attack.has_memory else pool
    batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    parts = [attacker.outcomes(arm, chosen) for chosen in batches]
    success = np.concatenate([part.success for part in parts])
    return Outcomes(success, np.concatenate([part.queries for part in parts]))


def over_seeds(values: Sequence[float], name: str = "asr") -> Row:
    """The mean with Student's interval, leaving out a missing value."""
    centre, *ends = student(values)
    return interval_row(name, float(centre), *in_range(ends, name, values))


def interval_row(name: str, centre: float, low: float, high: float) -> Row:
    row = {name: centre, f"{name}_low": low, f"{name}_high": high}
    return {key: round(float(value), 4) for key, value in row.items()}


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result of `work`, and its CPU seconds."""
    started = time.process_time()
    result = work()
    return result, time.process_time() - started
