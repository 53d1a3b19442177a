"""The `vfl-repro` command. A user's mistake ends in one message, never in a traceback."""

import atexit
import gc
import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from vfl_repro.errors import UserError
from vfl_repro.studies.command import Command, opened
from vfl_repro.studies.configs import CONF, group_choices, resolve
from vfl_repro.studies.help import help_text
from vfl_repro.studies.messages import JobFailedError, NoObjectiveError, UnmetError, explain

WANTS_TRACEBACK = os.environ.get("HYDRA_FULL_ERROR") == "1"
KEPT = "Finished jobs, weights, outcomes and checkpoints are kept."
UNMET = 3  # the exit status of an audit that misses a requirement

# The jobs of one process share their data.
_loaded: dict[str, Any] = {}


def job(config: DictConfig, swept: Collection[str] = ()) -> float | list[float] | None:
    """What Hydra runs for each job, here or in a launcher's worker. It returns the objective."""
    # Read when torch loads. Spinning threads crawl once another program takes a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    _print_any_text()
    settings = HydraConfig.get()
    if settings.mode == RunMode.MULTIRUN:
        return _job_of_sweep(config, settings, swept)
    try:
        return _single_job(resolve(config), settings)
    except Exception as error:
        if (message := explain(error)) and not WANTS_TRACEBACK:
            sys.exit(f"Error: {message}")  # before Hydra adds a line of its own
        raise


def _single_job(config: dict[str, Any], settings: Any) -> float | list[float] | None:
    from vfl_repro.studies.objective import objective_of
    from vfl_repro.studies.runner import run_job

    folder = Path(settings.runtime.output_dir)
    record = run_job(config, folder, group_choices(settings), _typed(settings), loaded=_loaded)
    if record is None:
        return None
    from vfl_repro.analysis.console import print_result  # a mistake needs no matplotlib

    print_result(record, folder)
    _enforce(record.details.get("gate", []), in_sweep=False)
    return objective_of(record, config)


def _job_of_sweep(
    given: DictConfig, settings: Any, swept: Collection[str]
) -> float | list[float] | None:
    """It tells of a failure at once, which Hydra would keep to itself until the sweep's end."""
    from vfl_repro.studies.objective import objective_of

    name = " ".join(_typed(settings))
    try:
        config = resolve(given)
        record = _run_or_reuse(config, settings, swept)
    except Exception as error:
        cause = explain(error) or traceback.format_exc()
        print(f"Error in job [{name}]: {cause}", file=sys.stderr, flush=True)
        raise JobFailedError(f"[{name}]: {cause}") from None
    if record is None:
        return None
    _enforce(record.details.get("gate", []), in_sweep=True)
    try:
        return objective_of(record, config)
    except UserError as error:
        print(f"Error in job [{name}]: {error}", file=sys.stderr, flush=True)
        raise NoObjectiveError(f"[{name}]: {error}") from None


def _run_or_reuse(config: dict[str, Any], settings: Any, swept: Collection[str]) -> Any:
    """Print the job's line, and return its record. A tool has neither."""
    from vfl_repro.records.record import read_record
    from vfl_repro.records.tracking import run_name
    from vfl_repro.studies.multirun import job_line
    from vfl_repro.studies.runner import Sweep, keep_record, reasons_to_redo, run_job

    folder = Path(settings.runtime.output_dir)
    overrides = _typed(settings)
    name = run_name(overrides, swept)
    reasons = reasons_to_redo(config, folder, _loaded, overrides)
    if reasons == []:
        keep_record(config, folder)
        finished = read_record(folder)
        print(f"Already finished: {job_line(name, finished, config)}", flush=True)
        return finished
    if reasons:
        print(f"Redoing {folder}: {'; '.join(reasons)}.", flush=True)
    sweep = Sweep(Path(settings.sweep.dir).resolve().name, swept, _threads_per_job(settings))
    choices = group_choices(settings)
    record = run_job(config, folder, choices, overrides, sweep=sweep, loaded=_loaded)
    if record is not None:
        print(job_line(name, record, config), flush=True)
    return record


def _typed(settings: Any) -> Any:
    """The job's overrides, so that a command made of them runs: an escaped ${ stays escaped."""
    return OmegaConf.to_container(settings.overrides.task, resolve=False)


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


def _obey() -> None:
    """Do what the command line says."""
    if "--version" in sys.argv:
        print(f"vfl-repro {metadata.version('vfl-repro')}")
        return
    arguments = get_args_parser().parse_intermixed_args()
    if arguments.shell_completion:
        sys.argv += _config_dir_in(os.environ.get("COMP_LINE", ""))
    elif arguments.help or not (arguments.info or arguments.hydra_help):
        with opened(arguments) as command:
            if arguments.help:
                print(help_text(command))
                return
            if not arguments.cfg:
                _run(command, arguments.multirun)
                return
            command.check([command.compose(command.overrides)])
            shown = (arguments.cfg, arguments.package, arguments.resolve)
            command.hydra.show_cfg(command.config_name, command.overrides, *shown)
            return
    hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(job)()


def _run(command: Command, multirun: bool) -> None:
    config, lacking = command.compose(command.overrides)
    if multirun or config.hydra.mode == RunMode.MULTIRUN:
        from vfl_repro.studies.multirun import run_sweep

        run_sweep(command, job)
        return
    overrides = OverridesParser.create().parse_overrides(command.overrides)
    if not any(override.is_sweep_override() for override in overrides):  # Hydra asks for -m then
        command.check([(config, lacking)])
    command.hydra.run(command.config_name, job, command.overrides)


def _config_dir_in(line: str) -> list[str]:
    """Hydra's tab completion would overlook the options in a line's --config-dir."""
    found = re.search(r" (?:--config-dir|-cd)[ =](\S+) ", line)
    folder = Path(found[1]).expanduser() if found else None
    return [f"--config-dir={folder}"] if folder and folder.is_dir() else []


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra hand its exceptions on to us
    _print_any_text()
    signal.signal(signal.SIGTERM, _terminated)
    atexit.register(gc.freeze)  # a last collection of all that torch loaded takes over a second
    try:
        _obey()
    except NoObjectiveError as error:
        sys.exit(
            f"Error: the sweep has jobs without an objective, the first being {error}\n"
            "With hydra.sweeper.max_failure_rate=1, an Optuna search goes on past such jobs."
        )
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
