"""What figures plot and claims test: each measure turns one record into numbers.

A measure gives one number, a curve (a Series indexed by x), or one number per image (an array).
An infinite number is a time that was never reached. A name that is not listed here is a key of
the record's metrics.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.analysis.statistics import block_means, thinning
from vfl_repro.records.doubts import FEW_SAMPLES, MISSING_CLASS, doubts_of
from vfl_repro.records.notes import HINT, PROTOCOL, Note, as_note
from vfl_repro.records.record import Record

COLUMNS = ["measure", "panel", "series", "x", "replicate", "value"]
TEST_EPOCH = 25  # rounds
SETTLED_BY = 140  # the round by which the paper's Figure 6 has E-TS settled
NEAR_BEST = 0.9  # of the way from the average arm's ASR to the best arm's
CURVE_POINTS = 60
RISING_DB = 0.5  # gained in the last tenth of a run


def _mean_asr(record: Record, rounds: int) -> pd.Series:
    x, y = block_means(record.rounds["round"], record.rounds["asr"], rounds)
    return pd.Series(y, index=x)


def _thinned(curve: pd.Series) -> pd.Series:
    return curve.iloc[thinning(len(curve), CURVE_POINTS)]


def _by_round(record: Record, column: str) -> pd.Series:
    return _thinned(record.rounds.set_index("round")[column])


def _psnr_by_epoch(record: Record) -> pd.Series:
    return record.tables["timeline"].groupby("epoch")["psnr_paper"].last()


def _arm_by_round(record: Record) -> pd.Series:
    """For seed 0 only: arms cannot be averaged."""
    arms = record.rounds.set_index("round")["arm"]
    return arms if record.config["seed"] == 0 else arms.iloc[:0]


def _late_clients(record: Record) -> pd.Series:
    return record.rounds["clients"][record.rounds["round"] > SETTLED_BY]


def _late_share_of_favourite(record: Record) -> float:
    return _late_clients(record).value_counts(normalize=True).max()


def _first_round_with_one_arm(record: Record) -> float:
    """Counted from round 1, so also while the warm-up ignores the competitive set."""
    rounds = record.rounds["round"][record.rounds["competitive"] == 1]
    return float(rounds.iloc[0] if len(rounds) else np.inf)


def _round_near_best(record: Record) -> float:
    """The first round that ends a test epoch's worth of rounds on arms near the best one."""
    asr = record.tables["arms"].set_index("arm")["asr"]
    played = record.rounds.set_index("round")["arm"].map(asr)
    shortfall = (asr.max() - played).rolling(TEST_EPOCH).mean()
    near = shortfall.index[shortfall <= (1 - NEAR_BEST) * (asr.max() - asr).mean()]
    return float(near[0] if len(near) else np.inf)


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
    "asr_by_epoch": lambda record: _mean_asr(record, TEST_EPOCH),
    "asr_by_twentieth": lambda record: _mean_asr(record, math.ceil(len(record.rounds) / 20)),
    "regret_by_round": lambda record: _by_round(record, "regret"),
    "competitive_by_round": lambda record: _by_round(record, "competitive"),
    "arm_by_round": _arm_by_round,
    "late_share_of_favourite": _late_share_of_favourite,
    "late_share_of_1_and_7": lambda record: (_late_clients(record) == "1 7").mean(),
    "first_round_with_one_arm": _first_round_with_one_arm,
    "round_near_best": _round_near_best,
    "queries_to_half": _queries_to_half,
    "regret_growth": _regret_growth,
    # The figure draws the taught reader beside it, where a record would withhold the leak.
    "leak_auc": lambda record: record.metrics.get("attack_auc", record.metrics.get("leak_auc")),
    "psnr_by_image": lambda record: record.tables["images"]["psnr_paper"].to_numpy(),
    "plain_psnr_by_image": lambda record: record.tables["images"]["psnr"].to_numpy(),
    "psnr_by_epoch": lambda record: _thinned(_psnr_by_epoch(record)),
}


def caveats(record: Record, measures: Sequence[str] = ()) -> list[Note]:
    """How this record departs from the paper: its notes, and whether it was cut short."""
    unplotted = _doubts_on_other_metrics(record, measures)
    # The caption itself names the protocol, and a hint is for whoever ran the job.
    notes = [
        Note(note.values.get("caption", note), note.kind, **note.values)
        for note in map(as_note, record.notes)
        if note.kind not in (PROTOCOL, HINT) and not note.endswith(unplotted)
    ]
    if record.study == "inference" or record.choices.get("inversion") == "solve":
        # One run's findings are not the figure's.
        return [note for note in notes if note not in record.details["findings"]]
    if record.study == "leakage" and _still_rising(_psnr_by_epoch(record)):
        notes.append(Note("PSNR was still rising when some runs ended."))
    return notes


def _doubts_on_other_metrics(record: Record, measures: Sequence[str]) -> tuple[str, ...]:
    """The texts of doubts for want of rows, where they touch nothing that the figure shows."""
    shown = {"asr", *measures}  # the measures by round rest on the ASR
    return tuple(
        doubt.text
        for doubt in doubts_of(record)
        if doubt.kind in (FEW_SAMPLES, MISSING_CLASS)
        and doubt.metrics
        and shown.isdisjoint(doubt.metrics)
    )


def _still_rising(curve: pd.Series) -> bool:
    earlier = curve[curve.index <= 0.9 * curve.index[-1]]
    return len(earlier) > 0 and curve.iloc[-1] - earlier.iloc[-1] > RISING_DB


def measure_rows(
    record: Record, names: Sequence[str], place: Mapping[str, Any], replicate: int
) -> list[pd.DataFrame]:
    """The record's numbers in `COLUMNS`. `place` has its panel, series and x."""
    frames = []
    for name in names:
        value = MEASURES[name](record) if name in MEASURES else record.metrics.get(name)
        if isinstance(value, pd.Series):
            own = {"x": value.index, "value": value.to_numpy()}
        elif isinstance(value, np.ndarray):
            own = {"value": value}
        else:
            own = {"value": [np.nan if value is None else value]}
        frame = pd.DataFrame({"measure": name, "replicate": replicate, **place, **own})[COLUMNS]
        frames.append(frame.astype({"x": float, "value": float}).round({"value": 5}))
    return frames
