"""What listening costs in time and memory, on Credit's rows and on those rows ten times over.

Each case runs in a fresh process: python -m benchmarks.inference COPIES SECRET
"""

import json
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import Row, overrides, timed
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


def run() -> list[Row]:
    rows = []
    for copies, secret in CASES:
        command = [sys.executable, "-m", __name__, str(copies), secret, *overrides(TASK)]
        rows.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    return rows


def measure(copies: int, secret: str, task: list[str]) -> Row:
    config, choices = compose(task)
    job = Job(config, Path(), choices)
    data = job.data()
    model = job.subject().fresh()
    before = _peak_mb()
    shares = tuple(np.concatenate([share] * copies) for share in data.train.features)
    data = replace(data, train=Split(shares, np.tile(data.train.labels, copies)))
    study = Inference(secret, 1, default_attacks(secret), as_defense(None, secret))
    record = study.run(model, data, CPU)
    row = {"secret": secret, "training_rows": len(data.train), "added_mb": _peak_mb() - before}

    # Round by round in turn, so that a busy machine slows both alike.
    tape = Tape(0, model.epochs_for(data), len(data.train), secret == "labels")
    numbering = torch.randperm(len(data.train))
    trainings = []
    seconds = [0.0, 0.0]
    for exchange in (Exchange(), Exchange([], [tape], numbering=numbering)):
        federation = model.build(data)
        trainings.append(Training(federation, exchange, federation.configure_optimizers()))
    batches = ShuffledBatches(data.train, model.batch_size, 0, CPU)
    for _ in range(min(model.epochs_for(data), -(-TIMED_ROUNDS // len(batches)))):
        for batch in batches:
            for number, training in enumerate(trainings):
                seconds[number] += timed(lambda: training.step(batch))[1]  # noqa: B023
    row["listening_over_plain"] = round(seconds[1] / seconds[0], 3)
    share = record.metrics["attack_seconds"] / record.metrics["training_seconds"]
    return row | {"attacks_over_training": round(share, 2)}


def _peak_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), sys.argv[2], sys.argv[3:])))
