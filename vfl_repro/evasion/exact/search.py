"""Finds a choice at which no rival leads the goal, or shows that there is none.

It is branch and bound. The bound gives each tree its own best leaf, and first moves cost between
the trees that read the same variable until they agree on it (dual decomposition: Sontag,
Globerson and Jaakkola 2011). That approaches the linear relaxation of the usual MILP. Moved cost
cancels at every real choice, so the bound is sound wherever the moving stops, and no solver's
tolerance is trusted.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vfl_repro.evasion.exact.choices import Choices
from vfl_repro.support.progress import check_time

MOST_WORK = 2**29  # values that one search may touch, which takes some CPU seconds
WORK_OF_A_CALL = 4000  # what NumPy's overhead is worth, in values
HEADWAY = 0.15  # of what the bound still lacks. A sweep that gains less is the last
MOST_SWEEPS = 30
NARROWED = 0.7  # if no more than this share of the options is left, a part is not yet split


class Result(NamedTuple):
    """A `point` that wins. Without one, `decided` says that there is none."""

    point: np.ndarray | None
    decided: bool


class _Link:
    """The options that are left of one variable, and the trees that tell them apart.

    `moved` is the cost that it adds to each of its `leaves`. Over the leaves at which any choice
    ends, that adds up to at most 0.
    """

    def __init__(
        self,
        number: int,
        options: np.ndarray,
        leaves: np.ndarray,
        *,
        fits: np.ndarray,
        moved: np.ndarray,
        trees: np.ndarray,
    ) -> None:
        self.number = number
        self.options = options
        firsts = _firsts(trees[leaves])
        sizes = np.diff(firsts, append=len(leaves))
        reads = np.logical_or.reduceat(~fits.all(1), firsts)
        kept = np.repeat(reads, sizes)
        self.leaves = leaves[kept]
        self.fits = fits[kept]
        self.moved = moved[kept]
        self._tree = np.repeat(np.arange(reads.sum()), sizes[reads])
        # The trees that drop out hand their cost to the first that stays.
        self.moved[self._tree == 0] += np.minimum.reduceat(moved, firsts)[~reads].sum()
        self._cell: np.ndarray | None = None

    def _find_cells(self) -> np.ndarray:
        """A cell is a run of options that one tree treats alike. Returns each (tree, option)'s."""
        width = len(self.options)
        leaves, places = np.divmod(np.flatnonzero(self.fits[:, 1:] != self.fits[:, :-1]), width - 1)
        begins = np.zeros((self._tree[-1] + 1, width), bool)
        begins[:, 0] = True
        begins[self._tree[leaves], places + 1] = True
        cell = begins.cumsum().reshape(begins.shape) - 1
        leaves, places = np.divmod(np.flatnonzero(self.fits & begins[self._tree]), width)
        self._cells_by_leaf = cell[self._tree[leaves], places]
        self._leaf_firsts = _firsts(leaves)
        order = np.argsort(self._cells_by_leaf)
        self._leaves_by_cell = leaves[order]
        self._cell_firsts = _firsts(self._cells_by_leaf[order])
        self._cell_begins = np.flatnonzero(begins)
        return cell

    def balance(self, costs: np.ndarray) -> None:
        """Change the leaves' `costs` so that each tree's least is the same, option by option."""
        if self._cell is None:
            self._cell = self._find_cells()
        rest = costs[self.leaves] - self.moved
        self.least = np.minimum.reduceat(rest[self._leaves_by_cell], self._cell_firsts)[self._cell]
        total = self.least.sum(0)
        shifts = total / len(self.least) - self.least
        by_cell = np.minimum.reduceat(shifts.ravel(), self._cell_begins)
        self.moved = np.minimum.reduceat(by_cell[self._cells_by_leaf], self._leaf_firsts)
        costs[self.leaves] = rest + self.moved
        self.excess = total - total.min()  # what taking each option adds to the bound


