from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.evasion.exact.enumeration import compare, compare_at_the_edge, random_problem
from tests.models.trees.random_trees import random_ensemble, random_rows
from vfl_repro.evasion.exact import choices, search
from vfl_repro.evasion.exact.room import Room, rows_reaching
from vfl_repro.evasion.exact.solver import Solver
from vfl_repro.models.trees.ensemble import LEAF, NUMERIC, Ensemble
from vfl_repro.models.trees.top import TreeTop

ZERO = np.zeros(1, np.int64)


def stumps(pairs, base=(0.0, 0.0), **more):
    """Each has one split at 0 on the only column, and adds one of its pair to the second class."""
    count = 3 * len(pairs)
    nodes = np.arange(count)
    is_root = nodes % 3 == 0
    value = np.zeros((count, 2))
    value[~is_root, 1] = np.ravel(pairs)
    return Ensemble(
        roots=nodes[is_root],
        column=np.where(is_root, 0, LEAF),
        threshold=np.zeros(count, np.float32),
        left=nodes + is_root,
        right=nodes + 2 * is_root,
        missing_left=np.zeros(count, bool),
        category_set=np.full(count, NUMERIC),
        sets=np.zeros((0, 0), bool),
        value=value,
        base=np.array(base),
        width=1,
        **more,
    )


def outcome(ensemble, high=None, library=None, missing=False):
    """For the value -1 of class 0, which may rise to `high`. With None, splits are answered."""
    room = Room.closed(np.float32([[-1]]))
    room.answered[:] = high is None
    room.missing[:] = missing
    if high is not None:
        room.low[:] = -1
        room.high[:] = high
    solution = Solver(TreeTop(ensemble, library)).solve(room, ZERO, targeted=False)
    return "flipped" if solution.flipped[0] else "proved" if solution.proved[0] else "undecided"


def test_random_ensembles_get_the_answers_of_enumeration():
    counts = sum(map(compare, range(45)), Counter())
    assert min(counts["flipped"], counts["proved"]) > 80 > 8 * counts["undecided"]


def test_rows_that_only_just_flip_or_stand_are_settled_right():
    for seed in range(100, 145):
        compare_at_the_edge(seed)


def test_a_value_must_pass_the_threshold_or_go_missing():
    ensemble = stumps([(-1.3, 0.7)])
    assert outcome(ensemble, high=0) == "proved"
    assert outcome(ensemble, high=np.nextafter(np.float32(0), 1)) == "flipped"
    assert outcome(ensemble, high=0, missing=True) == "flipped"


def test_free_answers_flip_what_no_single_row_can():
    ensemble = stumps([(-2.1, 1.1), (1.1, -2.1)])
    assert outcome(ensemble, high=9) == "proved"
    assert outcome(ensemble) == "flipped"


def test_a_lead_within_rounding_is_left_to_the_library_or_undecided():
    ensemble = stumps([(-1, 1), (-1, -1e-8), (-1, -1)], precision=2.0**-24)

    def rounds_up(rows):
        return ensemble.scores(rows) + np.array([0, 2e-8])

    assert outcome(ensemble, high=9) == "proved"
    assert outcome(ensemble, high=9, library=rounds_up) == "flipped"
    assert outcome(ensemble) == "undecided"


@pytest.mark.parametrize(("votes", "expected"), [(5, "proved"), (6, "flipped")])
def test_a_forest_s_tie_goes_to_the_first_class(votes, expected):
    pairs = [(0, 0.1)] * votes + [(0, 0)] * (10 - votes)
    forest = stumps(pairs, base=(0.5, 0), outputs="probabilities")
    assert outcome(forest, library=forest.scores) == expected


@pytest.mark.parametrize(("module", "limit"), [(search, "MOST_WORK"), (choices, "MOST_FITS")])
def test_a_limit_leaves_rows_undecided_and_proves_none_of_them(monkeypatch, module, limit):
    problems = [random_problem(seed) for seed in (1, 2, 4, 5, 7, 8)]

    def solved(kind):
        solutions = [Solver(TreeTop(ensemble)).solve(*rest) for ensemble, *rest in problems]
        return np.concatenate([getattr(solution, kind) for solution in solutions])

    truth = solved("proved")
    monkeypatch.setattr(module, limit, -1)
    proved = solved("proved")
    assert (proved <= truth).all()
    assert proved.sum() < truth.sum()
    assert not (solved("flipped") & truth).any()


@pytest.mark.parametrize("answers", [False, True])
def test_a_library_that_disagrees_is_noticed(answers):
    ensemble = stumps([(-1.3, 0.7)])
    room = Room.closed(np.float32([[-1]]))
    room.answered[:] = answers
    room.missing[:] = not answers
    solver = Solver(TreeTop(ensemble, stumps([(-1.3, -0.7)]).scores))
    solution = solver.solve(room, ZERO, targeted=False)
    assert solver.contradicted
    assert answers or not (solution.flipped[0] or solution.proved[0])


def test_a_row_is_found_for_every_leaf_that_one_can_reach():
    ensemble = random_ensemble(0, trees=12, depth=5, categorical=[1])
    ensemble = replace(ensemble, threshold=ensemble.threshold + np.float32(0.1))
    rows = random_rows(0, 2000, categorical=[1])
    leaves = np.unique(ensemble.leaves(rows))
    found = ensemble.leaves(rows_reaching(ensemble, leaves, rows[0], missing=True))
    assert (found[np.arange(len(leaves)), ensemble.tree[leaves]] == leaves).all()
