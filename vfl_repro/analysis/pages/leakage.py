"""The report of a leakage run."""

import numpy as np
import pandas as pd

from vfl_repro.analysis.pages import Curve, Section
from vfl_repro.analysis.style import new_axes
from vfl_repro.records.record import Record

HEADLINE = {
    "psnr": "Mean PSNR (dB)",
    "psnr_min": "Worst PSNR (dB)",
    "psnr_paper": "Mean PSNR in the CAFE paper's form (dB)",
    "ssim": "Mean SSIM",
    "exact_share": "Share of images identical in 8 bits",
    "label_accuracy": "Share of labels recovered",
    "rounds_observed": "Rounds observed",
    "attack_seconds": "Seconds spent by the attacker",
    "restarts": "Restarts",
    "test_accuracy": "Test accuracy of the attacked model",
    "defended_accuracy": "Test accuracy after training under the defence",
    "epsilon": "Differential privacy: ε",
}
COMPARED = ("psnr", "psnr_min", "exact_share", "defended_accuracy")
CURVES = (Curve("psnr", "Mean PSNR (dB)", table="timeline"),)


def sections(record: Record) -> list[Section]:
    scores = record.tables["images"]["psnr"]
    shown = {"first": scores, "worst": scores.sort_values()}
    paired = "" if record.details["ordered"] else " They are paired by optimal assignment."
    pictures = [
        Section(
            f"The {name} images",
            f"Originals above, recoveries below.{paired} PSNR in dB, from the left: "
            + ", ".join(f"{value:.0f}" for value in values.head(record.details["shown"]))
            + ".",
            image=record.images[name],
        )
        for name, values in shown.items()
    ]
    return [*pictures, _over_time(record.tables["timeline"]), _spread(scores)]


def _over_time(timeline: pd.DataFrame) -> Section:
    figure, axes = new_axes("Seconds spent by the attacker", "PSNR (dB)")
    marker = "o" if len(timeline) < 10 else None
    for column, label in (("psnr", "Mean"), ("psnr_min", "Worst image")):
        axes.plot(timeline["attack_seconds"], timeline[column], label=label, marker=marker)
    axes.legend()
    return Section("PSNR over time", figure=figure)


def _spread(scores: pd.Series) -> Section:
    figure, axes = new_axes("PSNR (dB)", "Images")
    top = min(100, 10 * np.ceil(scores.max() / 10) + 10)
    axes.hist(scores, bins=50, range=(0, top))
    return Section("Spread of PSNR", "PSNR is capped at 100 dB.", figure=figure)
