"""One wandb run per job, as a view of its record."""

import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from vfl_repro.errors import UserError
from vfl_repro.records.record import Record, plain
from vfl_repro.support.keys import names_run, names_setting
from vfl_repro.support.settings import Name, checked

MAX_TABLE_ROWS = 10_000
MAX_VALUE_LENGTH = 24
MAX_NAME_LENGTH = 128  # wandb's, for a run and for a group
MAX_TAG_LENGTH = 64  # wandb's
TABLES_OF_ROWS = ("cells", "examples", "images", "rows", "samples")


class Tracker:
    """Logs nothing. The base of `WandbTracker`, and what `logger=none` builds."""

    def attach(self, folder: Path, config: dict[str, Any], name: str, group: str | None) -> None:
        """Name the job. Nothing starts before its first row, so bad input costs nothing.

        `config` has dotted keys, and as `job` the name that its overrides give it.
        """

    def log(self, row: Mapping[str, Any]) -> None:
        """Log one round. `row["round"]` is the x-axis."""

    def start(self) -> None:
        """Call before long work, so that a missing login stops the job first."""

    def log_record(self, record: Record, public_data: bool = False) -> None:
        """Log the finished run's metrics, notes and tables, and of `public_data` its rows too."""

    def finish(self, failed: bool) -> None:
        """End the run. Without this, the process's next job would join it."""


class WandbTracker(Tracker):
    """One wandb run for each job.

    Only a failed start online is an error. Any other failure warns once and ends the logging.

    Args:
        mode: "offline" sends nothing, and "online" needs `wandb login`.
        project, entity: Where the run goes.
        private_rows: Whether to log rows, cells and recovered images of a user's own data too.
        tags: Those of each run.
        group: Replaces the group that the seeds of one setting share.
    """

    def __init__(
        self,
        mode: str = "offline",
        project: str = "vfl-repro",
        entity: str | None = None,
        private_rows: bool = False,
        tags: Sequence[str] = (),
        group: str | None = None,
    ) -> None:
        self.private_rows = checked("logger.private_rows", private_rows, bool)
        self.mode = checked("logger.mode", mode, Literal["offline", "online"])
        self.group = checked("logger.group", group, Name | None)
        tags = [str(tag) for tag in checked("logger.tags", tags, Sequence[Name])]
        if not all(0 < len(tag) <= MAX_TAG_LENGTH for tag in tags):
            raise UserError(f"Each of logger.tags must have 1 to {MAX_TAG_LENGTH} characters.")
        self._options: dict[str, Any] = {
            "project": str(checked("logger.project", project, Name)),
            "entity": checked("logger.entity", entity, Name | None),
            "tags": tags,
        }
        self._earlier: list[Path] = []
        self._run: Any = None
        self._broken = False
        self._cleanup = ExitStack()

    def attach(self, folder: Path, config: dict[str, Any], name: str, group: str | None) -> None:
        # A folder that is not named after the job may hold the runs of other work too, so each
        # ID starts with a mark of its job.
        mark = f"{zlib.crc32(config['job'].encode()):08x}"
        ids = "*" if folder.name == config["job"] else f"{mark}*"
        self._earlier = list(folder.glob(f"wandb/*run-*-{ids}"))
        self._options |= {
            "dir": folder,
            "id": mark + secrets.token_hex(5),
            "name": name[:MAX_NAME_LENGTH],
            "group": group if self.group is None else str(self.group)[:MAX_NAME_LENGTH],
            "job_type": config.get("study"),
            # wandb reads a dot as nesting, and `bandit` cannot both be "ets" and hold keys.
            "config": {key.replace(".", "/"): value for key, value in config.items()},
        }

    def log(self, row: Mapping[str, Any]) -> None:
        self._with_run(lambda run: run.log(dict(row)))

    def start(self) -> None:
        self._with_run(lambda run: None)

    def log_record(self, record: Record, public_data: bool = False) -> None:
        if not (public_data or self.private_rows):
            tables = {name: x for name, x in record.tables.items() if name not in TABLES_OF_ROWS}
            record = replace(record, tables=tables, images={})
        self._with_run(lambda run: self._log_record(run, record))

    def finish(self, failed: bool) -> None:
        run = self._run
        self._run = None
        with self._cleanup, self._warning_on_failure():
            if run is not None:
                run.finish(exit_code=int(failed))

    def _with_run(self, use: Callable[[Any], object]) -> None:
        if not self._broken:
            with self._warning_on_failure():
                if self._run is None:
                    self._start()
                use(self._run)

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            if not self._broken:
                cause = f"{type(error).__name__}: {error}"
                print(f"Warning: the job goes on without wandb ({cause}).", file=sys.stderr)
            self._broken = True

    def _start(self) -> None:
        self._cleanup.enter_context(wandb_environment(self.mode))
        import wandb

        offline = self.mode == "offline"
        settings = wandb.Settings(silent=offline, console="off", x_disable_stats=offline)
        try:
            self._run = wandb.init(
                mode="offline" if offline else "online",
                settings=settings,
                reinit="create_new",
                **self._options,
            )
        except wandb.Error as error:
            if offline:
                raise
            raise UserError(
                f"wandb did not start: {error} Run `wandb login`, or use logger.mode=offline."
            ) from error
        self._run.define_metric("*", step_metric="round")
        for folder in self._earlier:
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        """The run that this job left before it was redone."""
        import wandb

        run_id = folder.name.rpartition("-")[2]
        was_sent = not folder.name.startswith("offline") or any(folder.glob("*.synced"))
        shutil.rmtree(folder, ignore_errors=True)
        if was_sent and self.mode == "online":
            with suppress(wandb.Error, ValueError):
                wandb.Api().run(f"{self._run.entity}/{self._run.project}/{run_id}").delete()
                return
        if was_sent:
            print(f"Warning: this job replaces wandb's run {run_id}. Delete it.", file=sys.stderr)

    def _log_record(self, run: Any, record: Record) -> None:
        import wandb

        # The prefix keeps a run's `asr` apart from that of its last round.
        run.summary.update({f"result/{k}": v for k, v in plain(record.metrics).items()})
        run.summary["notes"] = record.notes
        media: dict[str, Any] = {f"images/{n}": wandb.Image(a) for n, a in record.images.items()}
        for name, table in record.tables.items():
            rows = plain(table.head(MAX_TABLE_ROWS).to_numpy(dtype=object))
            key = f"tables/{name}"
            media[key] = wandb.Table(columns=list(table), data=rows, allow_mixed_types=True)
            if self.mode == "offline":
                # Unbound, it would also become an artifact, staged outside the run's folder.
                media[key].bind_to_run(run, key, "summary")
        if media:
            run.log(media)


