"""What a band means, on simulated replicates. Each value of x is an experiment of its own."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from vfl_repro import UserError
from vfl_repro.analysis.figures import bands, plots
from vfl_repro.analysis.statistics import in_range, student

EXPERIMENTS = 500


def table(series, measure="score"):
    """`series` has an array of (replicates, x) for each name."""
    parts = [
        pd.DataFrame(values).melt(var_name="x", ignore_index=False).assign(series=name)
        for name, values in series.items()
    ]
    return pd.concat(parts).reset_index(names="replicate").assign(measure=measure, panel="p")


def spec(measure="score", **keys):
    return {"plots": [{"measure": measure, "kind": "curves", **keys}]}


def points(series, measure="score", **keys):
    numbers = bands.plotted_numbers(spec(measure, **keys), table(series, measure), {})
    return {name: rows.reset_index() for name, rows in numbers.groupby("series")}


def width(rows):
    return (rows["high"] - rows["low"]).to_numpy()


def draws(replicates, spreads, seed=0):
    """Series of mean 0 with these spreads of their own, and the luck that they share."""
    rng = np.random.default_rng(seed)
    luck = rng.normal(0, 10, (replicates, EXPERIMENTS))
    series = {name: luck + rng.normal(0, spread, luck.shape) for name, spread in spreads.items()}
    return series, luck


@pytest.mark.parametrize(("replicates", "count"), [(3, 2), (10, 2), (10, 4)])
def test_a_band_covers_the_mean_at_these_replicates_level_95_times_in_100(replicates, count):
    series, luck = draws(replicates, dict.fromkeys("abcd"[:count], 1))
    found = points(series)["a"]
    covered = (found["low"] < luck.mean(0)) & (luck.mean(0) < found["high"])
    assert covered.mean() == pytest.approx(0.95, abs=0.03)
    assert np.median(width(found)) < np.median(width(points(series, compare=None)["a"])) / 8


def test_a_series_that_varies_much_does_not_hide_the_lead_of_the_named_ones():
    series, _ = draws(10, {"a": 1, "b": 1, "wild": 20})
    series["a"] += 3
    named = points(series, compare=["a", "b"])
    assert (named["a"]["low"] > named["b"]["high"]).mean() > 0.95
    everything = points(series)
    assert (everything["a"]["low"] > everything["b"]["high"]).mean() < 0.05

    paired = stats.ttest_rel(series["a"], series["b"]).confidence_interval()
    np.testing.assert_allclose(named["a"][["difference_low", "difference_high"]].T, paired)
    assert named["b"]["difference"].isna().all()
    wild = student(series["wild"] - (series["a"] + series["b"]) / 2)
    np.testing.assert_allclose(width(named["wild"]), wild.high - wild.low)


def test_two_bands_are_apart_only_where_the_paired_test_finds_a_difference():
    series, _ = draws(5, {"a": 1, "b": 3})
    found = points(series)
    apart = (found["a"]["low"] > found["b"]["high"]) | (found["b"]["low"] > found["a"]["high"])
    assert 0 < apart.mean() < 0.05
    assert (stats.ttest_rel(series["a"], series["b"]).pvalue[apart] < 0.05).all()


def test_points_along_a_line_can_be_what_is_compared():
    values = np.add.outer([0.0, 10, 30], [1, 2, 4])
    found = points({"a": values}, compare="x")["a"]
    np.testing.assert_allclose(found["mean"], values.mean(0))
    np.testing.assert_allclose(width(found), 0, atol=1e-9)


def test_a_series_that_shares_no_replicate_keeps_students_interval():
    own = np.array([[1.0], [2], [6], [np.nan], [np.nan], [np.nan]])
    series = {"a": own, "b": own[::-1], "never": np.full((6, 1), np.inf)}
    plain = student(own)
    assert width(points(series)["a"]) == pytest.approx(plain.high - plain.low)
    assert bands.described(spec(), table(series)) == []


def test_the_caption_and_the_picture_say_what_was_compared():
    series = {name: np.random.default_rng(0).random((3, 4)) for name in ("E-TS", "TS", "other")}
    chosen = spec(compare=["E-TS", "TS"])
    caption = " ".join(bands.described(chosen, table(series)))
    assert "mean over E-TS and TS taken out (Cousineau-Morey)" in caption
    assert "paired difference from TS" in caption
    _, strip = plots.draw(chosen, bands.plotted_numbers(chosen, table(series), {})).axes
    assert strip.get_ylabel() == "E-TS − TS"
    with pytest.raises(UserError, match="compare: TS is not valid"):
        points(series, compare="TS")


def test_a_band_stays_within_what_its_quantity_can_be():
    series = {"a": [[0.0], [0.1], [1.0]], "b": [[1.0], [0.0], [0.0]]}
    found = points(series, "asr_by_epoch", compare=["a", "b"])["a"]
    assert (found["low"][0], found["high"][0]) == (0, 1)
    assert found["difference_low"][0] < 0
    assert in_range([-1, 9], "regret", [0, 5]).tolist() == [0, 9]
    assert in_range([-1, 9], "final_mean", [0.5]).tolist() == [0, 1]
    assert in_range([-1, 9], "leak_r2", [0.5]).tolist() == [-1, 1]
    assert in_range([-1, 2], "gain_in_asr", [0.5]).tolist() == [-1, 2]
    assert in_range([40, 120], "accuracy", [90]).tolist() == [40, 120]
