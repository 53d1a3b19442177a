"""The end of every run: its record is stamped and written, and only then are its views made."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vfl_repro.errors import UserError
from vfl_repro.records.declaration import Context, Declared, Study, built_in_studies
from vfl_repro.records.record import FAILED, REPORT, Record, plain, write_record
from vfl_repro.support import cache
from vfl_repro.support.files import write_text

log = logging.getLogger(__name__)


def finish(record: Record, study: Study, subject: Any, context: Context) -> Record:
    """`subject` is None for a study without one. Nothing is written without a `context.folder`."""
    if not isinstance(record, Record):
        raise UserError(f"The `run` of the study {study.name} must return a Record.")
    record.study = study.name
    record.metrics = plain(record.metrics)
    record.config = context.config
    record.choices = dict(context.choices)
    record.overrides = [item.partition("=")[0].lstrip("+~") for item in context.overrides]
    record.identity = context.identity
    record.seconds = round(time.monotonic() - context.started, 3)
    record.date = datetime.now(UTC).isoformat(timespec="seconds")
    schema = None if subject is None else subject.schema
    if schema is not None:
        record.details["schema"] = schema.to_data()
    if subject is not None:
        record.data_checksum = subject.checksum
        record.device = str(subject.device)
    if study.name not in built_in_studies():
        record.details["declared"] = Declared(study.metrics, study.curves).stored()
    if context.folder is None:
        return record

    write_record(context.folder, record)
    if schema is not None:
        schema.write(context.folder / "schema.yaml")
    (context.folder / FAILED).unlink(missing_ok=True)
    if context.checkpoint_path:
        cache.discard(context.checkpoint_path)
    write_report(context.folder, record, context.plots)
    make_view("wandb run", lambda: context.tracker.log_record(record, context.public_data))
    return record


def write_report(folder: Path, record: Record, plots: bool) -> None:
    def write() -> None:
        from vfl_repro.analysis.report import run_report  # matplotlib is slow to import

        write_text(folder / REPORT, run_report(record, plots))

    make_view("report", write)


def make_view(name: str, make: Callable[[], None]) -> None:
    """A view of the record may fail without failing the run."""
    try:
        make()
    except Exception as error:
        log.warning("The record is saved, but its %s is not complete: %r", name, error)
