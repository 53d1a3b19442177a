"""Writing what a Python call found: the record first, and then its page."""

import logging
from pathlib import Path

from vfl_repro.analysis.report import run_report
from vfl_repro.records.record import REPORT, Record, write_record
from vfl_repro.support.files import write_text

log = logging.getLogger(__name__)


def save(folder: Path, record: Record) -> None:
    write_record(folder, record)
    try:
        write_text(folder / REPORT, run_report(record))
    except Exception as error:  # a view must not cost the run
        log.warning("The record is saved, but its report failed: %s", error)
