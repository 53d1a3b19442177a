import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests import soak
from vfl_repro.analysis.figures.bands import plotted_numbers
from vfl_repro.analysis.figures.claims import Conditions, judge

ALONE = {"text": "a is large", "measure": "asr", "of": {"series": "a"}}
BEATS = ALONE | {"minus": {"series": "b"}}
AS_PUBLISHED = Conditions("paper", "authors")


def made_up(series, values, x=np.nan, panel="p", first_seed=0):
    place = {"measure": "asr", "panel": panel, "series": series, "x": x}
    seeds = first_seed + np.arange(len(values))
    return pd.DataFrame(place | {"replicate": seeds, "value": np.array(values, dtype=float)})


def judged(claim, *parts, conditions=AS_PUBLISHED):
    return judge([claim], pd.concat(parts, ignore_index=True), conditions)


def verdict(claim, *parts, conditions=AS_PUBLISHED):
    return judged(claim, *parts, conditions=conditions)["verdict"].tolist()


def interval(claim, *parts, **options):
    return tuple(judged(claim | {"above": 0}, *parts, **options).loc[0, ["effect", "low", "high"]])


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
    assert verdict(BEATS | {"above": 0}, *parts, conditions=Conditions("tiny", "authors")) == [
        "not tested"
    ]
    opposite = {"holds": "does not hold", "does not hold": "holds"}.get(expected, expected)
    assert verdict(BEATS | {"below": 0}, *parts) == [opposite]


@pytest.mark.parametrize(
    "conditions",
    [
        Conditions("paper", "strict"),
        Conditions("quick", "authors"),
        Conditions("paper, with departures", "authors"),
    ],
)
def test_a_claim_fails_only_as_its_authors_ran_it(conditions):
    assert verdict(ALONE | {"above": 1}, made_up("a", [0] * 3), conditions=conditions) == [
        "not seen here"
    ]


def test_a_tie_without_any_signal_is_inconclusive_and_a_missing_series_untested():
    nothing = made_up("a", [0] * 5)
    assert verdict(BEATS | {"above": 0}, nothing, made_up("b", [0] * 5)) == ["inconclusive"]
    assert verdict(BEATS | {"above": 0}, nothing) == ["not tested"]


def test_a_slope_is_per_unit_of_x_and_judged_for_each_panel():
    noise = np.array([0.0, 0.001, -0.001])
    parts = [
        made_up("a", 0.5 + (slope + noise) * x, x, panel)
        for panel, slope in (("up", 0.01), ("down", -0.02))
        for x in (1, 2, 30)
    ]
    found = judged(ALONE | {"statistic": "slope", "above": 0, "each_panel": True}, *parts)
    assert found["verdict"].tolist() == ["holds", "does not hold"]
    assert found["effect"].tolist() == pytest.approx([0.01, -0.02])


def test_series_are_compared_only_where_both_were_measured():
    parts = [made_up("a", [0.6] * 3, 1), made_up("a", [0.0] * 3, 2), made_up("b", [0.5] * 3, 1)]
    assert verdict(BEATS | {"above": 0}, *parts) == ["holds"]


def test_gains_are_paired():
    base = np.array([0.1, 0.5, 0.9])
    parts = [made_up("a", base + gain, panel=p) for p, gain in (("many", 0.05), ("few", 0.01))]
    parts += [made_up("b", base, panel=panel) for panel in ("many", "few")]
    claim = BEATS | {"gain_of": ["a", "b"], "of": {"panel": "many"}, "minus": {"panel": "few"}}
    assert verdict(claim | {"above": 0}, *parts) == ["holds"]


