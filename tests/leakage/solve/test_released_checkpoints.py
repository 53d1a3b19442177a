"""The files in released/ were saved by release 0.1.0's `solve`, on the task below."""

import shutil
from pathlib import Path

import pytest

from vfl_repro.data import Digits
from vfl_repro.leakage.layouts import Vertical
from vfl_repro.leakage.network import build_federation
from vfl_repro.leakage.sample import draw_sample
from vfl_repro.leakage.scores import score_images
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.solve.method import Solve
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.models.cafe import Cafe
from vfl_repro.support.checkpoint import Checkpoint


@pytest.mark.parametrize("stage", ["watching", "inverting"])
def test_a_released_solve_continues(stage, tmp_path, caplog):
    saved = shutil.copy(Path(__file__).parent / "released" / f"{stage}.safetensors", tmp_path)
    private = draw_sample(Digits().load_images(), count=4, seed=0).private
    setting = Setting(Vertical(2), 4, 2, (1, 8, 8), 10)
    workers = Workers(build_federation(Cafe((8, 48), (8,)), setting), setting, *private)
    recovery = Trial(workers, Solve(120), 20, Checkpoint(Path(saved))).run()
    assert "Continuing from a checkpoint" in caplog.text
    assert score_images(recovery, *private)[0]["psnr"].mean() > 14.5  # what the release ends with
