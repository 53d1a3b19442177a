"""A verdict for each claim, by the one rule that docs/figures.md states.

A claim says that an effect lies `above` or `below` a number. The effect is a statistic of the
series named in `of`, less that of `minus` if given. An infinite value is a time never reached.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from vfl_repro.analysis.statistics import student, wilson

HOLDS = "holds"
FAILS = "does not hold"
NOT_SEEN = "not seen here"
INCONCLUSIVE = "inconclusive"
NOT_TESTED = "not tested"
MIN_REPLICATES = 3  # for any interval, and for a verdict unless a figure asks for more
COLUMNS = [
    "claim",
    "panel",
    "verdict",
    "scale",
    "protocol",
    "over",
    "rule",
    "effect",
    "low",
    "high",
    "n",
    "censored",
    "published",
]
Claim = Mapping[str, Any]


@dataclass(frozen=True)
class Conditions:
    """What a verdict speaks for. `over` says what differs between its replicates."""

    scale: str
    protocol: str
    over: str = "seeds"

    @property
    def as_published(self) -> bool:
        return self.scale == "paper" and self.protocol == "authors"


def _means(rows: pd.DataFrame) -> pd.Series:
    return rows.groupby("replicate")["value"].mean()


def _slopes(rows: pd.DataFrame) -> pd.Series:
    """Each replicate's least-squares change in value for a unit of x."""
    lines = {key: line for key, line in rows.groupby("replicate") if line["x"].nunique() > 1}
    slopes = {key: np.polyfit(line["x"], line["value"], 1)[0] for key, line in lines.items()}
    return pd.Series(slopes, dtype=float).round(12)


def _spreads(rows: pd.DataFrame) -> pd.Series:
    """Distances from the median, as in the Brown-Forsythe test."""
    means = _means(rows)
    return (means - means.median()).abs()


STATISTICS: dict[str, Callable[[pd.DataFrame], pd.Series]] = {
    "mean": _means,
    "slope": _slopes,
    "spread": _spreads,
}


def judge(
    claims: Sequence[Claim],
    data: pd.DataFrame,
    conditions: Conditions,
    replicates: int = MIN_REPLICATES,
) -> pd.DataFrame:
    """A row for each claim, or with `each_panel` for each claim and panel.

    A claim is not tested on fewer than `replicates` whole runs, though its effect is given.
    """
    rows = []
    for claim in claims:
        measured = data[data["measure"] == claim["measure"]].dropna(subset="value")
        if "gain_of" in claim:
            measured = _gains(measured, *claim["gain_of"])
        panels = list(measured["panel"].unique()) if claim.get("each_panel") else []
        for panel in panels or [None]:
            part = measured if panel is None else measured[measured["panel"] == panel]
            found = _effect(claim, part)
            row = {
                "claim": claim["text"],
                "panel": panel or claim.get("of", {}).get("panel", ""),
                "rule": _rule(claim),
                "published": claim.get("published"),
                **vars(conditions),
            }
            if conditions.scale == "tiny" or "effect" not in found:
                rows.append(row | {"verdict": NOT_TESTED, "n": found["n"]})
            elif found["n"] < replicates:
                rows.append(row | found | {"verdict": NOT_TESTED})
            else:
                rows.append(row | found | {"verdict": _verdict(claim, found, conditions)})
    return pd.DataFrame(rows, columns=COLUMNS)


def _verdict(claim: Claim, found: Mapping[str, float], conditions: Conditions) -> str:
    bound = claim["above"] if "above" in claim else claim["below"]
    if np.isnan(found["effect"]) or found["low"] <= bound <= found["high"]:
        return INCONCLUSIVE
    if (found["low"] > bound) == ("above" in claim):
        return HOLDS
    return FAILS if conditions.as_published else NOT_SEEN