class _Part(NamedTuple):
    """The choices that take only the `kept` options of each link.

    `alive` are the leaves that the links can reach, `point` is a choice to start from, and
    `weights` mix the rivals' leads into one cost.
    """

    links: list[_Link]
    kept: list[np.ndarray]
    alive: np.ndarray
    point: np.ndarray
    weights: np.ndarray


class Search:
    """For one row and one class to reach.

    Args:
        choices: What can be sent.
        leads: (leaves, rivals): what each leaf adds to each rival's lead over the goal.
        base: Each rival's lead before any leaf.
        tolerance: A lead that is nearer to 0 than this could be rounded either way.
        judge: Whether a point with such a lead wins, or None if that cannot be told.
    """

    def __init__(
        self,
        choices: Choices,
        leads: np.ndarray,
        base: np.ndarray,
        *,
        tolerance: float,
        judge: Callable[[np.ndarray], bool | None],
    ) -> None:
        self.choices = choices
        self.leads = leads
        self.base = base
        self.tolerance = tolerance
        self.judge = judge
        self.firsts = _firsts(choices.trees)
        self.start = np.array([variable.start for variable in choices.variables], np.int64)
        self.work = 0

    def greedy(self) -> np.ndarray | None:
        """A point that wins, if changing one variable at a time leads to one."""
        point, leads = self._descend(self.start)
        return point if leads.max() < -self.tolerance else None

    def run(self) -> Result:
        decided = self.choices.complete
        parts = [self._whole()]
        while parts:
            check_time()
            if self.work > MOST_WORK:
                return Result(None, decided=False)
            part = self._narrowed(parts.pop())
            if not part.links:  # every tree is down to one leaf
                lead = (self.base + self.leads[part.alive].sum(0)).max()
                wins = lead < 0 if abs(lead) > self.tolerance else self.judge(part.point)
                if wins:
                    return Result(part.point, decided=True)
                decided &= wins is not None
            elif (bounded := self._bounded(part)) is not None:
                point, leads = self._descend(bounded.point)
                if leads.max() < -self.tolerance:
                    return Result(point, decided=True)
                parts += _split(bounded)
        return Result(None, decided)

    def _whole(self) -> _Part:
        alive = np.ones(len(self.leads), bool)
        links = []
        for number, (leaves, fits, _) in enumerate(self.choices.variables):
            alive[leaves] &= fits.any(1)
            options = np.arange(fits.shape[1])
            moved = np.zeros(len(leaves))
            trees = self.choices.trees
            links.append(_Link(number, options, leaves, fits=fits, moved=moved, trees=trees))
        kept = [np.ones(len(link.options), bool) for link in links]
        return _Part(links, kept, alive, self.start, np.full(len(self.base), 1 / len(self.base)))

    def _narrowed(self, part: _Part) -> _Part:
        """With new links that have only the kept options, and none that has ceased to matter."""
        alive = part.alive.copy()
        point = part.point.copy()
        tables = []
        for link, kept in zip(part.links, part.kept, strict=True):
            tables.append(link.fits if kept.all() else link.fits[:, kept])
            if not kept.all():
                alive[link.leaves] &= tables[-1].any(1)
                point[link.number] = link.options[kept][0]
        links = []
        for link, kept, fits in zip(part.links, part.kept, tables, strict=True):
            left = alive[link.leaves]
            self.work += fits.size // 4 + 10 * WORK_OF_A_CALL
            if not (fits := fits[left]).all():
                narrow = _Link(
                    link.number,
                    link.options[kept],
                    link.leaves[left],
                    fits=fits,
                    moved=link.moved[left],
                    trees=self.choices.trees,
                )
                links.append(narrow)
        kept_now = [np.ones(len(link.options), bool) for link in links]
        return _Part(links, kept_now, alive, point, part.weights)

    def _bounded(self, part: _Part) -> _Part | None:
        """Without the options that cannot win, and with the most hopeful point. None if all go."""
        leads = np.where(part.alive[:, None], self.leads, np.inf)
        if (self.base + np.minimum.reduceat(leads, self.firsts).sum(0)).max() > self.tolerance:
            return None
        weights = part.weights
        best = -np.inf
        for sweep in range(MOST_SWEEPS):
            costs = np.where(part.alive, self.leads @ weights, np.inf)
            for link in part.links:
                costs[link.leaves] += link.moved
            for link, kept in zip(part.links, part.kept, strict=True):
                link.balance(costs)
                self.work += link.least.size + len(costs) + 2 * WORK_OF_A_CALL
                bound = self.base @ weights + np.minimum.reduceat(costs, self.firsts).sum()
                kept &= ~(bound + link.excess > self.tolerance)
                if not kept.any():
                    return None
                part.point[link.number] = link.options[link.excess.argmin()]
            if len(weights) > 1:
                weights = self._reweighted(weights, part.point, step=1 / (1 + sweep) ** 0.5)
            if bound - best < HEADWAY * (self.tolerance - bound) and sweep >= len(weights) - 1:
                break
            best = max(best, bound)
        return part._replace(weights=weights)

    def _reweighted(self, weights: np.ndarray, point: np.ndarray, step: float) -> np.ndarray:
        """With more on the rivals that lead at the point. Any weights give a sound bound."""
        leads = self.base + self.leads[self.choices.leaves_at(point)].sum(0)
        behind = leads - leads.max()
        scale = max(-float(behind @ weights), self.tolerance)
        weights = np.maximum(weights * np.exp(step * behind / (2 * scale)), 1e-3)
        return weights / weights.sum()

    def _descend(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give one variable after another its best option. Returns the point, and its leads."""
        point = point.copy()
        variables = self.choices.variables
        misses = np.zeros(len(self.leads), np.int64)  # variables that rule each leaf out
        for variable, option in zip(variables, point.tolist(), strict=True):
            misses[variable.leaves] += ~variable.fits[:, option]
        leads = self.base + self.leads[misses == 0].sum(0)
        unchanged = 0
        number = 0
        while unchanged < len(variables) and leads.max() >= -self.tolerance:
            leaves, fits, _ = variables[number]
            others = misses[leaves] - ~fits[:, point[number]]
            near = np.flatnonzero(others == 0)
            by_option = fits[near].T @ self.leads[leaves[near]]
            by_option += leads - by_option[point[number]]
            self.work += len(near) * len(by_option) + WORK_OF_A_CALL
            best = by_option.max(1).argmin()
            unchanged += 1
            if by_option[best].max() < leads.max() - self.tolerance:
                point[number] = best
                leads = by_option[best]
                misses[leaves] = others + ~fits[:, best]
                unchanged = 1
            number = (number + 1) % len(variables)
        return point, leads


def _split(part: _Part) -> list[_Part]:
    """Halves the variable that the trees depend on most. The more hopeful half comes last."""
    shares = [kept.mean() for kept in part.kept]
    if np.mean(shares) <= NARROWED:
        return [part]
    pairs = zip(part.links, part.kept, strict=True)
    steps = [np.abs(np.diff(link.least[:, kept], axis=1)).sum(0) for link, kept in pairs]
    place = int(np.argmax([own.sum() if len(own) else -1 for own in steps]))
    if not len(steps[place]):
        return [part]
    running = steps[place].cumsum()
    last = np.flatnonzero(part.kept[place])[np.searchsorted(running, running[-1] / 2)]
    is_lower = np.arange(len(part.kept[place])) <= last
    halves = [part.kept[place] & is_lower, part.kept[place] & ~is_lower]
    halves.sort(key=lambda half: -part.links[place].excess[half].min())
    return [
        part._replace(kept=[*part.kept[:place], half, *part.kept[place + 1 :]]) for half in halves
    ]


def _firsts(ordered: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    begins = np.ones(len(ordered), bool)
    begins[1:] = ordered[1:] != ordered[:-1]
    return np.flatnonzero(begins)
