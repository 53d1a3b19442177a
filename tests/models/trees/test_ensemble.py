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
