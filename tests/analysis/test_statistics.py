import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from vfl_repro.analysis.statistics import block_means, bootstrap, wilson


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_wilson_is_scipys(counts):
    expected = stats.binomtest(*counts).proportion_ci(method="wilson")
    assert wilson(*counts)[1:] == pytest.approx((expected.low, expected.high), abs=1e-6)


def test_bootstrap_is_close_to_scipys():
    values = np.random.default_rng(0).normal(size=30)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert bootstrap(values) == pytest.approx((values.mean(), *expected), abs=0.03)


def test_one_seed_has_no_interval_and_gaps_are_left_out():
    assert np.isnan(bootstrap([0.3]).low)
    assert bootstrap([[1.0, np.nan], [3.0, 5.0]]).mean.tolist() == [2.0, 5.0]
    x, y = block_means([1, 2, 3, 4, 5], [1.0, 3.0, np.nan, 4.0, 7.0], 2)
    assert (x.tolist(), y.tolist()) == ([2, 4, 5], [2.0, 4.0, 7.0])
