"""CPU seconds until `solve` and `cafe` first reach a mean of 40 dB on the same images."""

import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.common import Row, overrides
from vfl_repro.analysis.style import new_axes, png_bytes, styled
from vfl_repro.leakage.cafe import Cafe
from vfl_repro.leakage.layouts import Vertical
from vfl_repro.leakage.network import build_federation
from vfl_repro.leakage.regression import rounds_for_full_rank
from vfl_repro.leakage.sample import draw_sample
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.solve.method import Solve
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.models.cafe import Cafe as CafeModel
from vfl_repro.studies.configs import compose
from vfl_repro.studies.job import Job

IMAGES = 160
BATCH_SIZE = 40
GOAL = 40.0
# CAFE's step size fades over the run, so a short run reaches the goal sooner than its default.
CAFE_EPOCHS = 60


def run() -> Iterator[Row]:
    config, choices = compose(overrides("study=leakage dataset=cifar10"))
    data = Job(config, Path(), choices).images()
    private = draw_sample(data, IMAGES, seed=0).private
    setting = Setting(Vertical(), IMAGES, BATCH_SIZE, data.images.shape[1:], len(data.class_names))
    rounds = rounds_for_full_rank(setting) + CAFE_EPOCHS * setting.epoch_rounds
    for name, inversion in {"solve": Solve(steps=60), "cafe": Cafe()}.items():
        workers = Workers(build_federation(CafeModel(), setting), setting, *private)
        trial = Trial(workers, inversion, rounds, clock=time.process_time)
        trial.run()
        timeline = trial.timeline().round(2)
        timeline["first_at_goal"] = (timeline["psnr"] >= GOAL).cumsum() == 1
        timeline["inversion"] = name
        timeline["data_checksum"] = data.checksum[:12]
        yield from timeline.to_dict("records")


def draw(table: pd.DataFrame, path: Path) -> None:
    with styled():
        figure, axes = new_axes("CPU seconds of attacker and workers", "Mean PSNR (dB)")
        for name, rows in table.groupby("inversion"):
            axes.plot(rows["attack_seconds"] + rows["worker_seconds"], rows["psnr"], label=name)
        axes.axhline(GOAL, color="grey", linewidth=0.8)
        axes.legend()
        path.write_bytes(png_bytes(figure))
