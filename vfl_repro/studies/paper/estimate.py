"""A dry run: the jobs of some figures, and their time extrapolated from a short measurement."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from hydra.utils import get_object

from vfl_repro.analysis.console import print_table
from vfl_repro.errors import UserError
from vfl_repro.studies.job import Job
from vfl_repro.studies.paper.figure_jobs import FigureJobs
from vfl_repro.studies.paper.figure_plan import FigureJob

PROBE_ROUNDS = 500
PROBE_STEPS = 3
PROBE_ROWS = 128
PROBE_TEXTS = 40
TRAINING_PASSES = 4  # forward passes that one training step costs, about
IMDB_TEXTS = 50_000


def print_estimate(plans: Mapping[str, Sequence[FigureJob]], jobs: FigureJobs) -> None:
    estimator = _Estimator()
    rows = []
    counted = set()
    for name, plan in plans.items():
        seconds = 0.0
        waiting = 0
        for job in plan:
            state = "finished" if jobs.finished(job) else "shared"
            if state != "finished" and job.folder not in counted:
                counted.add(job.folder)
                try:
                    cost = estimator.seconds(jobs.runnable(job))
                    seconds = seconds + cost
                    waiting = waiting + 1
                    state = _duration(cost)
                except UserError as error:
                    state = f"cannot run: {error}"
            print(f"{name}: {job.name} [{state}]", flush=True)
        rows.append((name, len(plan), waiting, seconds))
    table = pd.DataFrame(rows, columns=["Figure", "Jobs", "To run", "Time here, about"])
    table.loc[len(table)] = ["total", *(table[name].sum() for name in table.columns[1:])]
    table["Time here, about"] = table["Time here, about"].map(_duration)
    print_table(table)
    print("Evasion times assume that no attack ends early and that nothing is cached yet.")


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"


def _timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class _Estimator:
    """Measures each kind of job once, and counts work that jobs share once."""

    def __init__(self) -> None:
        self._probes: dict[str, Any] = {}
        self._attacked: dict[str, int] = {}

    def seconds(self, job: Job) -> float:
        studies = {
            "evasion": self._evasion,
            "simulation": self._simulation,
            "leakage": self._leakage,
            "inference": self._inference,
        }
        return studies[job.config["study"]](job)

    def _once(self, key: object, probe: Callable[[], Any]) -> Any:
        if repr(key) not in self._probes:
            try:
                self._probes[repr(key)] = probe()
            except UserError as error:
                self._probes[repr(key)] = error
        if isinstance(found := self._probes[repr(key)], UserError):
            raise found
        return found

    def _simulation(self, job: Job) -> float:
        from vfl_repro.studies import simulation

        config = job.config
        short = replace(job, config=config | {"rounds": PROBE_ROUNDS})
        key = [config["bandit"]["_target_"], config["arms"]]
        seconds = self._once(key, lambda: _timed(lambda: simulation.run(short)))
        return seconds * config["rounds"] / PROBE_ROUNDS

    def _leakage(self, job: Job) -> float:
        from vfl_repro.leakage.single_batch import SingleBatch
        from vfl_repro.studies import leakage

        config = job.config
        short = copy.deepcopy(job.config)
        short |= {"images": config["batch_size"], "rounds": PROBE_STEPS, "seed": 0}
        epoch = config["images"] / config["batch_size"]
        rounds = config["rounds"] or epoch
        kind = get_object(config["inversion"]["_target_"])
        # These stop after one epoch, which in the probe is one round.
        attacks_once = isinstance(kind, type) and issubclass(kind, SingleBatch)
        scale = min(rounds, epoch) if attacks_once else rounds / PROBE_STEPS
        if "steps" in short["inversion"]:
            scale *= short["inversion"]["steps"] / PROBE_STEPS
            short["inversion"]["steps"] = PROBE_STEPS

        def probe() -> float:
            last = leakage.run(replace(job, config=short)).tables["timeline"].iloc[-1]
            return float(last["attack_seconds"] + last["worker_seconds"])

        key = [job.choices["inversion"], short["federation"], short["dataset"], short["batch_size"]]
        return self._once(key, probe) * scale

    def _inference(self, job: Job) -> float:
        from vfl_repro.studies import inference

        config = job.config
        short = replace(job, config=config | {"model": config["model"] | {"epochs": 1}})
        key = [config["dataset"], config["secret"], config["model"] | {"seed": 0}]
        found = self._once(key, lambda: inference.run(short).metrics)
        epochs = inference.trainable_model(job).epochs_for(job.data())
        # Label attacks read each epoch, and feature attacks mostly the last.
        attacks = found["attack_seconds"] * (epochs if config["secret"] == "labels" else 1)
        return epochs * found["training_seconds"] + attacks

    def _evasion(self, job: Job) -> float:
        config = job.config
        threat = job.config["threat"]
        key = [config["dataset"], config["model"]]
        is_new = repr(key) not in self._probes
        preparation, per_query, clients, samples = self._once(key, lambda: _probe_model(job))
        pool = min(config["pool"] or samples, samples)
        attacked = config["rounds"] * min(config["batch_size"], pool)
        if config["defense"]:
            per_query *= config["defense"].get("votes", 1)
        else:
            shared = repr([key, threat, config["attack"], pool])
            done = self._attacked.get(shared, 0)
            attacked = min(attacked, math.comb(clients, threat["corrupt"]) * pool - done)
            self._attacked[shared] = done + attacked
        return preparation * is_new + attacked * threat["queries"] * per_query


def _probe_model(job: Job) -> tuple[float, float, int, int]:
    """Seconds to embed and train, seconds a query, the clients, and the test samples."""
    import numpy as np
    import torch

    from vfl_repro.federation.batches import take
    from vfl_repro.federation.trained import MIN_EPOCHS, TrainedModel
    from vfl_repro.support.runtime import choose_device

    dataset = job.config["dataset"]
    scale = 1.0
    if "encoder" in dataset:  # loading would embed every text
        scale = (dataset["samples"] or IMDB_TEXTS) / PROBE_TEXTS
        job = replace(job, config=job.config | {"dataset": dataset | {"samples": PROBE_TEXTS}})
    loading = _timed(job.data)
    data = job.data()
    device = choose_device(job.config["device"])
    model = job.build("model", TrainedModel)
    federation = model.build(data).eval().requires_grad_(False).to(device)
    features = take(data.train.features, np.arange(PROBE_ROWS) % len(data.train), device)
    joined = torch.cat(federation.embed(features), dim=1)

    def per_row(work: Callable[[], torch.Tensor]) -> float:
        return min(_timed(lambda: work().sum().item()) for _ in range(3)) / PROBE_ROWS

    passes = len(data.train) * (model.epochs or MIN_EPOCHS) * TRAINING_PASSES
    preparation = (loading + passes * per_row(lambda: federation(features))) * scale
    per_query = per_row(lambda: federation.top(joined))
    return preparation, per_query, len(data.clients), round(len(data.test) * scale)
