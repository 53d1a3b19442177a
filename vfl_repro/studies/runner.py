"""Runs one job, and tells whether a finished one must be run again."""

import importlib
import logging
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from threadpoolctl import threadpool_limits

from vfl_repro.errors import UserError
from vfl_repro.finish import finish, make_view, write_report
from vfl_repro.records.record import FAILED, REPORT, SUMMARY, Record, package_versions, read_record
from vfl_repro.records.tracking import Tracker, run_name, setting_name
from vfl_repro.records.upgrade import upgrade_config
from vfl_repro.studies.identity import REASONS, UNKNOWN, changes, identity_of, users_parts
from vfl_repro.studies.job import Job, Loaded, instantiate
from vfl_repro.studies.messages import explain
from vfl_repro.studies.objective import check_objective
from vfl_repro.studies.probes import JobProbes
from vfl_repro.studies.sweeps import TOOLS, job_folder
from vfl_repro.support import cache, reads
from vfl_repro.support.files import missing_outputs, write_text
from vfl_repro.support.keys import flatten, names_setting
from vfl_repro.support.probes import checked
from vfl_repro.support.settings import Seed, Settings

# Hydra logs a failed import as an error before it raises; we report it once.
logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)


@dataclass
class _CommonKeys(Settings):
    seed: Seed
    threads: Annotated[int, Field(ge=1, le=4096)] | None
    plots: bool


@dataclass(frozen=True)
class Sweep:
    """A job's sweep: its `name`, the `keys` that it varies, and each job's share of the cores."""

    name: str
    keys: Collection[str] = ()
    threads: int | None = None
    launched_by_hydra: bool = True


def run_job(
    config: dict[str, Any],
    folder: Path,
    choices: Mapping[str, str],
    overrides: Sequence[str],
    *,
    sweep: Sweep | None = None,
    loaded: Loaded | None = None,
) -> Record | None:
    """Run the study that `config` names. The tools, which only read records, return None."""
    config = upgrade_config(config, overrides)
    job = Job(config, folder, choices, loaded={} if loaded is None else loaded, overrides=overrides)
    if config.get("study") in TOOLS:
        check_objective(config)
        if "require" in config:
            raise UserError(
                f"study={config['study']} checks no requirement. Use require with study=audit."
            )
        importlib.import_module(f"vfl_repro.studies.{config['study']}").run(job)
        return None
    with marked_unfinished(folder):
        return _run_study(job, sweep)


def _run_study(job: Job, sweep: Sweep | None) -> Record:
    started = time.monotonic()
    config = job.config
    common = _CommonKeys(config["seed"], config["threads"], config.get("plots", True))
    config["seed"] = common.seed
    check_objective(config)
    tracker: Tracker = instantiate("logger", config["logger"])
    identity = identity_of(config)
    _attach(tracker, job, sweep, identity)
    with ExitStack() as stack:
        stack.push(
            lambda failure, *_: make_view("wandb run", lambda: tracker.finish(failure is not None))
        )
        stack.enter_context(_thread_limit(common.threads or (sweep.threads if sweep else None)))
        context = job.context(tracker)
        context.started = started
        context.plots = common.plots
        context.in_sweep = bool(sweep and sweep.launched_by_hydra)
        context.identity = identity
        with _watching(job):
            job.check()
            study = job.study()
            probes = JobProbes(job)
            subject = probes.subject
            context.identity |= job.data_identity()
            found = probes.found()
        # Another release of a library may round differently, and a resumed run must not.
        key = cache.digest(context.identity, package_versions())
        if found:
            key = checked(key, lambda: found) or key
        context.checkpoint_path = cache.entry("checkpoints", key)
        if None in found.values():
            stack.enter_context(_watching(job))
        if study.takes_images and found:
            from vfl_repro.support.fingerprint import behaving_as

            trained = [found.get(group, "") for group in ("model", "defense")]
            stack.enter_context(behaving_as(None if None in trained else cache.digest(trained)))
        record = study.run(subject, context)
        if found:
            record.details |= {"probes": found, "reads": reads.so_far()}
        return finish(record, study, subject, context)


def _attach(tracker: Tracker, job: Job, sweep: Sweep | None, identity: Mapping[str, str]) -> None:
    """The logged config has the chosen options, and the `setting` that a job's seeds share."""
    config = flatten(job.config)
    shared = {key: value for key, value in config.items() if names_setting(key)}
    versions = {
        part: UNKNOWN if digest.startswith(UNKNOWN) else digest
        for part, digest in identity.items()
        if part not in REASONS  # which leaves the user's code and files
    }
    setting = setting_name(job.overrides, cache.digest(sorted(shared.items()), versions))
    about = {
        "study": job.declaration.name,
        "setting": setting,
        "sweep": sweep and sweep.name,
        "job": job_folder(job.overrides),
    }
    name = run_name(job.overrides, sweep.keys if sweep else None)
    tracker.attach(job.folder, {**job.choices, **config, **about}, name=name, group=setting)


def _watching(job: Job) -> AbstractContextManager[None]:
    """A module may read a file only once, so the jobs of one process share what was read."""
    if not users_parts(job.config):
        return nullcontext()
    return reads.watching(job.loaded.setdefault("reads", set()))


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
    config: dict[str, Any],
    folder: Path,
    loaded: Loaded | None = None,
    overrides: Sequence[str] = (),
) -> list[str] | None:
    """Why the record in `folder` is not this job's: empty if it is, None if there is none."""
    if not (folder / SUMMARY).exists():
        return None
    try:
        record = read_record(folder)
    except UserError:
        return ["its record is damaged"]
    config = upgrade_config(config, overrides)
    stored = dict(record.identity)
    data = stored.pop("data", None)
    if reasons := changes(stored, identity_of(config)):
        return reasons
    if record.metrics.get("out_of_time"):
        return ["its time budget ran out"]
    if reasons := missing_outputs(config, record.details, folder):
        return reasons
    if config.get("require") and users_parts(config):
        return ["a gate reuses no result that rests on your code"]
    job = Job(config, folder, loaded={} if loaded is None else loaded)
    with _watching(job):
        try:
            if job.data_identity().get("data") != data:
                return [REASONS["data"]]
        except UserError:
            return ["its data cannot be read"]
        reasons = [
            f"its {part} behaves differently"
            for part, found in JobProbes(job).found().items()
            if found != record.details.get("probes", {}).get(part, "")
        ]
    return reasons or [f"{name} changed" for name in reads.changed(record.details.get("reads", {}))]


def keep_record(config: dict[str, Any], folder: Path) -> None:
    """Tidy a job that was stopped right after its record, or whose failed edit has been undone."""
    (folder / FAILED).unlink(missing_ok=True)
    if not (folder / REPORT).exists():
        write_report(folder, read_record(folder), config.get("plots", True))


def is_finished(config: dict[str, Any], folder: Path, loaded: Loaded | None = None) -> bool:
    """Whether the record in `folder` is this job's. If so, it is kept."""
    finished = reasons_to_redo(config, folder, loaded) == []
    if finished:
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
