from collections.abc import Sequence
from typing import Literal

import numpy as np
import pytest

from vfl_repro import UserError
from vfl_repro.support.settings import Count, Positive, Proportion, checked


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (Count, 1e3, 1000),
        (Count, np.int64(4), 4),
        (Count | None, None, None),
        (Positive, 3, 3.0),
        (Sequence[Positive], 0.5, (0.5,)),
        (Sequence[Count], np.array([1, 2]), (1, 2)),
        (Sequence[Count], None, ()),
    ],
)
def test_a_value_is_taken_in_the_forms_that_people_write(kind, given, expected):
    found = checked("key", given, kind)
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (Count, True, "a whole number of at least 1"),
        (Count, "5", "a whole number of at least 1"),
        (Count | None, 2.5, "a whole number of at least 1"),
        (Positive, float("nan"), "a number above 0"),
        (Proportion, 2, "a number of at least 0 and at most 1"),
        (Sequence[Positive], [1, -2], "key=-2 is not valid"),
        (bool, 1, "true or false"),
        (Literal["regret", "asr"], "regrets", "Did you mean 'regret'"),
        (Literal["regret"], "regrets", "Did you mean 'regret'"),
    ],
)
def test_a_wrong_value_gets_a_plain_message(kind, given, message):
    with pytest.raises(UserError, match=message):
        checked("key", given, kind)
