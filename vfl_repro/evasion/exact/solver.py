"""Settles rows against an ensemble: each is flipped, with evidence, or proved safe.

The cheap step gives every tree its worst leaf within reach. That is exact where splits are
answered freely, and elsewhere a bound. What it leaves open meets a greedy search, and then branch
and bound. A row is undecided only if that runs out of work, or rounding could tip it unseen.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from vfl_repro.evasion.exact.choices import Choices, of_answers, of_edits
from vfl_repro.evasion.exact.room import Reached, Room, reach, rows_reaching
from vfl_repro.evasion.exact.search import Result, Search
from vfl_repro.models.trees.top import TreeTop
from vfl_repro.support.progress import check_time

BLOCK_VALUES = 2**22  # rows times nodes times classes
BLOCK_LEAVES = 1024
OWN_ROUNDING = 1e-10  # of the search's sums in float64, relative to the largest score
GRAIN = 2.0**-8  # sums of its multiples are not rounded
FEW_STEPS = 8  # that round, from the stored base score to a sum and from that to a probability


@dataclass(frozen=True, kw_only=True)
class Solution:
    """What is known of each row. One that is neither flipped nor proved is undecided.

    Args:
        flipped: Whether the parties can reach their goal.
        proved: Whether they cannot.
        sent: (rows, width): the row that flips it. The clean one where splits are answered.
        leaves: (rows, trees): where a flipped row ends, if splits are answered.
    """

    flipped: np.ndarray
    proved: np.ndarray
    sent: np.ndarray
    leaves: np.ndarray


class Solver:
    """For one ensemble, whose own library checks every flip.

    Attributes:
        contradicted: Whether the library has ever disagreed with the plain form.
    """

    def __init__(self, top: TreeTop) -> None:
        self.top = top
        self.ensemble = ensemble = top.ensemble
        largest = np.maximum.reduceat(np.abs(ensemble.value), ensemble.roots).sum(0)
        self.largest = float(max((largest + np.abs(ensemble.base)).max(), 1))
        self.tolerance = ensemble.slack + OWN_ROUNDING * self.largest + self._rounding
        self.contradicted = False
        self._unchecked = np.ones(len(ensemble.column), bool)

    @property
    def _rounding(self) -> float:
        """That of turning logits into the probability which meets a threshold."""
        return self.top.decision.rounding if self.ensemble.outputs == "logits" else 0.0

    @cached_property
    def _signs(self) -> np.ndarray:
        """(classes, classes): 1 where the row's class wins a tie, and -1 where the column's."""
        order = np.arange(self.ensemble.classes)
        first_wins = np.sign(order - order[:, None])
        return -first_wins if self.top.decision.positive else first_wins

    @cached_property
    def _base(self) -> np.ndarray:
        """(classes, classes): each one's lead over each other before any leaf, less a threshold's.

        Where the library adds without rounding, as with a forest's whole votes, a tie is exact
        and goes to the first class, or at a threshold to the positive. Half a vote then stands for
        that rule.
        """
        ensemble = self.ensemble
        is_divided = ensemble.outputs == "probabilities" and self.top.library is not None
        grain = GRAIN / len(ensemble.roots) if is_divided else GRAIN
        grains = np.append(ensemble.value, ensemble.base) / grain
        leads = ensemble.base[:, None] - ensemble.base - self.top.border * self._signs
        if np.abs(grains - grains.round()).max() > 1e-12 or grain < 4 * self.tolerance:
            return leads
        threshold = self.top.decision.threshold
        if threshold is not None and not self._can_tie(threshold, is_divided):
            return leads
        return leads + grain / 2 * self._signs

    def _can_tie(self, threshold: float, is_divided: bool) -> bool:
        """Whether some sum without rounding is exactly at the threshold."""
        if self.ensemble.outputs == "logits":
            return threshold == 0.5
        trees = len(self.ensemble.roots) if is_divided else 1
        return round(threshold * trees / GRAIN) * GRAIN / trees == threshold

    def solve(self, room: Room, goals: np.ndarray, targeted: bool) -> Solution:
        """`goals` has each row's class to reach if `targeted`, or else to leave."""
        count = len(goals)
        solution = Solution(
            flipped=np.zeros(count, bool),
            proved=np.zeros(count, bool),
            sent=room.clean.copy(),
            leaves=np.tile(self.ensemble.roots, (count, 1)),
        )
        step = max(1, BLOCK_VALUES // self.ensemble.value.size)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            views = Solution(**{name: array[rows] for name, array in vars(solution).items()})
            self._settle(room.of(rows), goals[rows], targeted, views)
        if room.answered.any():
            self._check_leaves(solution.leaves, room.clean)
        elif solution.flipped.any():
            flipped = np.flatnonzero(solution.flipped)
            holds = (self._decisions(solution.sent[flipped]) == goals[flipped]) == targeted
            solution.flipped[flipped] = holds
            self.contradicted |= not holds.all()
        return solution

    def _settle(self, room: Room, goals: np.ndarray, targeted: bool, solution: Solution) -> None:
        check_time()
        ensemble = self.ensemble
        reached = reach(ensemble, room)
        starts = reached.starts.ravel()
        sizes = np.diff(reached.starts[:, 0], append=len(reached.leaves))
        values = ensemble.value[reached.leaves]
        own = values[np.arange(len(values)), np.repeat(goals, sizes), None]
        # Each class's lead over the goal if targeted, and else the goal's over each class.
        leads = values - own if targeted else own - values
        base = self._base.T[goals] if targeted else self._base[goals]
        least = np.minimum.reduceat(leads, starts).reshape(*reached.starts.shape, -1)
        bounds = base + least.sum(1)
        is_goal = np.arange(ensemble.classes) == goals[:, None]
        bounds[is_goal] = -np.inf if targeted else np.inf
        solution.proved[:] = (bounds.max(1) if targeted else bounds.min(1)) > self.tolerance

        if room.answered.any():
            nearest = np.repeat(bounds.argmin(1), sizes)
            costs = leads.sum(1) if targeted else leads[np.arange(len(leads)), nearest]
            worst = _cheapest(reached, costs)
            solution.leaves[:] = reached.leaves[worst]
            ends = np.where(is_goal, bounds, base + leads[worst].sum(1))
            solution.flipped[:] = (ends.max(1) if targeted else ends.min(1)) < -self.tolerance

        for row in np.flatnonzero(~solution.proved & ~solution.flipped).tolist():
            check_time()
            alone = room.of(slice(row, row + 1))
            goal = int(goals[row])
            if room.answered.any():
                choices = of_answers(ensemble, reached.of(row))
            else:
                choices = of_edits(ensemble, reached.of(row), alone)
            if targeted:
                contests = [(goal, np.flatnonzero(~is_goal[row]))]
            else:
                hopeful = np.argsort(bounds[row])[: (bounds[row] <= self.tolerance).sum()]
                contests = [(winner, np.array([goal])) for winner in hopeful.tolist()]
            point, decided = _first_win(
                [self._search(choices, alone, *contest) for contest in contests]
            )
            solution.proved[row] = point is None and decided
            if point is not None:
                solution.flipped[row] = True
                solution.sent[row] = choices.row_at(point, alone.clean[0])
                solution.leaves[row] = choices.leaves[choices.leaves_at(point)]

    def _search(self, choices: Choices, room: Room, winner: int, rivals: np.ndarray) -> Search:
        values = self.ensemble.value[choices.leaves]
        judge = self._judge_answers if room.answered.any() else partial(self._judge_edits, room)
        return Search(
            choices,
            values[:, rivals] - values[:, [winner]],
            self._base[rivals, winner],
            tolerance=self.tolerance,
            judge=partial(judge, choices, winner, rivals),
        )

    def _judge_edits(
        self, room: Room, choices: Choices, winner: int, rivals: np.ndarray, point: np.ndarray
    ) -> bool:
        """The model itself settles a near tie."""
        return self._decisions(choices.row_at(point, room.clean[0])[None])[0] not in rivals

    def _judge_answers(
        self, choices: Choices, winner: int, rivals: np.ndarray, point: np.ndarray
    ) -> bool | None:
        """No row stands for free answers, so this bounds the rounding of just these leaves."""
        ensemble = self.ensemble
        terms = np.vstack([ensemble.base, ensemble.value[choices.leaves[choices.leaves_at(point)]]])
        # In whatever order they are added, no sum on the way is larger.
        largest = np.maximum(terms.clip(min=0).sum(0), -terms.clip(max=0).sum(0))
        additions = np.count_nonzero(terms, axis=0)
        errors = ensemble.precision * (additions + FEW_STEPS) * np.maximum(largest, 1)
        doubt = errors[rivals] + errors[winner] + OWN_ROUNDING * self.largest + self._rounding
        leads = terms.sum(0)[rivals] - terms.sum(0)[winner]
        leads -= self.top.border * self._signs[rivals, winner]
        if (leads > doubt).any():
            return False
        return True if (leads < -doubt).all() else None

    def _decisions(self, rows: np.ndarray) -> np.ndarray:
        return self.top.classes(self.top.replay(rows))

    def _check_leaves(self, leaves: np.ndarray, clean: np.ndarray) -> None:
        """Each leaf that an answer rests on is tried once on the library, with a row of its own."""
        if self.top.library is None:
            return
        new = np.unique(leaves[self._unchecked[leaves]])
        for start in range(0, len(new), BLOCK_LEAVES):
            check_time()
            block = new[start : start + BLOCK_LEAVES]
            rows = rows_reaching(self.ensemble, block, clean[0], self.top.takes_missing)
            gaps = self.top.replay(rows) - self.ensemble.scores(rows)
            self.contradicted |= not np.ptp(gaps, axis=1).max() <= self.tolerance
            self._unchecked[block] = False


def _cheapest(reached: Reached, costs: np.ndarray) -> np.ndarray:
    """(rows, trees): the place among the reached leaves of the one that costs least."""
    starts = reached.starts.ravel()
    least = np.repeat(np.minimum.reduceat(costs, starts), np.diff(starts, append=len(costs)))
    places = np.flatnonzero(costs == least)
    return places[np.searchsorted(places, reached.starts)]


def _first_win(searches: list[Search]) -> Result:
    """All are tried greedily, before any is run to its end."""
    for search in searches:
        if (point := search.greedy()) is not None:
            return Result(point, decided=True)
    decided = True
    for search in searches:
        result = search.run()
        if result.point is not None:
            return result
        decided &= result.decided
    return Result(None, decided)
