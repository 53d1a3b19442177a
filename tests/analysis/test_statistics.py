import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from vfl_repro.analysis.statistics import block_means, bootstrap, wilson


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_wilsons_bounds_are_two_standard_errors_from_the_share(counts):
    share, *bounds = wilson(*counts)
    for bound in bounds:
        error = np.sqrt(bound * (1 - bound) / counts[1])
        assert abs(share - bound) == pytest.approx(1.959964 * error, abs=1e-6)


def test_an_arm_without_trials_has_no_share():
    np.testing.assert_array_equal(wilson([1, 0], [2, 0]).mean, [0.5, np.nan])
    assert wilson([], []).low.shape == (0,)


def test_bootstrap_is_close_to_students_interval_on_many_values():
    values = np.random.default_rng(0).normal(size=200)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert bootstrap(values) == pytest.approx((values.mean(), *expected), abs=0.02)


def test_one_seed_has_no_interval_and_gaps_are_left_out():
    assert np.isnan(bootstrap([0.3]).low)
    assert bootstrap([[1.0, np.nan], [3.0, 5.0]]).mean.tolist() == [2.0, 5.0]
    x, y = block_means([1, 2, 3, 4, 5], [1.0, 3.0, np.nan, 4.0, 7.0], 2)
    assert (x.tolist(), y.tolist()) == ([2, 4, 5], [2.0, 4.0, 7.0])
