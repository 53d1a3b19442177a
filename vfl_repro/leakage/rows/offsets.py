"""The offsets and the scale that batch norm hides, from what the server knows of each column.

Rows that fit their spaces are exact but for an offset for each column and a scale for each client.
A column's quantiles place it only roughly. Its values must also lie in its range and on its grid,
if it holds whole numbers or codes, and they often meet its limits and its common values.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from vfl_repro.leakage.rows.prior import Prior
from vfl_repro.support.progress import check_time

# Lengths are in spreads of the column.
EXACT_NOISE = 0.01  # that is left in rows that fit their spaces
MATCHED_NOISE = 0.06  # and in rows that only match the gradients
REACH = 0.6  # of the offsets that are tried, around that of the quantiles
TAIL_GAP = 0.3  # typical, between a sample's extreme and a limit that it does not meet
TYPICAL_DENSITY = 0.4

TRIED_OFFSETS = 49
QUANTILE_WEIGHT = 0.7  # of the distance to the known quantiles, beside that to their mean
STRAY_SHARE = 0.01  # of rows, which may be anywhere
SUREST_LIMIT = 0.9  # the highest chance that a sample meets a limit
FEWEST_REPEATS = 8  # of a common value, among the known rows
LEAST_SHARE = 0.03  # and its least share of them
MOST_COMMON_VALUES = 8
SCALE_COLUMNS = 12  # of a client, which choose its scale
MOST_SCALES = 24  # that one column proposes
SCALE_REACH = 0.4  # as a logarithm
SHOWN_SCALE_ERROR = 0.02  # the same, of a scale that batch norm's eps has shown


class KnownColumn:
    """One feature's values in the side knowledge, as a test of where `count` recovered ones lie.

    Its range is 0 to 1, and `step` is that of its grid, or 0 if it has none that rows could show.
    """

    def __init__(self, prior: Prior, feature: int, count: int, noise: float) -> None:
        check_time()
        known = prior.sorted[:, feature].double().cpu()
        self.spread = float(prior.spread[feature])
        self.noise = noise * self.spread
        self.quantiles = known[prior.ranks(count)]
        self.standard_error = self.spread * math.sqrt(1 / count + 1 / len(known))

        values, repeats = known.unique_consecutive(return_counts=True)
        self.step = _grid_step(values, least=4 * self.noise)
        self.resolution = max(self.step, math.sqrt(2 * math.pi) * self.noise)
        commonest = repeats.argsort(descending=True, stable=True)[:MOST_COMMON_VALUES]
        common = commonest[repeats[commonest] >= max(FEWEST_REPEATS, LEAST_SHARE * len(known))]
        chance = TYPICAL_DENSITY * self.resolution / self.spread
        self.common_values = values[common]
        # On a coarse grid every value is common, which says no more than the quantiles do.
        self.common_odds = (repeats[common] / len(known) / chance - 2).clamp(min=0)

        self.limit_chances = [
            _limit_chance(known, limit, count, prior.setting.images) for limit in (0, 1)
        ]

    def placed(self, values: Tensor) -> tuple[float, Tensor]:
        """The log-likelihood of the sorted `values` at their best offset, and that offset."""
        check_time()
        offsets = self._offsets(values)
        likelihoods = self._log_likelihoods(values + offsets[:, None])
        best = likelihoods.argmax()
        return float(likelihoods[best]), offsets[best]

    def scales(self, values: Tensor) -> list[float]:
        """Those at which the sorted `values` span the whole range, or a whole number of steps."""
        width = float(values[-1] - values[0])
        if width < self.spread / 2:
            return []
        spans = torch.arange(1, 0, -self.step) if self.step else torch.ones(1)
        scales = spans.double() / width
        nearest = scales[scales.log().abs().argsort()[:MOST_SCALES]]
        return nearest[nearest.log().abs() < SCALE_REACH].tolist()

    def _offsets(self, values: Tensor) -> Tensor:
        """The offsets that are worth a try."""
        rough = (self.quantiles - values).median()
        shifts = torch.linspace(-REACH, REACH, TRIED_OFFSETS, dtype=values.dtype)
        near = rough + self.spread * shifts
        if self.step:
            angles = 2 * math.pi * values / self.step
            phase = self.step * angles.sin().sum().atan2(angles.cos().sum()) / (2 * math.pi)
            return ((near + phase) / self.step).round().unique() * self.step - phase
        neighbours = torch.searchsorted(values, values + self.noise) - torch.arange(len(values))
        first = int(neighbours.argmax())
        mode = values[first : first + int(neighbours[first]) + 1].median()
        at_limits = torch.stack([-values[0], 1 - values[-1]])
        return torch.cat([near, at_limits, self.common_values - mode])

    def _log_likelihoods(self, tried: Tensor) -> Tensor:
        """Of each row of sorted values. Each sharp feature counts by its odds against chance."""
        errors = (tried - self.quantiles).clamp(-self.spread, self.spread) / self.standard_error
        total = -errors.mean(1).square() / 2 - QUANTILE_WEIGHT * errors.abs().mean(1)

        odds = self._nearness(tried - tried.clamp(0, 1))
        if self.step:
            off_grid = tried - (tried / self.step).round() * self.step
            odds *= self._nearness(off_grid) * self.step / (math.sqrt(2 * math.pi) * self.noise)
        at_common = self._nearness(tried[..., None] - self.common_values)
        odds *= 1 + (at_common * self.common_odds).sum(2)
        total += (STRAY_SHARE + odds).log().sum(1)

        gaps = (tried[:, 0], 1 - tried[:, -1])
        sharpness = max(1, TAIL_GAP * self.spread / self.resolution)
        for gap, met in zip(gaps, self.limit_chances, strict=True):
            total += (1 - met + met * sharpness * self._nearness(gap)).log()
        return total

    def _nearness(self, gaps: Tensor) -> Tensor:
        """1 for no gap, and 0 for one that noise does not explain."""
        return (-(gaps / self.noise).square().clamp(max=100) / 2).exp()


def _limit_chance(known: Tensor, limit: int, count: int, private: int) -> float:
    """That one of `count` rows, out of all the `private` ones, lies at a limit of the range.

    The range is that of the training rows, so a limit that no known row meets is likely a private
    row's. One that a single known row meets is that row's alone.
    """
    met = int(((known - limit).abs() < 1e-6).sum())
    chance = -math.expm1(-(met - 1) * count / len(known)) if met else count / private
    return min(chance, SUREST_LIMIT)


def _grid_step(values: Tensor, least: float) -> float:
    """The step of at least `least` on which the sorted `values` and both limits lie, or 0."""
    limits = values.new_tensor([0, 1])
    gaps = torch.cat([values, limits]).sort().values.diff()
    smallest = float(gaps[gaps > 1e-5].min())
    for parts in (1, 2, 3):  # a few known values may have no direct neighbour
        count = round(parts / smallest)
        places = values * count
        if 1 / count >= least and (places - places.round()).abs().max() < 0.01:
            return 1 / count
    return 0.0


def aligned(rows: Tensor, prior: Prior, noise: float, scaled: Collection[int] = ()) -> Tensor:
    """A table's rows with the likeliest of the offsets and scales that are hidden.

    `scaled` has the numbers of the clients whose scale the gradients have shown, and `rows` have.
    """
    rows = rows.clone()
    for number, client in enumerate(prior.clients):
        if not client.hides_offset:
            continue
        share = rows[:, client.features].double().cpu()
        ranked = share.sort(0).values.T.contiguous()
        features = client.features.tolist()
        columns = [KnownColumn(prior, feature, len(rows), noise) for feature in features]
        scale = 1.0
        if client.hides_scale:
            error = SHOWN_SCALE_ERROR if number in scaled else SCALE_REACH
            scale = _likeliest_scale(columns, ranked, error)
        offsets = [
            column.placed(scale * values)[1] for column, values in zip(columns, ranked, strict=True)
        ]
        rows[:, client.features] = (scale * share + torch.stack(offsets)).to(rows)
    return rows


def _likeliest_scale(columns: list[KnownColumn], ranked: Tensor, error: float) -> float:
    """`ranked` has each column's sorted values, whose log scale may be off by about `error`."""
    widths = ranked.std(1) / ranked.new_tensor([column.spread for column in columns])
    chosen = widths.argsort(descending=True, stable=True)[:SCALE_COLUMNS].tolist()
    judges = [(columns[number], ranked[number]) for number in chosen]

    def log_likelihood(scale: float) -> float:
        fit = sum(column.placed(scale * values)[0] for column, values in judges)
        return fit - (math.log(scale) / error) ** 2 / 2

    proposed = {round(scale, 6) for column, values in judges for scale in column.scales(values)}
    return max([1.0, *sorted(proposed)], key=log_likelihood)
