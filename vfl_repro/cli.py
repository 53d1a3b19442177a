"""The `vfl-repro` command. A user's mistake ends in one message, never in a traceback."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from vfl_repro.studies.configs import CONF, default_help, group_choices, resolve
from vfl_repro.studies.messages import explain
from vfl_repro.studies.sweeps import swept_keys

WANTS_TRACEBACK = os.environ.get("HYDRA_FULL_ERROR") == "1"
KEPT = "Finished jobs, weights, outcomes and checkpoints are kept."
UNMET = 3  # the exit status of an audit that misses a requirement

# The jobs of one process share their data.
_loaded: dict[str, Any] = {}


class JobFailedError(Exception):
    """A job of a sweep failed and has already said why."""


class UnmetError(Exception):
    """A job of a sweep missed a requirement and has already said which."""


def job(config: DictConfig) -> None:
    """What Hydra runs for each job, in this process or in a launcher's worker."""
    # Read when torch loads. Spinning threads crawl once another program takes a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    _print_any_text()
    settings = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    sweep = settings.mode == RunMode.MULTIRUN
    try:
        record = _run_or_reuse(resolve(config), folder, settings, in_sweep=sweep)
    except Exception as error:
        message = explain(error)
        if not sweep:
            if message and not WANTS_TRACEBACK:
                sys.exit(f"Error: {message}")  # before Hydra adds a line of its own
            raise
        # Hydra would keep the failure to itself until the whole sweep has run.
        cause = message or traceback.format_exc()
        name = " ".join(settings.overrides.task)
        print(f"Error in job [{name}]: {cause}", file=sys.stderr, flush=True)
        raise JobFailedError(f"[{name}]: {cause}") from None
    if record is not None:
        from vfl_repro.analysis.console import print_result  # finished jobs need no matplotlib

        print_result(record, folder)
        _enforce(record.details.get("gate", []), in_sweep=sweep)


def _run_or_reuse(config: dict[str, Any], folder: Path, settings: Any, in_sweep: bool) -> Any:
    """The job's record, if there is one to show."""
    from vfl_repro.records.record import read_record
    from vfl_repro.studies.runner import Sweep, keep_record, reasons_to_redo, run_job

    sweep = None
    if in_sweep:
        reasons = reasons_to_redo(config, folder, _loaded, settings.overrides.task)
        if reasons == []:
            keep_record(config, folder)
            print(f"Already finished: {folder}", flush=True)
            return read_record(folder) if config.get("require") else None
        if reasons:
            print(f"Redoing {folder}: {'; '.join(reasons)}.", flush=True)
        root = Path(settings.sweep.dir)
        sweep = Sweep(root.name, swept_keys(root), _threads_per_job(settings))
    choices = group_choices(settings)
    # As they were typed, so that a command made of them runs: an escaped ${ stays escaped.
    typed: Any = OmegaConf.to_container(settings.overrides.task, resolve=False)
    return run_job(config, folder, choices, typed, sweep=sweep, loaded=_loaded)


def _enforce(verdicts: list[dict[str, Any]], in_sweep: bool) -> None:
    if misses := [verdict["text"] for verdict in verdicts if not verdict["passed"]]:
        print(*(f"Requirement not met: {text}" for text in misses), sep="\n", file=sys.stderr)
        if in_sweep:
            raise UnmetError
        sys.exit(UNMET)


def _threads_per_job(settings: Any) -> int | None:
    """A job's share of the cores under a parallel launcher."""
    from joblib import cpu_count, effective_n_jobs

    launcher = settings.launcher
    if "n_jobs" in launcher:
        return max(1, cpu_count() // effective_n_jobs(launcher.n_jobs))
    return (launcher.cpus_per_task or 1) if "cpus_per_task" in launcher else None


def _print_any_text() -> None:
    """A console whose encoding lacks β shows its escape instead."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _terminated(number: int, _: object) -> None:
    os.write(2, f"Terminated. {KEPT}\n".encode())
    sys.exit(128 + number)


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra hand its exceptions on to us
    _print_any_text()
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(default_help())
        return
    signal.signal(signal.SIGTERM, _terminated)
    atexit.register(gc.freeze)  # a last collection of all that torch loaded takes over a second
    try:
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(job)()
    except UnmetError:
        print("The sweep has jobs that miss a requirement.", file=sys.stderr)
        sys.exit(UNMET)
    except JobFailedError as error:
        sys.exit(
            f"Error: the sweep has failed jobs, the first being {error}\n"
            "Run it again with the same hydra.sweep.dir to redo only those."
        )
    except Exception as error:
        if WANTS_TRACEBACK or not (message := explain(error)):
            raise
        if getattr(error, "filename", None):  # Hydra makes the output folder before any job starts
            message += " To write elsewhere, set hydra.run.dir or, in a sweep, hydra.sweep.dir."
        sys.exit(f"Error: {message}")
    except KeyboardInterrupt:
        print(f"Interrupted. {KEPT}", file=sys.stderr)
        sys.exit(130)
