import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro.analysis.statistics import block_means, wilson


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_wilsons_bounds_are_two_standard_errors_from_the_share(counts):
    share, *bounds = wilson(*counts)
    for bound in bounds:
        error = np.sqrt(bound * (1 - bound) / counts[1])
        assert abs(share - bound) == pytest.approx(1.959964 * error, abs=1e-6)


def test_an_arm_without_trials_has_no_share():
    np.testing.assert_array_equal(wilson([1, 0], [2, 0]).mean, [0.5, np.nan])
    assert wilson([], []).low.shape == (0,)


def test_block_means_leave_gaps_out():
    x, y = block_means([1, 2, 3, 4, 5], [1.0, 3.0, np.nan, 4.0, 7.0], 2)
    assert (x.tolist(), y.tolist()) == ([2, 4, 5], [2.0, 4.0, 7.0])
