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
MIN_REPLICATES = 3
COLUMNS = [
    *("claim", "panel", "verdict", "scale", "protocol", "over", "rule"),
    *("effect", "low", "high", "n", "censored", "published"),
]
Claim = Mapping[str, Any]


@dataclass(frozen=True)
class Scope:
    """What a verdict speaks for. `over` says what differs between its replicates."""

    scale: str
    protocol: str
    over: str = "seeds"
    one_run: bool = False

    @property
    def as_published(self) -> bool:
        return (self.scale, self.protocol) == ("paper", "authors")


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


def judge(claims: Sequence[Claim], data: pd.DataFrame, scope: Scope) -> pd.DataFrame:
    """A row for each claim, or with `each_panel` for each claim and panel."""
    rows = []
    for claim in claims:
        measured = data[data["measure"] == claim["measure"]].dropna(subset="value")
        if "gain_of" in claim:
            measured = _gains(measured, *claim["gain_of"])
        panels = list(measured["panel"].unique()) if claim.get("each_panel") else []
        for panel in panels or [None]:
            part = measured if panel is None else measured[measured["panel"] == panel]
            found = _effect(claim, part, scope)
            row = {"claim": claim["text"], "panel": panel or claim.get("of", {}).get("panel", "")}
            row |= {"rule": _rule(claim), "published": claim.get("published"), **vars(scope)}
            if scope.scale == "tiny" or "effect" not in found:
                rows.append(row | {"verdict": NOT_TESTED, "n": found["n"]})
            else:
                rows.append(row | found | {"verdict": _verdict(claim, found, scope)})
    return pd.DataFrame(rows, columns=COLUMNS)


def _verdict(claim: Claim, found: Mapping[str, float], scope: Scope) -> str:
    bound = claim["above"] if "above" in claim else claim["below"]
    if found["low"] <= bound <= found["high"]:
        return INCONCLUSIVE
    if (found["low"] > bound) == ("above" in claim):
        return HOLDS
    return FAILS if scope.as_published else NOT_SEEN


def _effect(claim: Claim, rows: pd.DataFrame, scope: Scope) -> dict[str, Any]:
    """`n`, and with enough replicates the `effect` and its 95% interval."""
    selectors = [claim.get("of", {}), *([claim["minus"]] if "minus" in claim else [])]
    sides = [_select(rows, selector) for selector in selectors]
    both = pd.concat(sides)
    never = np.isinf(both["value"].astype(float))
    if claim.get("statistic") in ("share", "count"):
        count, interval = _tally(claim, sides[0], scope)
    else:
        # Series are compared only at the values of x that both have, and that every run reached.
        usable = [s[s["x"].isin(sides[0]["x"]) & s["x"].isin(sides[-1]["x"])] for s in sides]
        usable = [side[~side["x"].isin(both["x"][never])] for side in usable]
        values = [STATISTICS[claim.get("statistic", "mean")](side) for side in usable]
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
        return len(pairs), student(pairs.astype(float).round(12)) if len(pairs) else ()
    count = min(len(first), len(second))
    effect = first.mean() - second.mean()
    if count < MIN_REPLICATES or first.nunique() == second.nunique() == 1:
        return count, [effect] * 3
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if one side is constant
        test = stats.ttest_ind(first, second, equal_var=False)
    return count, [effect, *test.confidence_interval()]


def _tally(claim: Claim, rows: pd.DataFrame, scope: Scope) -> tuple[int, Sequence[Any]]:
    """The share of replicates, or the count of a run's values, that meet the claim's `where`."""
    where = claim["where"]

    def meet(values: pd.Series) -> pd.Series:
        return values > where["above"] if "above" in where else values < where["below"]

    if claim["statistic"] == "share":
        met = meet(_means(rows))
        return len(met), wilson(met.sum(), len(met))
    if scope.one_run:
        return len(rows), [meet(rows["value"]).sum()] * 3
    return _difference(meet(rows["value"]).groupby(rows["replicate"]).sum(), paired=False)


def _gains(rows: pd.DataFrame, series: str, reference: str) -> pd.DataFrame:
    """One series less another, replicate by replicate."""
    means = rows.groupby(["series", "panel", "x", "replicate"], dropna=False, as_index=False)
    keys = ["panel", "x", "replicate"]
    values = means["value"].mean()
    paired = _select(values, {"series": series}).merge(
        _select(values, {"series": reference})[[*keys, "value"]], on=keys, suffixes=("", "_before")
    )
    return paired.assign(value=paired["value"] - paired["value_before"])


def _select(rows: pd.DataFrame, selector: Mapping[str, Any]) -> pd.DataFrame:
    for column, wanted in selector.items():
        rows = rows[rows[column] == wanted]
    return rows


def _rule(claim: Claim) -> str:
    def bound(limits: Claim) -> str:
        return f"> {limits['above']}" if "above" in limits else f"< {limits['below']}"

    statistic = claim.get("statistic", "mean")
    name = claim["measure"] if statistic == "mean" else f"{statistic} of {claim['measure']}"
    name += f" ({bound(claim['where'])})" if "where" in claim else ""
    name += f" ({' − '.join(claim['gain_of'])})" if "gain_of" in claim else ""
    sides = [", ".join(map(str, claim[key].values())) for key in ("of", "minus") if key in claim]
    return f"{name}: {' − '.join(sides)} {bound(claim)}" if sides else f"{name} {bound(claim)}"
