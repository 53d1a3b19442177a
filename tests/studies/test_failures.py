"""A run that finished is kept, and one that did not says so."""

import errno
import os
import subprocess
import sys
import time

import pytest
import torch
from safetensors import SafetensorError

from vfl_repro import UserError, read_record
from vfl_repro.records.record import FAILED, REPORT
from vfl_repro.studies.configs import compose
from vfl_repro.studies.messages import explain
from vfl_repro.studies.runner import is_finished, reasons_to_redo
from vfl_repro.support.checkpoint import Checkpoint

SIMULATION = ["study=simulation", "rounds=5", "plots=false"]
EVASION = ["rounds=2", "threat.queries=22", "model.epochs=1", "plots=false"]
FULL = OSError(errno.ENOSPC, "No space left on device")


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    "view",
    [
        "analysis.report.run_report",
        "records.tracking.Tracker.log_record",
        "records.tracking.Tracker.finish",
    ],
)
def test_a_view_that_fails_loses_no_run(view, run, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(f"vfl_repro.{view}", failing(RuntimeError("no luck")))
        run(*SIMULATION, folder=tmp_path)
    assert "no luck" in caplog.text
    assert len(read_record(tmp_path).rounds) == 5
    assert is_finished(compose(SIMULATION)[0], tmp_path)
    assert (tmp_path / REPORT).exists()


@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_cache_that_cannot_be_written_gives_one_warning(
    fault, run, empty_home, monkeypatch, caplog
):
    if fault == "full":
        monkeypatch.setattr("vfl_repro.support.cache.save_file", failing(SafetensorError("full")))
    else:
        empty_home.touch()
    assert len(run(*EVASION).rounds) == 2
    assert caplog.text.count("VFL_REPRO_HOME") == 1


def test_a_failed_rerun_is_marked_and_leaves_the_record(run, tmp_path):
    run(*SIMULATION, folder=tmp_path)
    with pytest.raises(UserError):
        run(*SIMULATION, "variance=-1", folder=tmp_path)
    assert "variance=-1" in (tmp_path / FAILED).read_text()
    assert read_record(tmp_path).config["variance"] == 0.1
    assert reasons_to_redo(compose([*SIMULATION, "variance=-1"])[0], tmp_path)
    assert reasons_to_redo(compose(SIMULATION)[0], tmp_path) == []
    assert (tmp_path / FAILED).exists()
    assert is_finished(compose(SIMULATION)[0], tmp_path)
    assert not (tmp_path / FAILED).exists()


def test_a_checkpoint_outlives_a_record_that_cannot_be_written(run, empty_home, monkeypatch):
    job = ["study=leakage", "images=4", "batch_size=4", "inversion=cafe", "rounds=2", "plots=false"]
    monkeypatch.setattr(Checkpoint, "is_due", True)
    with monkeypatch.context() as patch:
        patch.setattr("vfl_repro.finish.write_record", failing(FULL))
        with pytest.raises(OSError, match="No space"):
            run(*job)
    assert list(empty_home.glob("checkpoints/*.safetensors"))
    run(*job)
    assert not list(empty_home.glob("checkpoints/*.safetensors"))


def test_no_memory_and_no_space_are_explained_and_a_bug_is_not():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (too_large.value, MemoryError(), torch.OutOfMemoryError("CUDA out of memory.")):
        assert "Lower chunk" in explain(error)
    assert "Free some space" in explain(FULL)
    assert explain(RuntimeError("a bug")) is None


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_a_terminated_command_fails_with_one_line(tmp_path):
    job = ["study=simulation", "rounds=5000000", "logger=none", "hydra.run.dir=run"]
    command = [sys.executable, "-m", "vfl_repro", *job]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "run" / FAILED).exists() and process.poll() is None:
            time.sleep(0.05)
        process.terminate()
        assert process.stderr.read().startswith("Terminated.")
    assert process.returncode == 143


def test_a_console_without_greek_letters(fresh_cli):
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "\\u03b2" in fresh_cli("study=paper", "figure=ets_fig3", "--help", env=narrow).stdout
