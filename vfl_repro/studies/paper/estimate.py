"""A dry run: the jobs of some figures, and their time extrapolated from a short measurement."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from vfl_repro.analysis.console import print_table
from vfl_repro.errors import UserError
from vfl_repro.records.declaration import Probes
from vfl_repro.studies.job import Job
from vfl_repro.studies.paper.figure_jobs import FigureJobs
from vfl_repro.studies.paper.figure_plan import FigureJob

PROBE_TEXTS = 40  # embedded to time a dataset of texts
IMDB_TEXTS = 50_000
TIME = "Time here, about"


def print_estimate(plans: Mapping[str, Sequence[FigureJob]], jobs: FigureJobs) -> None:
    """Print each job of each figure in `plans` with its state or time, and then the totals."""
    estimator = _Estimator()
    rows = []
    counted = set()
    for name, plan in plans.items():
        costs = []
        for job in plan:
            if jobs.finished(job):
                state = "finished"
            elif job.folder in counted:
                state = "shared"
            else:
                counted.add(job.folder)
                try:
                    costs.append(estimator.seconds(jobs.runnable(job)))
                    state = _duration(costs[-1])
                except UserError as error:
                    state = f"cannot run: {error}"
            print(f"{name}: {job.name} [{state}]", flush=True)
        rows.append((name, len(plan), len(costs), sum(costs)))
    table = pd.DataFrame(rows, columns=["Figure", "Jobs", "To run", TIME])
    table.loc[len(table)] = ["total", *(table[column].sum() for column in table.columns[1:])]
    table[TIME] = table[TIME].map(_duration)
    print_table(table)
    print("Evasion times assume that no attack ends early and that nothing is cached yet.")


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"


class _Estimator:
    """Asks each job's study for its cost. Jobs of one dataset and model share their probes."""

    def __init__(self) -> None:
        self._probes: dict[str, Probes] = {}
        self._failures: dict[str, UserError] = {}

    def seconds(self, job: Job) -> float:
        dataset = job.config.get("dataset", {})
        data_key = repr([job.declaration.takes_images, dataset])
        if data_key in self._failures:
            raise self._failures[data_key]
        scale = 1.0
        if "encoder" in dataset:  # loading would embed every text
            scale = (dataset["samples"] or IMDB_TEXTS) / PROBE_TEXTS
            job = replace(job, config=job.config | {"dataset": dataset | {"samples": PROBE_TEXTS}})
        try:
            loading = Probes.timed(job.data_identity)
        except UserError as error:
            self._failures[data_key] = error
            raise
        model = job.config.get("model", {}) | {"seed": 0}
        key = repr([job.declaration.name, dataset, model])
        probes = self._probes.setdefault(key, Probes(loading, scale))
        return job.study().cost(job.subject(), job.context(), probes)
