"""Backdoors against their controls, the monitor's hits and false alarms, and what a run costs.

The attack and the monitor were tuned on seeds from 100.
"""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.common import Row, overrides, record, timed
from vfl_repro.backdoor.monitor import Monitor, suspect
from vfl_repro.federation.subject import Subject
from vfl_repro.records.record import Record
from vfl_repro.studies.configs import compose
from vfl_repro.studies.job import Job

TASKS = {
    "fashion_mnist": "dataset=fashion_mnist dataset.samples=14000",
    "credit": "dataset=credit dataset.samples=14000",
}
SEEDS = range(2)
PARTIES = 7
TARGETS = 10
HONEST_SEEDS = range(10)
SHOWN = (
    "backdoor_success trigger_success control_success poisoning_gain clean_accuracy twin_accuracy "
    "altered_precision suspect"
)


def run() -> list[Row]:
    return [*fashion_mnist(), *credit(), *honest(), *cost()]


def job(task: str, seed: int, more: str = "") -> str:
    return f"study=backdoor {TASKS[task]} seed={seed} model.seed={seed} plots=false {more}"


def subject_of(text: str) -> Subject:
    config, choices = compose(overrides(text))
    return Job(config, Path(), choices).subject()


def row_of(task: str, seed: int, found: Record) -> Row:
    row = {"part": "attack", "task": task, "seed": seed, "trigger": found.config["trigger"]}
    row |= {key: found.details[key] for key in ("party", "target")}
    return row | {name: found.metrics[name] for name in SHOWN.split()}


def fashion_mnist() -> Iterator[Row]:
    """Every target for each seed, with the parties in turn."""
    for seed in SEEDS:
        for target in range(TARGETS):
            party = (seed * TARGETS + target) % PARTIES + 1
            found = record(job("fashion_mnist", seed, f"party={party} target={target}"))
            yield row_of("fashion_mnist", seed, found)


def credit() -> Iterator[Row]:
    """Every party and both targets, on one seed."""
    for party in range(1, PARTIES + 1):
        for target in (0, 1):
            yield row_of("credit", 0, record(job("credit", 0, f"party={party} target={target}")))


def honest() -> Iterator[Row]:
    for task in TASKS:
        for seed in HONEST_SEEDS:
            subject = subject_of(job(task, seed))
            rows = len(subject.data.train)
            monitor = Monitor(len(subject.names), rows, subject.fresh().epochs_for(subject.data))
            subject.trained(listeners=[monitor])
            named = suspect(monitor.jumps, rows)
            name = None if named is None else subject.names[named]
            yield {"part": "honest", "task": task, "seed": seed, "suspect": name}


def cost() -> Iterator[Row]:
    """A whole run with an empty cache, over one plain training before it and one after."""
    for task in TASKS:
        config, choices = compose(overrides(job(task, 0)))
        whole = Job(config, Path(), choices)
        subject = whole.subject()
        study = whole.study()
        seconds = []
        for work in (
            subject.trained,
            partial(study.run, subject, whole.context()),
            subject.trained,
        ):
            with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, VFL_REPRO_HOME=home):
                seconds.append(timed(work)[1])
        trainings = 2 * seconds[1] / (seconds[0] + seconds[2])
        yield {"part": "cost", "task": task, "seed": 0, "trainings": round(trainings, 2)}