def test_runs_that_share_a_seed_are_pairs_and_others_get_welchs_interval():
    first = [11.0, 52.0, 94.0, 7.0]
    second = [10.0, 50.0, 91.0]
    parts = made_up("a", first), made_up("b", second)[::-1]
    paired = stats.ttest_rel(first[:3], second).confidence_interval()
    assert interval(BEATS, *parts) == pytest.approx((2, *paired))
    welch = tuple(stats.ttest_ind(first, second, equal_var=False).confidence_interval())
    assert interval(BEATS | {"paired": False}, *parts)[1:] == pytest.approx(welch)
    assert interval(BEATS, parts[0], made_up("b", second, first_seed=9))[1:] == pytest.approx(welch)


@pytest.mark.parametrize("replicates", [3, *soak.also(10)])
def test_intervals_cover_a_known_effect_95_times_in_100(replicates):
    rng = np.random.default_rng(1)
    parts = []
    for panel in range(200):
        luck = rng.normal(0, 5, replicates)
        parts += [made_up("a", luck + rng.normal(2, 1, replicates), panel=f"p{panel}")]
        parts += [made_up("b", luck, panel=f"p{panel}")]
    points = plotted_numbers({"plots": [ALONE]}, pd.concat(parts, ignore_index=True), {})
    claims = judged(BEATS | {"above": 0, "each_panel": True}, *parts)
    for found in (claims, points[points["series"] == "a"]):
        assert ((found["low"] < 2) & (found["high"] > 2)).mean() == pytest.approx(0.95, abs=0.04)


def test_a_time_never_reached_goes_into_no_mean():
    parts = [made_up("a", [900, np.inf, 900], 1), made_up("a", [30, 31, 32], 2)]
    parts += [made_up("b", [50, 50, 50], 1), made_up("b", [10, 10, 10], 2)]
    found = judged(BEATS | {"above": 0}, *parts)
    assert (found["effect"][0], found["censored"][0]) == (21, 1)
    assert verdict(ALONE | {"above": 0}, parts[0]) == ["not tested"]
    points = plotted_numbers({"plots": [ALONE]}, pd.concat(parts, ignore_index=True), {})
    np.testing.assert_array_equal(points[["censored", "mean"]][:2], [[1, np.nan], [0, 31]])


def test_a_share_counts_a_time_never_reached_as_late():
    claim = ALONE | {"statistic": "share", "where": {"below": 41}}
    expected = stats.binomtest(8, 10).proportion_ci(method="wilson")
    assert interval(claim, made_up("a", [5] * 8 + [41, np.inf])) == pytest.approx((0.8, *expected))


def test_sooner_counts_who_was_first_and_a_time_never_reached_is_the_later():
    claim = BEATS | {"statistic": "sooner"}
    first = made_up("a", [10, 500, 30, np.inf, 25, np.inf])
    second = made_up("b", [11, np.inf, 31, 5, 25, np.inf])
    expected = stats.binomtest(3, 4).proportion_ci(method="wilson")
    assert interval(claim, first, second) == pytest.approx((0.75, *expected))
    ties = made_up("a", [25] * 4), made_up("b", [25] * 4)
    assert verdict(claim | {"above": 0.5}, *ties) == ["inconclusive"]


def test_a_claim_needs_the_replicates_that_its_figure_asks_for():
    claim = ALONE | {"above": 0}
    data = made_up("a", [0.5, 0.6, 0.7, 0.6])
    assert judge([claim], data, AS_PUBLISHED, replicates=4).loc[0, "verdict"] == "holds"
    too_few = judge([claim], data, AS_PUBLISHED, replicates=5).loc[0]
    assert too_few["verdict"] == "not tested"
    assert too_few["effect"] == pytest.approx(0.6)


def test_recovered_images_are_counted_and_not_averaged():
    claim = ALONE | {"statistic": "count", "where": {"above": 25}}
    images = made_up("a", [99, 99, 24, 20])
    assert verdict(claim | {"above": 1}, images.assign(replicate=0)) == ["not tested"]
    runs = [images.assign(replicate=seed) for seed in range(3)]
    assert interval(claim, *runs) == (2, 2, 2)
