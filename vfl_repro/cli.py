"""The `vfl-repro` command. A user's mistake ends in one message, never in a traceback."""

import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.studies.runner.configs import CONF, group_choices, resolve
from vfl_repro.support.allocator import keep_freed_memory

MISTAKES = (UserError, HydraException, OmegaConfBaseException, OSError)
WANTS_TRACEBACK = os.environ.get("HYDRA_FULL_ERROR") == "1"


class JobFailedError(Exception):
    """A job of a sweep failed and has already said why."""


def job(config: DictConfig) -> None:
    """What Hydra runs for each job, in this process or in a launcher's worker."""
    # Read when torch loads. Spinning threads crawl once another program takes a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from vfl_repro.analysis.console import print_result
    from vfl_repro.studies.runner.run import is_finished, run_job

    keep_freed_memory()
    settings = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    sweep = Path(settings.sweep.dir).name if settings.mode == RunMode.MULTIRUN else None
    try:
        resolved = resolve(config)
        if sweep and is_finished(resolved, folder):
            print(f"Already finished: {folder}", flush=True)
            return
        choices, threads = group_choices(settings), _threads_per_job(settings) if sweep else None
        record = run_job(resolved, folder, choices, settings.overrides.task, sweep, threads)
    except Exception as error:
        if not sweep:
            if isinstance(error, MISTAKES) and not WANTS_TRACEBACK:
                sys.exit(f"Error: {_explain(error)}")  # before Hydra adds a line of its own
            raise
        # Hydra would keep the failure to itself until the whole sweep has run.
        cause = _explain(error) if isinstance(error, MISTAKES) else traceback.format_exc()
        name = " ".join(settings.overrides.task)
        print(f"Error in job [{name}]: {cause}", file=sys.stderr, flush=True)
        raise JobFailedError(f"[{name}]: {cause}") from None
    if record is not None:
        print_result(record, folder)


def _threads_per_job(settings: Any) -> int | None:
    """A job's share of the cores under a parallel launcher."""
    from joblib import cpu_count, effective_n_jobs

    launcher = settings.launcher
    if "n_jobs" in launcher:
        return max(1, cpu_count() // effective_n_jobs(launcher.n_jobs))
    return (launcher.cpus_per_task or 1) if "cpus_per_task" in launcher else None


def _explain(error: BaseException) -> str:
    text = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        options = [option for option in error.options if option]
        hint = did_you_mean(name, options)
        return f"{group}={name} is not known. Use one of: {', '.join(options)}.{hint}"
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the argument {error.override!r}. Write KEY=VALUE, and put a value with "
            "commas, brackets or other symbols in inner quotes: \"KEY='VALUE'\"."
        )
    if unknown := re.match(r"Could not override '([^']+)'", text):
        return (
            f"{unknown[1]} is not a setting of this study. `--cfg job` after your other arguments "
            f"lists the settings, and +{unknown[1]}=VALUE adds a new one."
        )
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: {error.filename}. Check the path and its permissions."
    return text.partition("\n\nConfig search path")[0]


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra hand its exceptions on to us
    try:
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(job)()
    except JobFailedError as error:
        sys.exit(
            f"Error: the sweep has failed jobs, the first being {error}\n"
            "Run it again with the same hydra.sweep.dir to redo only those."
        )
    except MISTAKES as error:
        if WANTS_TRACEBACK:
            raise
        sys.exit(f"Error: {_explain(error)}")
    except KeyboardInterrupt:
        print("Interrupted. Finished jobs, weights and outcomes are kept.", file=sys.stderr)
        sys.exit(130)