def _effect(claim: Claim, rows: pd.DataFrame) -> dict[str, Any]:
    """`n`, and with enough replicates the `effect` and its 95% interval."""
    sides = [_select(rows, claim.get("of", {}))]
    if "minus" in claim:
        sides.append(_select(rows, claim["minus"]))
    both = pd.concat(sides)
    never = np.isinf(both["value"].astype(float))
    if claim.get("statistic") in ("share", "count"):
        count, interval = _tally(claim, sides[0])
    elif claim.get("statistic") == "sooner":
        count, interval = _sooner(_means(sides[0]), _means(sides[1]))
    else:
        # Series are compared only at the values of x that both have, and that every run reached.
        shared = sides[0]["x"][sides[0]["x"].isin(sides[-1]["x"])]
        usable = shared[~shared.isin(both["x"][never])]
        statistic = STATISTICS[claim.get("statistic", "mean")]
        values = [statistic(side[side["x"].isin(usable)]) for side in sides]
        count, interval = _difference(*values, paired=claim.get("paired", True))
    found: dict[str, Any] = {"n": count, "censored": int(never.sum())}
    if count >= MIN_REPLICATES:
        found |= dict(zip(("effect", "low", "high"), map(float, interval), strict=True))
    return found


def _difference(
    first: pd.Series, second: pd.Series | None = None, *, paired: bool
) -> tuple[int, Sequence[Any]]:
    """Student's interval on the replicates that both sides have, or else Welch's."""
    pairs = first if second is None else (first - second).dropna()
    if second is None or (paired and len(pairs) >= MIN_REPLICATES):
        interval = student(pairs.astype(float).round(12)) if len(pairs) else ()
        return len(pairs), interval
    count = min(len(first), len(second))
    effect = first.mean() - second.mean()
    if count < MIN_REPLICATES or first.nunique() == second.nunique() == 1:
        return count, [effect] * 3
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if one side is constant
        test = stats.ttest_ind(first, second, equal_var=False)
    return count, [effect, *test.confidence_interval()]


def _tally(claim: Claim, rows: pd.DataFrame) -> tuple[int, Sequence[Any]]:
    """The share of replicates, or the count of a run's values, that meet the claim's `where`."""
    where = claim["where"]

    def meet(values: pd.Series) -> pd.Series:
        return values > where["above"] if "above" in where else values < where["below"]

    if claim["statistic"] == "share":
        met = meet(_means(rows))
        return len(met), wilson(met.sum(), len(met))
    return _difference(meet(rows["value"]).groupby(rows["replicate"]).sum(), paired=False)


def _sooner(times: pd.Series, others: pd.Series) -> tuple[int, Sequence[Any]]:
    """The sign test: of the replicates without a tie, the share in which `times` is the earlier.

    It needs only the order, so a time that was never reached counts, as the later one.
    """
    times, others = times.align(others, join="inner")
    return len(times), wilson((times < others).sum(), (times != others).sum())


def _gains(rows: pd.DataFrame, series: str, reference: str) -> pd.DataFrame:
    """One series less another, replicate by replicate."""
    keys = ["panel", "x", "replicate"]
    means = rows.groupby(["series", *keys], dropna=False, as_index=False)["value"].mean()
    before = _select(means, {"series": reference})[[*keys, "value"]]
    paired = _select(means, {"series": series}).merge(before, on=keys, suffixes=("", "_before"))
    return paired.assign(value=paired["value"] - paired["value_before"])


def _select(rows: pd.DataFrame, selector: Mapping[str, Any]) -> pd.DataFrame:
    for column, wanted in selector.items():
        rows = rows[rows[column] == wanted]
    return rows


def _rule(claim: Claim) -> str:
    """The claim as a formula, such as `asr: E-TS − TS > 0`."""

    def bound(limits: Claim) -> str:
        return f"> {limits['above']}" if "above" in limits else f"< {limits['below']}"

    statistic = claim.get("statistic", "mean")
    name = claim["measure"] if statistic == "mean" else f"{statistic} of {claim['measure']}"
    if "where" in claim:
        name += f" ({bound(claim['where'])})"
    if "gain_of" in claim:
        name += f" ({' − '.join(claim['gain_of'])})"
    sides = [", ".join(map(str, claim[key].values())) for key in ("of", "minus") if key in claim]
    return f"{name}: {' − '.join(sides)} {bound(claim)}" if sides else f"{name} {bound(claim)}"
