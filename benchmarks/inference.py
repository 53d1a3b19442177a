"""What listening costs in time and memory, on Credit's rows and on those rows ten times over.

Each case runs in a fresh process.
"""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import Row, overrides, timed
from benchmarks.processes import cost_so_far, run_python
from vfl_repro.data.types import Split
from vfl_repro.federation.batches import ShuffledBatches
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.training import Training
from vfl_repro.inference.run import Inference, as_defense, default_attacks
from vfl_repro.inference.trial import Tape
from vfl_repro.studies.configs import compose
from vfl_repro.studies.job import Job

TASK = "study=inference dataset=credit dataset.clients=2"
CASES = ((1, "labels"), (10, "labels"))
TIMED_ROUNDS = 600
CPU = torch.device("cpu")
MEASURE = """
import sys
from benchmarks.inference import measure
from benchmarks.processes import report

report(measure(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
"""


def run() -> list[Row]:
    return [run_python(MEASURE, [copies, secret, *overrides(TASK)]) for copies, secret in CASES]


def measure(copies: int, secret: str, task: list[str]) -> Row:
    config, choices = compose(task)
    job = Job(config, Path(), choices)
    data = job.data()
    model = job.subject().fresh()
    before = cost_so_far()
    shares = tuple(np.concatenate([share] * copies) for share in data.train.features)
    data = replace(data, train=Split(shares, np.tile(data.train.labels, copies)))
    study = Inference(secret, 1, default_attacks(secret), as_defense(None, secret))
    record = study.run(model, data, CPU)
    added_mb = round(cost_so_far().peak_mb - before.peak_mb)
    row = {"secret": secret, "training_rows": len(data.train), "added_mb": added_mb}

    # Round by round in turn, so that a busy machine slows both alike.
    tape = Tape(0, model.epochs_for(data), len(data.train), secret == "labels")
    numbering = torch.randperm(len(data.train))
    trainings = []
    seconds = [0.0, 0.0]
    for exchange in (Exchange(), Exchange([], [tape], numbering=numbering)):
        federation = model.build(data)
        trainings.append(Training(federation, exchange, federation.configure_optimizers()))
    batches = ShuffledBatches(data.train, model.batch_size, 0, CPU)
    for _ in range(min(model.epochs_for(data), math.ceil(TIMED_ROUNDS / len(batches)))):
        for batch in batches:
            for number, training in enumerate(trainings):
                seconds[number] += timed(partial(training.step, batch))[1]
    row["listening_over_plain"] = round(seconds[1] / seconds[0], 3)
    share = record.metrics["attack_seconds"] / record.metrics["training_seconds"]
    return row | {"attacks_over_training": round(share, 2)}
