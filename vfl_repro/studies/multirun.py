"""Runs a sweep under any of Hydra's sweepers and launchers, and ends it with its comparison."""

import shlex
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from vfl_repro.analysis.formatting import show
from vfl_repro.errors import UserError
from vfl_repro.records.declaration import Declared
from vfl_repro.records.record import SUMMARY, Record, read_record
from vfl_repro.studies.command import Command
from vfl_repro.studies.messages import JobFailedError
from vfl_repro.studies.objective import check_objective, doubt_on, objectives, require_cost
from vfl_repro.studies.sweeps import LeftOut, with_preset, without

SEARCH_RESULT = "optimization_results.yaml"  # what Hydra's optimising sweepers write


def run_sweep(command: Command, job: Callable[..., Any]) -> None:
    """`job` takes a config, and as `swept` the keys that the sweep varies."""
    config, _ = command.compose([*command.overrides, "hydra.mode=MULTIRUN"])
    parser = OverridesParser.create(command.hydra.config_loader)
    typed = parser.parse_overrides(command.overrides)
    given = [str(item.input_line) for item in typed if not item.is_hydra_override()]
    overrides = parser.parse_overrides(
        with_preset(config.hydra.sweeper.get("params"), command.overrides)
    )
    left_out, metrics = _check_choices(command, overrides)
    # The basic sweeper stores these two in multirun.yaml, where a report finds what was planned.
    config.hydra.overrides.task = given
    with open_dict(config.hydra.runtime):
        config.hydra.runtime.left_out = left_out

    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=command.config_name)
    swept = {item.get_key_element() for item in overrides if item.is_sweep_override()}
    sweeper = Plugins.instance().instantiate_sweeper(
        hydra_context=HydraContext(command.hydra.config_loader, callbacks),
        task_function=partial(job, swept=swept),
        config=config,
    )
    jobs = _Jobs(sweeper, left_out)
    root = Path(config.hydra.sweep.dir)
    try:
        sweeper.sweep(arguments=given)
    except Exception:
        _print_comparison(jobs.records(), metrics, root)
        jobs.raise_if_all_failed()  # a search then fails to name its best, which is not the cause
        raise
    _print_comparison(jobs.records(), metrics, root)
    if "direction" in config.hydra.sweeper and (root / SEARCH_RESULT).is_file():
        print(f"\n{root / SEARCH_RESULT}:", (root / SEARCH_RESULT).read_text(), sep="\n", end="")
    callbacks.on_multirun_end(config=config, config_name=command.config_name)


def job_line(name: str, record: Record, config: dict[str, Any]) -> str:
    """The job's objective and main metrics."""
    results = []
    for metric in dict.fromkeys([*objectives(config), "verdict", *Declared.of(record).compared]):
        if doubt_on(record, metric):
            results.append(f"{metric} withheld")
        elif record.metrics.get(metric) is not None:
            results.append(f"{metric} {show(record.metrics[metric])}")
    return f"[{name}] {', '.join(results)}".rstrip()


def _check_choices(command: Command, overrides: list[Override]) -> tuple[LeftOut, list[str]]:
    """Compose a job for each choice of options, so that a mistake stops the sweep at once.

    Returns the keys that some choices lack, and the metrics that the jobs return.
    """
    options_in = partial(
        command.hydra.config_loader.get_group_options,
        config_name=command.config_name,
        overrides=command.overrides,
    )
    spellings = [_spellings(override) for override in overrides]
    is_choice = [item.is_sweep_override() and options_in(item.key_or_group) for item in overrides]
    tried = [
        each if choice else each[:1] for each, choice in zip(spellings, is_choice, strict=True)
    ]
    composed = []
    left_out = []
    metrics: list[str] = []
    for job in product(*tried):
        config, lacking = command.compose(job)
        composed.append((config, lacking))
        metrics += _checked_objectives(config)
        if lacking:
            options = [item for item, choice in zip(job, is_choice, strict=True) if choice]
            left_out.append({"options": options, "keys": lacking})
    command.check(composed)
    for rule in left_out:
        chosen = without(rule["options"], [rule])
        print(f"{' '.join(chosen)} has no {' or '.join(rule['keys'])}, and runs without.")
    return left_out, list(dict.fromkeys(metrics))


def _spellings(override: Override) -> list[str]:
    """Its values as a job's overrides. An interval's start stands for all of it."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    interval: Any = override.value()
    values = override.sweep_string_iterator() if override.is_discrete_sweep() else [interval.start]
    spellings = [f"{override.get_key_element()}={value}" for value in values]
    if not spellings:
        raise UserError(f"{override.input_line} has no values, so the sweep has no jobs.")
    return spellings


def _checked_objectives(config: DictConfig) -> Sequence[str]:
    plain: Any = OmegaConf.to_container(config, resolve=False)
    if isinstance(plain.get("objective"), str):
        plain["objective"] = config.objective  # which may be an interpolation
    check_objective(plain)
    if "direction" in config.hydra.sweeper:
        direction = config.hydra.sweeper.direction
        count = len(direction) if OmegaConf.is_list(direction) else 1
        if len(objectives(plain)) != count:
            raise UserError(
                "A search needs one metric for each hydra.sweeper.direction. Add objective=METRIC, "
                "or for several 'objective=[A,B]' 'hydra.sweeper.direction=[minimize,maximize]'."
            )
        # The sweeper's default is an enum, and a direction that a user gave is text.
        if isinstance(direction, Enum):
            require_cost(*objectives(plain))
    return objectives(plain)


class _Jobs:
    """Stands between a sweeper and its launcher.

    It takes from each job the keys that its options lack, and launches equal jobs only once.
    """

    def __init__(self, sweeper: Any, left_out: LeftOut) -> None:
        sweeper = getattr(sweeper, "sweeper", sweeper)  # a plugin wraps the one that does the work
        self._left_out = left_out
        self._returned: dict[tuple[str, ...], JobReturn] = {}
        self._launcher = sweeper.launcher
        # It would compose each job with all keys. `_check_choices` has done its work.
        sweeper.validate_batch_is_legal = lambda batch: None
        sweeper.launcher = self

    def launch(self, batch: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        jobs = [without(job, self._left_out) for job in batch]
        if new := [job for job in dict.fromkeys(jobs) if job not in self._returned]:
            returned = self._launcher.launch(new, initial_job_idx=len(self._returned))
            self._returned.update(zip(new, returned, strict=True))
        return [self._returned[job] for job in jobs]

    def records(self) -> list[Record]:
        """Those of this sweep's jobs. What a failed job's folder holds is older."""
        folders = []
        for job in self._returned.values():
            # Reading a failed job's `return_value` would raise it.
            if job.hydra_cfg and not isinstance(job._return_value, JobFailedError):
                folders.append(Path(job.hydra_cfg.hydra.runtime.output_dir))
        return [read_record(folder) for folder in folders if (folder / SUMMARY).exists()]

    def raise_if_all_failed(self) -> None:
        jobs = list(self._returned.values())
        if jobs and all(job.status is JobStatus.FAILED for job in jobs):
            raise jobs[0]._return_value from None


def _print_comparison(records: list[Record], metrics: list[str], root: Path) -> None:
    if not records:
        return
    from vfl_repro.analysis.console import print_comparison  # matplotlib is slow to import

    for study in dict.fromkeys(record.study for record in records):
        print_comparison([record for record in records if record.study == study], metrics)
    runs = shlex.quote(f"runs={root}")
    print(f"For plots and tables: vfl-repro study=report {runs}", flush=True)
