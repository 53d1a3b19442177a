"""What figures plot and claims test: each measure turns one record into numbers.

A measure gives one number, a curve (a Series indexed by x), or one number per image (an array).
An infinite number is a time that was never reached. A name that is not listed here is a key of
the record's metrics.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.analysis.statistics import block_means, thinning
from vfl_repro.records.record import Record

COLUMNS = ["measure", "panel", "series", "x", "replicate", "value"]
TEST_EPOCH = 25
SETTLED_BY = 140  # the round by which the paper's Figure 6 has E-TS settled
CURVE_POINTS = 60
RISING_DB = 0.5  # gained in the last tenth of a run


def _mean_asr(record: Record, rounds: int) -> pd.Series:
    x, y = block_means(record.rounds["round"], record.rounds["asr"], rounds)
    return pd.Series(y, index=x)


def _thinned(curve: pd.Series) -> pd.Series:
    return curve.iloc[thinning(len(curve), CURVE_POINTS)]


def _arm_by_round(record: Record) -> pd.Series:
    """For seed 0 only: arms cannot be averaged."""
    arms = record.rounds.set_index("round")["arm"]
    return arms if record.config["seed"] == 0 else arms.iloc[:0]


def _late_clients(record: Record) -> pd.Series:
    return record.rounds["clients"][record.rounds["round"] > SETTLED_BY]


def _first_round_with_one_arm(record: Record) -> float:
    """Counted from round 1, so also while the warm-up ignores the competitive set."""
    rounds = record.rounds["round"][record.rounds["competitive"] == 1]
    return float(rounds.iloc[0] if len(rounds) else np.inf)


def _queries_to_half(record: Record) -> float:
    """The least budget at which the run's ASR is 50%."""
    needed = record.tables["queries_needed"]
    enough = needed["queries"][needed["successes"].cumsum() >= record.rounds["attacked"].sum() / 2]
    return float(enough.iloc[0] if len(enough) else np.inf)


def _regret_growth(record: Record) -> float:
    """Regret in the last half over that in the quarter before: 1 for log T, 2 for linear growth."""
    regret = record.rounds["regret"].to_numpy()
    quarter, half, end = (regret[max(0, len(regret) // part - 1)] for part in (4, 2, 1))
    return float((end - half + 1) / (half - quarter + 1))


MEASURES: dict[str, Callable[[Record], Any]] = {
    "asr_by_epoch": lambda r: _mean_asr(r, TEST_EPOCH),
    "asr_by_twentieth": lambda r: _mean_asr(r, -(-len(r.rounds) // 20)),
    "regret_by_round": lambda r: _thinned(r.rounds.set_index("round")["regret"]),
    "competitive_by_round": lambda r: _thinned(r.rounds.set_index("round")["competitive"]),
    "arm_by_round": _arm_by_round,
    "late_share_of_favourite": lambda r: _late_clients(r).value_counts(normalize=True).max(),
    "late_share_of_1_and_7": lambda r: (_late_clients(r) == "1 7").mean(),
    "first_round_with_one_arm": _first_round_with_one_arm,
    "queries_to_half": _queries_to_half,
    "regret_growth": _regret_growth,
    "psnr_by_image": lambda r: r.tables["images"]["psnr_paper"].to_numpy(),
    "plain_psnr_by_image": lambda r: r.tables["images"]["psnr"].to_numpy(),
    "psnr_by_epoch": lambda r: _thinned(r.tables["timeline"].groupby("epoch")["psnr_paper"].last()),
}


def caveats(record: Record) -> list[str]:
    """How this record departs from the paper: its notes, and whether it was cut short.

    The caption itself names the protocol, and says what the intervals are over.
    """
    notes = [note.partition(" Intervals over seeds")[0] for note in record.notes]
    notes = [note for note in notes if not note.startswith("As in the E-TS authors' code")]
    notes = [note for note in notes if not note.startswith("No robust_accuracy")]
    # Without its count, the terms of ε are one note for runs of any length.
    notes = [re.sub(r"[\d,]+ (batches that hold it) at most", r"\1", note) for note in notes]
    solves = record.choices.get("inversion") == "solve"
    if record.study == "inference" or solves:  # one run's findings are not the figure's
        notes = [note for note in notes if note not in record.details["findings"]]
    elif record.study == "leakage":
        curve = record.tables["timeline"].groupby("epoch")["psnr_paper"].last()
        earlier = curve[curve.index <= 0.9 * curve.index[-1]]
        if len(earlier) and curve.iloc[-1] - earlier.iloc[-1] > RISING_DB:
            notes.append("PSNR was still rising when some runs ended.")
    return notes


def measure_rows(
    record: Record, names: Sequence[str], place: Mapping[str, Any], replicate: int | None
) -> list[pd.DataFrame]:
    """The record's numbers in `COLUMNS`. `place` has its panel, series and x.

    In a figure of one seed `replicate` is None, and a run's images stand in for replicates.
    """
    seed = replicate or 0
    frames = []
    for name in names:
        value = MEASURES[name](record) if name in MEASURES else record.metrics.get(name)
        if isinstance(value, pd.Series):
            own = {"x": value.index, "replicate": seed, "value": value.to_numpy()}
        elif isinstance(value, np.ndarray):
            own = {
                "replicate": np.arange(len(value)) if replicate is None else seed,
                "value": value,
            }
        else:
            own = {"replicate": seed, "value": [np.nan if value is None else value]}
        frame = pd.DataFrame({"measure": name, **place, **own})[COLUMNS]
        frames.append(frame.astype({"x": float, "value": float}).round({"value": 5}))
    return frames
