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

# A Hydra sweep: each key with its values. It is made of tuples so that it can be a dict's key.
Product = tuple[tuple[str, tuple[str, ...]], ...]


class FigureJobs:
    """The jobs of figures, kept in one folder so that figures share them.

    Args:
        root: The folder.
        launcher: Hydra's overrides for a launcher. Without any, jobs run in this process.
    """

    def __init__(self, root: Path, launcher: Sequence[str]) -> None:
        self.root = root
        self.launcher = launcher
        self.failures = 0
        self._loaded: Loaded = {}
        self._unavailable: dict[str, str | None] = {}

    def finished(self, job: FigureJob) -> bool:
        config, _ = job.composed
        return is_finished(config, self.root / job.folder, self._loaded)

    def runnable(self, job: FigureJob) -> Job:
        config, choices = job.composed
        return Job(config, self.root / job.folder, choices, self._loaded)

    def unavailable(self, job: FigureJob) -> str | None:
        """Why the job's dataset cannot be had, if it cannot. Each is tried once."""
        config, choices = job.composed
        if "dataset" not in config:
            return None
        runnable = self.runnable(job)
        key = repr([runnable.takes_images, config["dataset"]])
        if key not in self._unavailable:
            self._unavailable[key] = None
            load = runnable.images if runnable.takes_images else runnable.data
            try:
                load()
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
            waiting = [job for job in jobs if not self.finished(job)]
            self._launch([job for job in waiting if not self.unavailable(job)])
        records = []
        missing = []
        with progress(name, len(jobs)) as advance:
            for job in jobs:
                if reason := self.unavailable(job):
                    missing.append(reason)
                elif self.finished(job) or (not self.launcher and self._run_here(name, job, swept)):
                    records.append((job, read_record(self.root / job.folder)))
                else:
                    missing.append(f"the job [{job.name}] failed.")
                    self.failures += 1
                advance()
        return records, list(dict.fromkeys(missing))

    def _run_here(self, figure: str, job: FigureJob, swept: Collection[str]) -> bool:
        """Whether the job finished. If not, its error has been printed."""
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
        for product in _products([job.overrides for job in jobs]):
            swept = [f"{key}={','.join(options)}" for key, options in product]
            where = f"hydra.sweep.dir={quoted(self.root)}"
            command = [sys.executable, "-m", "vfl_repro", "-m", *swept, *self.launcher, where]
            subprocess.run(command, check=False, env=os.environ | {"HYDRA_FULL_ERROR": "0"})


def _swept_keys(jobs: Sequence[FigureJob]) -> set[str]:
    """The keys whose values differ among the jobs."""
    overrides = [set(job.overrides) for job in jobs] or [set()]
    varying = set.union(*overrides) - set.intersection(*overrides)
    return {override.partition("=")[0] for override in varying}


def quoted(path: object) -> str:
    """A path as a value in Hydra's override grammar."""
    return "'" + str(path).replace("'", "\\'").replace("${", "\\${") + "'"


def _products(jobs: Sequence[Sequence[str]]) -> list[Product]:
    """Sweeps that together run exactly these jobs. Each job starts as a sweep of its own."""
    products = list(dict.fromkeys(map(_as_product, jobs)))
    keys = dict.fromkeys(key for product in products for key, _ in product)
    for key in keys:
        products = _merged_along(key, products)
    return products


def _as_product(overrides: Sequence[str]) -> Product:
    parts = [override.partition("=") for override in overrides]
    return tuple((key, (value,)) for key, _, value in parts)


def _merged_along(key: str, products: Sequence[Product]) -> list[Product]:
    """Join the products that agree on every key but `key`."""
    merged: dict[Product, list[str]] = {}
    for product in products:
        rest = _with_values(product, key, ())
        merged.setdefault(rest, []).extend(dict(product).get(key, ()))
    return [_with_values(rest, key, values) for rest, values in merged.items()]


def _with_values(product: Product, key: str, values: Sequence[str]) -> Product:
    return tuple((name, tuple(values) if name == key else old) for name, old in product)
