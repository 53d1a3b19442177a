"""One wandb run per job, as a view of its record."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from vfl_repro.errors import UserError, require_choice
from vfl_repro.records.record import Record, plain

MAX_TABLE_ROWS = 10_000


class Tracker:
    """Logs nothing. The base of `WandbTracker`, and what `logger=none` builds."""

    def attach(self, folder: Path, config: dict[str, Any], name: str, group: str | None) -> None:
        """Name the job. Nothing starts before its first row, so bad input costs nothing."""

    def log(self, row: Mapping[str, Any]) -> None:
        """Log one round. `row["round"]` is the x-axis."""

    def lightning_logger(self) -> Any:
        """The `logger` argument of a Lightning trainer."""
        return False

    def log_record(self, record: Record) -> None:
        """Log the finished run's metrics, notes, tables and images."""

    def finish(self, failed: bool) -> None:
        """End the run. Without this, the process's next job would join it."""


class WandbTracker(Tracker):
    def __init__(
        self, mode: str = "offline", project: str = "vfl-repro", entity: str | None = None
    ) -> None:
        self.mode = require_choice("logger.mode", mode, ("offline", "online"))
        self._options: dict[str, Any] = {"project": str(project), "entity": entity}
        self._run: Any = None
        self._cleanup = ExitStack()

    def attach(self, folder: Path, config: dict[str, Any], name: str, group: str | None) -> None:
        self._options |= {"dir": folder, "config": config, "name": name[:128], "group": group}
        self._options["job_type"] = config.get("study")

    @property
    def run(self) -> Any:
        if self._run is None:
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
                raise UserError(
                    f"wandb did not start: {error} Run `wandb login`, or use logger.mode=offline."
                ) from error
            self._run.define_metric("*", step_metric="round")
        return self._run

    def log(self, row: Mapping[str, Any]) -> None:
        self.run.log(dict(row))

    def lightning_logger(self) -> Any:
        from pytorch_lightning.loggers import WandbLogger

        return WandbLogger(experiment=self.run)

    def log_record(self, record: Record) -> None:
        run = self.run
        import wandb

        media: dict[str, Any] = {
            f"tables/{name}": wandb.Table(
                columns=list(table), data=plain(table.head(MAX_TABLE_ROWS).to_numpy(dtype=object))
            )
            for name, table in record.tables.items()
        }
        media |= {f"images/{name}": wandb.Image(image) for name, image in record.images.items()}
        if media:
            run.log(media)
        # The prefix keeps a run's `asr` apart from that of its last round.
        run.summary.update({f"result/{k}": v for k, v in plain(record.metrics).items()})
        run.summary["notes"] = record.notes

    def finish(self, failed: bool) -> None:
        with self._cleanup:
            if self._run is not None:
                self._run.finish(exit_code=int(failed))
                self._run = None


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
