"""Runs one job: calls its study, then writes the record, the report and the wandb run."""

import importlib
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from vfl_repro.errors import UserError, require_choice, require_flag, require_int
from vfl_repro.records.record import SUMMARY, Record, plain, read_record, write_record
from vfl_repro.records.tracking import Tracker
from vfl_repro.studies.runner.job import Job, Loaded, instantiate

STUDIES = ("evasion", "simulation", "leakage", "paper", "report", "dashboard")
# These keys cannot change what a job finds.
INCIDENTAL = ("logger", "threads", "plots")

# Hydra logs a failed import as an error before it raises; we report it once.
logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)


def run_job(
    config: dict[str, Any],
    folder: Path,
    choices: Mapping[str, str],
    overrides: Sequence[str],
    sweep: str | None = None,
    default_threads: int | None = None,
    loaded: Loaded | None = None,
) -> Record | None:
    """Run the study that `config` names. Studies that only read records return None."""
    started = time.perf_counter()
    study = require_choice("study", config.get("study"), STUDIES)
    config["seed"] = require_int("seed", config["seed"], 0, 2**32)
    plots = require_flag("plots", config.get("plots", True))
    threads = default_threads
    if config["threads"] is not None:
        threads = require_int("threads", config["threads"], 1, 4096)
    tracker: Tracker = instantiate("logger", config["logger"])
    tracker.attach(folder, config, name=folder.name, group=sweep)
    failed = True
    try:
        with _thread_limit(threads):
            job = Job(config, folder, tracker, choices, {} if loaded is None else loaded)
            record: Record | None = importlib.import_module(f"vfl_repro.studies.{study}").run(job)
        if record is not None:
            from vfl_repro.analysis.report import run_report

            record.config, record.choices = config, dict(choices)
            record.overrides = [item.partition("=")[0].lstrip("+~") for item in overrides]
            record.metrics = plain(record.metrics)
            record.seconds = round(time.perf_counter() - started, 3)
            tracker.log_record(record)
            write_record(folder, record, run_report(record, plots))
        failed = False
    finally:
        tracker.finish(failed)
    return record


def is_finished(config: dict[str, Any], folder: Path) -> bool:
    """Whether `folder` holds a whole record of this config that is newer than its input files."""
    try:
        stored = read_record(folder).config
    except UserError:
        return False
    inputs = (config.get("dataset", {}).get("path"), config.get("model", {}).get("weights"))
    paths = [Path(str(path)).expanduser() for path in inputs if path]
    written = (folder / SUMMARY).stat().st_mtime
    if any(path.exists() and path.stat().st_mtime > written for path in paths):
        return False
    return essential(stored) == essential(config)


def essential(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in INCIDENTAL}


@contextmanager
def _thread_limit(count: int | None) -> Iterator[None]:
    if count is None:
        yield
        return
    # Libraries read these when they load, which for torch is usually still to come.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(count)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)
    with threadpool_limits(count):
        yield
