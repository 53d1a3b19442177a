import numpy as np
import pandas as pd
import pytest
from scipy import stats

from vfl_repro import Record
from vfl_repro.analysis.figures.claims import effect_interval, judge
from vfl_repro.analysis.figures.measures import MEASURES, measure_rows

BEATS = {"text": "a beats b", "measure": "asr", "of": {"series": "a"}, "minus": {"series": "b"}}


def made_up(series, values, x=None, panel="p"):
    records = [
        Record("evasion", {"asr": value}, pd.DataFrame(), config={"seed": seed})
        for seed, value in enumerate(values)
    ]
    place = {"panel": panel, "series": series, "x": x}
    return pd.concat(frame for record in records for frame in measure_rows(record, ["asr"], place))


def verdict(claim, *parts, testable=True):
    return judge([claim], pd.concat(parts), "quick", testable)["verdict"].tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.61, 0.60, 0.62, 0.59], "holds"),
        ([0.41, 0.40, 0.42, 0.39], "does not hold"),
        ([0.20, 0.90, 0.45, 0.75], "inconclusive"),
        ([0.90, 0.91], "not tested"),
        ([0.90, 0.91, None, None], "not tested"),
    ],
)
def test_a_claim_is_true_false_too_noisy_or_too_small(values, expected):
    parts = made_up("a", values), made_up("b", [0.50, 0.51, 0.49, 0.50])
    assert verdict(BEATS | {"above": 0}, *parts) == [expected]
    assert verdict(BEATS | {"above": 0}, *parts, testable=False) == ["not tested"]
    opposite = {"holds": "does not hold", "does not hold": "holds"}.get(expected, expected)
    assert verdict(BEATS | {"below": 0}, *parts) == [opposite]


def test_a_tie_without_any_signal_is_inconclusive_and_a_missing_series_untested():
    nothing = made_up("a", [0] * 5)
    assert verdict(BEATS | {"above": 0}, nothing, made_up("b", [0] * 5)) == ["inconclusive"]
    assert verdict(BEATS | {"above": 0}, nothing) == ["not tested"]


def test_slopes_are_judged_for_each_panel():
    noise = np.array([0.0, 0.01, -0.01])
    parts = [
        made_up("a", 0.5 + sign * 0.1 * x + noise * x, x, panel)
        for panel, sign in (("up", 1), ("down", -1))
        for x in (1, 2, 3)
    ]
    claim = {
        "text": "grows",
        "measure": "asr",
        "statistic": "slope",
        "above": 0,
        "each_panel": True,
    }
    assert verdict(claim, *parts) == ["holds", "does not hold"]


def test_series_are_compared_only_where_both_were_measured():
    parts = [made_up("a", [0.6] * 3, 1), made_up("a", [0.0] * 3, 2), made_up("b", [0.5] * 3, 1)]
    assert verdict(BEATS | {"above": 0}, *parts) == ["holds"]


def test_gains_are_paired():
    base = np.array([0.1, 0.5, 0.9])
    parts = [made_up("a", base + gain, panel=p) for p, gain in (("many", 0.05), ("few", 0.01))]
    parts += [made_up("b", base, panel=panel) for panel in ("many", "few")]
    claim = BEATS | {"gain_of": ["a", "b"], "of": {"panel": "many"}, "minus": {"panel": "few"}}
    assert verdict(claim | {"above": 0}, *parts) == ["holds"]


def test_the_interval_is_welchs():
    rng = np.random.default_rng(0)
    first, second = rng.normal(1, 3, 5), rng.normal(0, 1, 9)
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert effect_interval(first, second)[1:] == pytest.approx(tuple(expected))


def test_measures_read_made_up_records():
    rounds = pd.DataFrame({"competitive": [9, 9, 3, 2, 1, 1], "attacked": 2})
    needed = pd.DataFrame({"queries": [10, 20, 30], "successes": [4, 2, 5]})
    config = {"bandit": {"warmup": 2}, "threat": {"queries": 99}}
    record = Record("evasion", {}, rounds, tables={"queries_needed": needed}, config=config)
    assert MEASURES["rounds_to_one_arm"](record) == 3
    assert MEASURES["queries_to_half"](record) == 20
    for regret, growth in ((1000 * np.log(np.arange(1, 401)), 1), (np.arange(1, 401) * 9, 2)):
        record.rounds = pd.DataFrame({"regret": regret})
        assert MEASURES["regret_growth"](record) == pytest.approx(growth, abs=0.01)