def run_name(overrides: Sequence[str], swept: Collection[str] | None = None) -> str:
    """A job's values of the keys that its sweep varies; outside a sweep, all that it overrides."""
    given = dict(item.lstrip("+~").partition("=")[::2] for item in overrides)
    varied = {key.lstrip("+~") for key in swept or ()} & given.keys()
    shown = [key for key in given if (key in varied if varied else names_run(key))]
    return " ".join(f"{key}={shortened(given[key])}" for key in shown) or "defaults"


def setting_name(overrides: Sequence[str], checksum: str) -> str:
    """The overrides but for the seeds, then the settings' `checksum`, which tells any two apart.

    It does not depend on what a sweep varies, so seeds that are added later join their group.
    """
    named = [item for item in overrides if names_setting(item) and not item.startswith("study=")]
    ending = f" ({checksum[:6]})"
    return run_name(sorted(named))[: MAX_NAME_LENGTH - len(ending)] + ending


def shortened(value: str) -> str:
    """A path's last part, and at most the end of any other long value."""
    name = value.strip("'\"").rstrip("/").rpartition("/")[2]
    return name if len(name) <= MAX_VALUE_LENGTH else f"…{name[1 - MAX_VALUE_LENGTH :]}"


@contextmanager
def wandb_environment(mode: str) -> Iterator[None]:
    """Only the environment stops wandb's telemetry; `wandb.init(mode="offline")` does not."""
    values = {"WANDB_MODE": mode, "WANDB_ERROR_REPORTING": "false"}
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
