"""Random problems for the solver, and their answers by trying everything.

`python -m tests.evasion.exact.enumeration COUNT` compares far more of them than the tests do.
"""

import sys
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np

from tests.models.trees.random_trees import CODES, THRESHOLDS, random_ensemble, random_rows
from vfl_repro.evasion.exact.room import Room
from vfl_repro.evasion.exact.solver import Solver
from vfl_repro.models.trees.ensemble import LEAF
from vfl_repro.models.trees.top import TreeTop

WIDTH = 6
ROWS = 8
LEVELS = np.float32([-1.5, -0.25, 0.25, 1.0])
FLAGS = np.float32([[1, 0], [0, 1], [0, 0]])
POINTS = np.float32([*THRESHOLDS, *range(CODES + 1)])
NUMBERS = np.concatenate([POINTS, np.nextafter(POINTS, 9), np.nextafter(POINTS, -9)])


def random_problem(seed):
    """An ensemble, a room, each row's goal, and whether that is a target."""
    rng = np.random.default_rng(seed)
    answers = seed % 3 == 0
    categorical = [2] if rng.random() < 0.5 else []
    ensemble = random_ensemble(
        seed,
        width=WIDTH,
        trees=rng.integers(1, 7 if answers else 25),
        depth=rng.integers(1, 4 if answers else 6),
        classes=rng.choice([2, 2, 3, 5]),
        categorical=categorical,
    )
    # Whole leaves tie exactly, and tenths tie up to rounding.
    if unit := rng.choice([0, 0, 1, 0.1]):
        ensemble = replace(
            ensemble, value=unit * ensemble.value.round(), base=unit * ensemble.base.round()
        )
    room = Room.closed(random_rows(seed, ROWS, WIDTH, categorical))
    columns = rng.permutation(4)[: rng.integers(1, 4)]
    if answers:
        room.answered[columns] = True
    else:
        radius = rng.choice([0.25, 0.5, 0.8, 9], (ROWS, len(columns)))
        room.low[:, columns] = room.clean[:, columns] - radius
        room.high[:, columns] = room.clean[:, columns] + radius
        room.missing[columns] = rng.random(len(columns)) < 0.4
        if rng.random() < 0.5:
            room.clean[:, 4:] = FLAGS[rng.integers(len(FLAGS), size=ROWS)]
            room.low[:, 4:] = 0
            room.high[:, 4:] = 1
            room = replace(room, levels={columns[0]: LEVELS}, groups=[(np.array([4, 5]), FLAGS)])
    targeted = bool(rng.random() < 0.5)
    shifts = rng.integers(1, ensemble.classes, ROWS) * targeted
    return ensemble, room, (ensemble.predict(room.clean) + shifts) % ensemble.classes, targeted


def allows(room, row, column, value):
    own = room.clean[row, column]
    if np.isnan(value):
        return room.missing[column] or np.isnan(own)
    within = room.low[row, column] <= value <= room.high[row, column]
    return value == own or (within and value in room.levels.get(column, [value]))


def every_row(ensemble, room, row):
    """One for each way in which the trees can see what may be sent."""
    per_column = []
    for column in range(4):
        ends = [array[row, column] for array in (room.clean, room.low, room.high)]
        tried = np.float32([*NUMBERS, *LEVELS, *ends, np.nan])
        values = np.float32([value for value in tried if allows(room, row, column, value)])
        sides = ensemble.goes_left(np.flatnonzero(ensemble.column == column), values[:, None])
        per_column.append({bytes(side): value for side, value in zip(sides, values, strict=True)})
    flags = FLAGS if room.groups else room.clean[row : row + 1, 4:]
    firsts = product(*(values.values() for values in per_column))
    return np.float32([[*first, *last] for first in firsts for last in flags])


def leaves_in_reach(ensemble, room, row, node):
    column = ensemble.column[node]
    if column == LEAF:
        return [node]
    children = [ensemble.right[node], ensemble.left[node]]
    if not room.answered[column]:
        children = [children[int(ensemble.goes_left(node, room.clean[row, column]))]]
    return [leaf for child in children for leaf in leaves_in_reach(ensemble, room, row, child)]


def every_score(ensemble, room, row):
    """(ways, classes), for every way in which the row can end."""
    if not room.answered.any():
        return ensemble.scores(every_row(ensemble, room, row))
    in_reach = [leaves_in_reach(ensemble, room, row, root) for root in ensemble.roots]
    return ensemble.base + ensemble.value[list(product(*in_reach))].sum(1)


def best_lead(scores, goal, targeted):
    """Of the class `goal`, at the best of these scores for the attacker."""
    leads = scores[:, goal] - np.delete(scores, goal, axis=1).max(1)
    return leads.max() if targeted else leads.min()


def compare_at_the_edge(seed):
    """The hardest rows: the best that can be sent only just wins, or only just loses."""
    ensemble, room, goals, targeted = random_problem(seed)
    room = room.of(slice(1))
    lead = best_lead(every_score(ensemble, room, 0), goals[0], targeted)
    for margin in (-1e-6, 1e-6):
        base = ensemble.base + (margin - lead) * (np.arange(ensemble.classes) == goals[0])
        solution = Solver(TreeTop(replace(ensemble, base=base))).solve(room, goals[:1], targeted)
        assert solution.flipped[0] == ((margin > 0) == targeted) != solution.proved[0], seed


def compare(seed):
    """Asserts that no answer is wrong. Counts the answers of each kind."""
    ensemble, room, goals, targeted = random_problem(seed)
    solution = Solver(TreeTop(ensemble)).solve(room, goals, targeted)
    counts = Counter()
    for row, goal in enumerate(goals):
        scores = every_score(ensemble, room, row)
        if room.answered.any():
            in_reach = [leaves_in_reach(ensemble, room, row, root) for root in ensemble.roots]
            evidence = ensemble.base + ensemble.value[solution.leaves[row]].sum(0)
            is_valid = all(map(list.__contains__, in_reach, solution.leaves[row]))
        else:
            sent = solution.sent[row]
            (evidence,) = ensemble.scores(sent[None])
            is_valid = all(allows(room, row, *cell) for cell in enumerate(sent))
            is_valid &= not room.groups or (sent[4:] == FLAGS).all(1).any()
        can_flip = ((scores.argmax(1) == goal) == targeted).any()
        if solution.flipped[row]:
            assert is_valid, seed
            assert (evidence.argmax() == goal) == targeted, seed
            assert not solution.proved[row], seed
            counts["flipped"] += 1
        elif solution.proved[row]:
            assert not can_flip, seed
            counts["proved"] += 1
        else:  # only a tie among free answers that rounding could tip
            assert (ensemble.value % 1).any() or (ensemble.base % 1).any(), seed
            assert room.answered.any(), seed
            assert abs(best_lead(scores, goal, targeted)) < 1e-9, seed
            counts["undecided"] += 1
    return counts


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]))
    print(sum(map(compare, seeds), Counter()))
    for seed in seeds:
        compare_at_the_edge(seed)
