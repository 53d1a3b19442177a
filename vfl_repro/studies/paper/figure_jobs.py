"""Running a figure's jobs: finished ones are reused, and a failure stops no other."""

import os
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from vfl_repro.errors import UserError
from vfl_repro.records.record import Record, read_record
from vfl_repro.studies.job import Job, Loaded
from vfl_repro.studies.paper.figure_plan import FigureJob
from vfl_repro.studies.runner import Sweep, is_finished, run_job
from vfl_repro.support.progress import progress


class FigureJobs:
    """`launcher` has Hydra's overrides for one; without any, jobs run in this process."""

    def __init__(self, root: Path, launcher: Sequence[str]) -> None:
        self.root = root
        self.launcher = launcher
        self.failures = 0
        self._loaded: Loaded = {}
        self._unavailable: dict[str, str | None] = {}

    def finished(self, job: FigureJob) -> bool:
        return is_finished(job.composed[0], self.root / job.folder, self._loaded)

    def runnable(self, job: FigureJob) -> Job:
        config, choices = job.composed
        return Job(config, self.root / job.folder, choices, self._loaded)

    def unavailable(self, job: FigureJob) -> str | None:
        """Why the job's dataset cannot be had, if it cannot. Each is tried once."""
        config, choices = job.composed
        if "dataset" not in config:
            return None
        runnable = self.runnable(job)
        whole_images = runnable.takes_images
        key = repr([whole_images, config["dataset"]])
        if key not in self._unavailable:
            self._unavailable[key] = None
            try:
                (runnable.images if whole_images else runnable.data)()
            except UserError as error:
                print(f"Skipping {choices['dataset']}: {error}", file=sys.stderr, flush=True)
                self._unavailable[key] = (
                    f"{choices['dataset']} could not be had. Put its files under data_root, "
                    "as docs/datasets.md describes."
                )
        return self._unavailable[key]

    def run(
        self, name: str, jobs: Sequence[FigureJob]
    ) -> tuple[list[tuple[FigureJob, Record]], list[str]]:
        """The records of the jobs that finished, and a sentence on each thing that is missing."""
        swept = _swept_keys(jobs)
        if self.launcher:
            self._launch([j for j in jobs if not self.finished(j) and not self.unavailable(j)])
        records = []
        missing: dict[str, None] = {}
        with progress(name, len(jobs)) as advance:
            for job in jobs:
                if reason := self.unavailable(job):
                    missing[reason] = None
                elif self.finished(job) or (not self.launcher and self._run_here(name, job, swept)):
                    records.append((job, read_record(self.root / job.folder)))
                else:
                    missing[f"the job [{job.name}] failed."] = None
                    self.failures += 1
                advance()
        return records, list(missing)

    def _run_here(self, figure: str, job: FigureJob, swept: Collection[str]) -> bool:
        config, choices = job.composed
        folder = self.root / job.folder
        try:
            sweep = Sweep(figure, swept, launched_by_hydra=False)
            run_job(config, folder, choices, job.overrides, sweep=sweep, loaded=self._loaded)
        except Exception as error:
            cause = error if isinstance(error, UserError) else repr(error)
            print(f"Error in job [{job.name}]: {cause}", file=sys.stderr, flush=True)
            return False
        return True

    def _launch(self, jobs: Sequence[FigureJob]) -> None:
        """A Hydra sweep is a product of values, so cover the jobs with a few products."""
        for values in _products([job.overrides for job in jobs]):
            swept = [f"{key}={','.join(options)}" for key, options in values]
            where = f"hydra.sweep.dir={quoted(self.root)}"
            command = [sys.executable, "-m", "vfl_repro", "-m", *swept, *self.launcher, where]
            subprocess.run(command, check=False, env=os.environ | {"HYDRA_FULL_ERROR": "0"})


def _swept_keys(jobs: Sequence[FigureJob]) -> set[str]:
    overrides = [set(job.overrides) for job in jobs] or [set()]
    return {item.partition("=")[0] for item in set.union(*overrides) - set.intersection(*overrides)}


def quoted(path: object) -> str:
    """A path as a value in Hydra's override grammar."""
    return "'" + str(path).replace("'", "\\'").replace("${", "\\${") + "'"


Product = tuple[tuple[str, tuple[str, ...]], ...]


def _products(jobs: Sequence[Sequence[str]]) -> list[Product]:
    """Merge, key by key, the products that agree on every other key."""
    pairs = ([item.partition("=")[::2] for item in job] for job in dict.fromkeys(map(tuple, jobs)))
    products: list[Product] = [tuple((key, (value,)) for key, value in job) for job in pairs]
    for key in dict.fromkeys(name for product in products for name, _ in product):
        merged: dict[Product, list[str]] = {}
        for product in products:
            rest = tuple((name, () if name == key else options) for name, options in product)
            merged.setdefault(rest, []).extend(dict(product).get(key, ()))
        products = [
            tuple((name, tuple(values) if name == key else options) for name, options in rest)
            for rest, values in merged.items()
        ]
    return products
