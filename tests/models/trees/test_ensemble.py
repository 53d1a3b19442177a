import math

import numpy as np
import pytest

from tests.models.trees.random_trees import random_ensemble, random_rows
from vfl_repro.models.trees.ensemble import LEAF, NUMERIC


def walked(ensemble, row):
    scores = ensemble.base.copy()
    for node in ensemble.roots:
        while ensemble.column[node] != LEAF:
            value = row[ensemble.column[node]]
            if math.isnan(value):
                left = ensemble.missing_left[node]
            elif ensemble.category_set[node] == NUMERIC:
                left = value <= ensemble.threshold[node]
            else:
                codes = np.flatnonzero(ensemble.sets[ensemble.category_set[node]])
                left = math.floor(value) in codes
            node = ensemble.left[node] if left else ensemble.right[node]
        scores += ensemble.value[node]
    return scores


@pytest.mark.parametrize("seed", range(5))
def test_the_scores_are_those_of_a_walk_down_each_tree(seed):
    ensemble = random_ensemble(seed, classes=3, categorical=[1])
    rows = random_rows(seed, 40, categorical=[1])
    rows[:3, 1] = [-1, 9, 1.5]
    assert np.allclose(ensemble.scores(rows), [walked(ensemble, row) for row in rows])


def test_a_clip_is_taken_into_the_splits():
    ensemble = random_ensemble(0, trees=20)
    rows = random_rows(0, 200)
    low, high = np.float32([[-1, -0.1, 0.5, -2], [0.5, 0.2, 0.5, 2]])
    expected = ensemble.scores(np.nan_to_num(rows, nan=-9).clip(low, high))
    assert np.array_equal(ensemble.clipped(low, high).scores(rows), expected)
