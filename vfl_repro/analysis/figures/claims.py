"""A verdict for each claim, by the one rule that docs/figures.md states.

A claim says that an effect lies `above` or `below` a number. The effect is a statistic of the
series named in `of`, less that of `minus` if given.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

HOLDS, FAILS, INCONCLUSIVE, NOT_TESTED = "holds", "does not hold", "inconclusive", "not tested"
MIN_REPLICATES = 3
COLUMNS = ["claim", "panel", "verdict", "scale", "rule", "effect", "low", "high", "n", "published"]


def _means(rows: pd.DataFrame) -> np.ndarray:
    return rows.groupby("replicate")["value"].mean().to_numpy()


def _slopes(rows: pd.DataFrame) -> np.ndarray:
    """Each replicate's least-squares change in value for a step from one x to the next."""
    lines = [line for _, line in rows.groupby("replicate") if line["x"].nunique() > 1]
    slopes = [np.polyfit(line["x"].rank(method="dense"), line["value"], 1)[0] for line in lines]
    return np.round(slopes, 9)


def _spreads(rows: pd.DataFrame) -> np.ndarray:
    """Distances from the median, as in the Brown-Forsythe test."""
    means = _means(rows)
    return np.abs(means - np.median(means)) if len(means) else means


STATISTICS: dict[str, Callable[[pd.DataFrame], np.ndarray]] = {
    "mean": _means,
    "slope": _slopes,
    "spread": _spreads,
}


def effect_interval(first: np.ndarray, second: np.ndarray | None = None) -> tuple[float, ...]:
    """The mean of `first`, less that of `second`, and its 95% interval."""
    effect = float(first.mean() - (0 if second is None else second.mean()))
    if np.ptp(first) + (0 if second is None else np.ptp(second)) < 1e-12:
        return effect, effect, effect
    with warnings.catch_warnings(action="ignore"):  # a constant group is fine: it gives Student's
        test = stats.ttest_ind(first, [0, 0] if second is None else second, equal_var=False)
    return effect, *test.confidence_interval()


def judge(
    claims: Sequence[Mapping[str, Any]], data: pd.DataFrame, scale: str, testable: bool = True
) -> pd.DataFrame:
    """A row for each claim, or with `each_panel` for each claim and panel."""
    rows = []
    for claim in claims:
        measured = data[data["measure"] == claim["measure"]].dropna(subset="value")
        if "gain_of" in claim:
            measured = _gains(measured, *claim["gain_of"])
        panels = list(measured["panel"].unique()) if claim.get("each_panel") else []
        for panel in panels or [None]:
            part = measured if panel is None else measured[measured["panel"] == panel]
            shown = panel or claim.get("of", {}).get("panel", "")
            row = {"claim": claim["text"], "panel": shown, "scale": scale, "rule": _rule(claim)}
            rows.append(
                row | _verdict(claim, part, testable) | {"published": claim.get("published")}
            )
    return pd.DataFrame(rows, columns=COLUMNS)


def _verdict(claim: Mapping[str, Any], rows: pd.DataFrame, testable: bool) -> dict[str, Any]:
    statistic = STATISTICS[claim.get("statistic", "mean")]
    selectors = [claim.get("of", {}), *([claim["minus"]] if "minus" in claim else [])]
    selected = [_select(rows, selector) for selector in selectors]
    # Two series are compared only at the values of x that both have.
    groups = [
        statistic(part[part["x"].isin(selected[0]["x"]) & part["x"].isin(selected[-1]["x"])])
        for part in selected
    ]
    count = min(len(group) for group in groups)
    if not testable or count < MIN_REPLICATES:
        return {"verdict": NOT_TESTED, "n": count}
    effect, low, high = effect_interval(*groups)
    bound = claim["above"] if "above" in claim else claim["below"]
    verdict = INCONCLUSIVE
    if low > bound or high < bound:
        verdict = HOLDS if (low > bound) == ("above" in claim) else FAILS
    return {"verdict": verdict, "effect": effect, "low": low, "high": high, "n": count}


def _gains(rows: pd.DataFrame, series: str, reference: str) -> pd.DataFrame:
    """One series less another, replicate by replicate."""
    keys = ["panel", "x", "replicate"]
    paired = _select(rows, {"series": series}).merge(
        _select(rows, {"series": reference})[[*keys, "value"]], on=keys, suffixes=("", "_before")
    )
    return paired.assign(value=paired["value"] - paired["value_before"])


def _select(rows: pd.DataFrame, selector: Mapping[str, Any]) -> pd.DataFrame:
    for column, wanted in selector.items():
        rows = rows[rows[column] == wanted]
    return rows


def _rule(claim: Mapping[str, Any]) -> str:
    statistic = claim.get("statistic", "mean")
    name = claim["measure"] if statistic == "mean" else f"{statistic} of {claim['measure']}"
    name += f" ({' − '.join(claim['gain_of'])})" if "gain_of" in claim else ""
    sides = [", ".join(map(str, claim[key].values())) for key in ("of", "minus") if key in claim]
    bound = f"> {claim['above']}" if "above" in claim else f"< {claim['below']}"
    return f"{name}: {' − '.join(sides)} {bound}" if sides else f"{name} {bound}"
