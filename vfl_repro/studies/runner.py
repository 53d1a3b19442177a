"""Runs one job: calls its study, writes the record, and only then the report and the wandb run."""

import importlib
import logging
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from vfl_repro.errors import UserError, require_choice, require_flag, require_int
from vfl_repro.records.record import (
    FAILED,
    REPORT,
    SUMMARY,
    Record,
    plain,
    read_record,
    write_record,
)
from vfl_repro.records.tracking import Tracker, run_name
from vfl_repro.records.upgrade import with_added_keys
from vfl_repro.studies.identity import REASONS, changes, identity_of
from vfl_repro.studies.job import Job, Loaded, instantiate
from vfl_repro.studies.messages import explain
from vfl_repro.studies.sweeps import RECORDED
from vfl_repro.support.files import missing_outputs, write_text

STUDIES = (*RECORDED, "paper", "report", "dashboard")

log = logging.getLogger(__name__)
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
    swept: Collection[str] | None = None,
) -> Record | None:
    """Run the study that `config` names. Studies that only read records return None."""
    started = time.perf_counter()
    study = require_choice("study", config.get("study"), STUDIES)
    if study != "audit" and "require" in config:
        raise UserError(f"study={study} checks no requirement. Use require with study=audit.")
    config = with_added_keys(config)
    with ExitStack() as stack:
        if study in RECORDED:
            stack.enter_context(marked_unfinished(folder))
        config["seed"] = require_int("seed", config["seed"], 0, 2**32)
        plots = require_flag("plots", config.get("plots", True))
        threads = default_threads
        if config["threads"] is not None:
            threads = require_int("threads", config["threads"], 1, 4096)
        tracker: Tracker = instantiate("logger", config["logger"])
        tracker.attach(folder, config, name=run_name(overrides, swept), group=sweep)
        stack.push(lambda failure, *_: _view("wandb run", tracker.finish, failure is not None))
        identity = identity_of(config) if study in RECORDED else {}
        loaded = {} if loaded is None else loaded
        job = Job(config, folder, tracker, choices, loaded, identity, overrides=overrides)
        with _thread_limit(threads):
            record: Record | None = importlib.import_module(f"vfl_repro.studies.{study}").run(job)
        if record is None:
            return None
        record.config = config
        record.choices = dict(choices)
        record.overrides = [item.partition("=")[0].lstrip("+~") for item in overrides]
        record.identity = identity | job.data_identity()
        record.metrics = plain(record.metrics)
        record.seconds = round(time.perf_counter() - started, 3)
        write_record(folder, record)
        (folder / FAILED).unlink(missing_ok=True)
        for tidy_up in job.after_record:
            tidy_up()
        _view("report", _write_report, folder, record, plots)
        _view("wandb run", tracker.log_record, record, job.has_public_data)
    return record


def _view(name: str, make: Callable[..., None], *arguments: Any) -> None:
    """A view of the record may fail without failing the run."""
    try:
        make(*arguments)
    except Exception as error:
        log.warning("The %s is not complete. %s", name, explain(error) or repr(error))


def _write_report(folder: Path, record: Record, plots: bool) -> None:
    from vfl_repro.analysis.report import run_report

    write_text(folder / REPORT, run_report(record, plots))


@contextmanager
def marked_unfinished(folder: Path) -> Iterator[None]:
    """Until the mark is removed, an older record in `folder` does not pass for this job's."""
    write_text(folder / FAILED, "It is still running, or was stopped.\n")
    try:
        yield
    except Exception as error:
        with suppress(OSError):
            write_text(folder / FAILED, f"{explain(error) or repr(error)}\n")
        raise


def reasons_to_redo(
    config: dict[str, Any], folder: Path, loaded: Loaded | None = None
) -> list[str] | None:
    """Why the record in `folder` is not this job's: empty if it is, None if there is none."""
    if not (folder / SUMMARY).exists():
        return None
    try:
        record = read_record(folder)
    except UserError:
        return ["its record is damaged"]
    stored = dict(record.identity)
    data = stored.pop("data", None)
    if reasons := changes(stored, identity_of(config)):
        return reasons
    if record.metrics.get("out_of_time"):
        return ["its time budget ran out"]
    if reasons := missing_outputs(config, record.details, folder):
        return reasons
    job = Job(config, folder, Tracker(), {}, {} if loaded is None else loaded)
    try:
        if job.data_identity().get("data") != data:
            return [REASONS["data"]]
    except UserError:
        return ["its data cannot be read"]
    return []


def keep_record(config: dict[str, Any], folder: Path) -> None:
    """Tidy a job that was stopped right after its record, or whose failed edit has been undone."""
    (folder / FAILED).unlink(missing_ok=True)
    if not (folder / REPORT).exists():
        _view("report", _write_report, folder, read_record(folder), config.get("plots", True))


def is_finished(config: dict[str, Any], folder: Path, loaded: Loaded | None = None) -> bool:
    """Whether the record in `folder` is this job's. If so, it is kept."""
    if finished := reasons_to_redo(config, folder, loaded) == []:
        keep_record(config, folder)
    return finished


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
