"""Editing a client's own features.

`read_columns` finds in the data which values they can take, and an `Editor` turns perturbations in
[-1, 1] into rows with such values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.data.types import Coding, Features
from vfl_repro.evasion.threat import Box
from vfl_repro.federation.batches import Bottom
from vfl_repro.federation.own.categories import OneHot, one_hot_groups

BLOCK_VALUES = 2**24  # made dense at once
MAX_LEVELS = 2**24  # kept for one input, over all its columns
MAX_CATEGORIES = 1024
REPEATED_SHARE = 0.01  # continuous values repeat by chance, but less often than this
LOYALTY = 0.05  # a category stays until another one's coordinate is higher by this much


@dataclass(frozen=True)
class Category:
    """Each row of `patterns` is a value that the `columns` can take together."""

    columns: np.ndarray
    patterns: np.ndarray


@dataclass(frozen=True)
class Columns:
    """One input of a bottom, flattened. Each column is in `categories`, `numbers` or `fixed`.

    A `discrete` one takes only the values in its row of `levels`, which is sorted.
    """

    low: np.ndarray
    high: np.ndarray
    categories: tuple[Category, ...]
    numbers: np.ndarray
    discrete: np.ndarray  # places in `numbers`
    levels: np.ndarray
    fixed: tuple[int, ...] = ()

    def with_fixed(self, places: np.ndarray) -> "Columns":
        """The same, where nobody can edit these. Flags that share a category with one still can."""
        is_free = ~np.isin(self.numbers, places)
        is_discrete = np.isin(np.arange(len(self.numbers)), self.discrete)
        categories = []
        for category in self.categories:
            free = ~np.isin(category.columns, places)
            if free.all():
                categories.append(category)
            elif free.any():
                patterns = np.unique(category.patterns[:, free], axis=0)
                categories.append(Category(category.columns[free], patterns))
        return replace(
            self,
            categories=tuple(categories),
            numbers=self.numbers[is_free],
            discrete=np.flatnonzero(is_discrete[is_free]),
            levels=self.levels[is_free[self.discrete]],
            fixed=tuple(places.tolist()),
        )

    @property
    def are_all_fixed(self) -> bool:
        return len(self.fixed) == len(self.low)


def read_columns(features: Features, codes: bool, codings: Sequence[Coding] = ()) -> Columns:
    """What each column of some training rows can be.

    With `codes`, whole numbers name categories and have no order. `codings` are those of a table
    that was read from a file. A column takes:

    - only the values that it has here, if they are whole or repeat in over 1% of the rows;
    - one of a category's values, or none if some row has none. Neighbouring two-valued columns of
      which no row has two set are a category too, unless they are so rare that they may never
      have met;
    - any of up to 1,024 codes, if its bottom has an `Embedding`. The white-box attack refuses that;
    - otherwise any number in its range.
    """
    is_table = features.ndim <= 2
    shape = features.shape[0], math.prod(features.shape[1:])
    flat = features.reshape(shape) if isinstance(features, np.ndarray) else features.tocsc()
    kind = np.float32 if features.dtype == np.float32 else np.float64
    low = np.zeros(shape[1], kind)
    high = np.zeros(shape[1], kind)
    seen: dict[int, np.ndarray] = {}  # the values of each column that is not continuous
    flags: dict[int, np.ndarray] = {}  # where each column of at most two values has the higher
    most = max(256, MAX_LEVELS // shape[1])
    for place, column in enumerate(_columns(flat)):
        finite = column[np.isfinite(column)].astype(kind)
        values = np.unique(finite) if len(finite) else np.zeros(1, kind)
        low[place] = values[0]
        high[place] = values[-1]
        if is_table and len(values) <= 2 and len(finite) == len(column):
            flags[place] = np.flatnonzero(column > values[0])
        if len(values) < (1 - REPEATED_SHARE) * len(finite) or _whole(values):
            kept = np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(int)
            seen[place] = values[kept]

    groups = list(_declared(flat, codings)) if is_table else []
    for group in groups:
        low[group.places] = 0  # also for a value that no training row has
        high[group.places] = 1
        for place in group.places:
            flags.pop(place, None)
    groups += one_hot_groups(flags, shape[0])
    categories = [_category(group, low, high) for group in groups]
    taken = {place for category in categories for place in category.columns.tolist()}
    for place, values in seen.items():
        if codes and place not in taken and _whole(values) and len(values) <= MAX_CATEGORIES:
            categories.append(Category(np.array([place]), values[:, None]))
            taken.add(place)
    numbers = np.array([place for place in range(shape[1]) if place not in taken], np.int64)
    discrete = np.flatnonzero(np.isin(numbers, list(seen)))
    rows = [seen[place] for place in numbers[discrete].tolist()]
    levels = np.zeros((len(rows), max(map(len, rows), default=1)), kind)
    for row, values in zip(levels, rows, strict=True):
        row[: len(values)] = values
        row[len(values) :] = values[-1]
    return Columns(
        low, high, categories=tuple(categories), numbers=numbers, discrete=discrete, levels=levels
    )


def _whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _dense(flat: Features) -> np.ndarray:
    return flat if isinstance(flat, np.ndarray) else flat.toarray()


def _columns(flat: Features) -> Iterator[np.ndarray]:
    step = max(1, BLOCK_VALUES // flat.shape[0])
    for start in range(0, flat.shape[1], step):
        yield from np.ascontiguousarray(_dense(flat[:, start : start + step]).T)


def _declared(flat: Features, codings: Sequence[Coding]) -> Iterator[OneHot]:
    start = 0
    for coding in codings:
        places = list(range(start, start + coding.width))
        if coding.categories:
            yield OneHot(places, complete=bool(flat[:, places].sum(1).all()))
        start += coding.width


def _category(group: OneHot, low: np.ndarray, high: np.ndarray) -> Category:
    """A missing cell sets no flag, so that is one more value where the data has it."""
    places = np.array([place for place in group.places if low[place] < high[place]])
    count = len(places) if group.complete else len(places) + 1
    is_set = np.eye(count, len(places), dtype=bool)
    return Category(places, np.where(is_set, high[places], low[places]))


def coordinates(columns: Columns) -> list[int]:
    """How many the numbers have, and each category: one for each value, up to a power of two."""
    if columns.are_all_fixed:
        return [1]  # which moves nothing, since an attack needs one
    counts = (len(category.patterns) for category in columns.categories)
    return [len(columns.numbers), *(2 ** (count - 1).bit_length() for count in counts)]


class Editor:
    """For one input of a bottom, and for an attack with or without `gradients`.

    -1 and 1 are the ends of what a number may become, and 0 leaves it as it is. Gradients pass
    through the rounding as if it were not there.
    """

    def __init__(
        self, columns: Columns, clean: Tensor, share: float, gradients: bool = False
    ) -> None:
        def tensor(array: object) -> Tensor:
            return torch.as_tensor(array, device=clean.device)

        self.like = clean
        self.moves = share > 0 and not columns.are_all_fixed
        self.gradients = gradients
        self.numbers = tensor(columns.numbers)
        self.discrete = tensor(columns.discrete)
        self.levels = tensor(columns.levels)
        self.clean = clean.reshape(len(clean), -1).to(self.levels)
        self.categories = [
            (tensor(category.columns), tensor(category.patterns).to(self.levels))
            for category in columns.categories
        ]
        self.widths = coordinates(columns)

        low = tensor(columns.low)[self.numbers]
        high = tensor(columns.high)[self.numbers]
        values = self.clean[:, self.numbers]
        step = share * (high - low)
        self.values = torch.where(values.isfinite(), values, low)  # a missing one may be filled in
        lowest = (self.values - step).maximum(low) if share < 1 else low
        highest = (self.values + step).minimum(high) if share < 1 else high
        self.low = self._snapped(lowest.minimum(self.values), up=True).minimum(self.values)
        self.high = self._snapped(highest.maximum(self.values), up=False).maximum(self.values)
        # For each category, a 1 at the coordinate of the value that the sample has.
        self.current = []
        for (places, patterns), width in zip(self.categories, self.widths[1:], strict=True):
            matches = (self.clean[:, None, places] == patterns).all(2).float()
            self.current.append(nn.functional.pad(matches, (0, width - len(patterns))))
        place = (self.values - low) / (high - low).clamp_min(1e-30)
        self.view = torch.cat([place.clamp(-1, 2).float(), *self.current], dim=1)
        if columns.are_all_fixed:
            self.view = self.view.new_zeros(len(clean), 1)

    def _snapped(self, values: Tensor, up: bool) -> Tensor:
        """(rows, numbers), with each discrete one at the next level above or below."""
        if not len(self.discrete):
            return values
        wanted = values[:, self.discrete].T.contiguous()
        if up:
            places = torch.searchsorted(self.levels, wanted)
        else:
            places = torch.searchsorted(self.levels, wanted, right=True) - 1
        found = self.levels.gather(1, places.clamp_(0, self.levels.shape[1] - 1))
        return values.index_copy(1, self.discrete, found.T)

    def edit(self, samples: Tensor, points: Tensor) -> Tensor:
        """An input for the bottom from (rows, coordinates) points; `samples` names each row's."""
        rows = self.clean[samples]
        if self.moves:
            moves, *choices = points.to(rows).split(self.widths, dim=1)
            rows[:, self.numbers] = self._numbers(samples, moves, rows[:, self.numbers])
            for parts in zip(self.categories, self.current, choices, strict=True):
                (places, patterns), current, scores = parts
                rows[:, places] = _chosen(
                    patterns,
                    current[samples],
                    scores,
                    before=rows[:, places],
                    gradients=self.gradients,
                )
        elif points.requires_grad:
            rows = rows + 0 * points.sum()  # autograd must find a path, if only a flat one
        return rows.to(self.like.dtype).view(len(rows), *self.like.shape[1:])

    def _numbers(self, samples: Tensor, moves: Tensor, before: Tensor) -> Tensor:
        """The valid numbers nearest to where `moves` lead. One that stays is kept as `before`."""
        values = self.values[samples]
        low = self.low[samples]
        high = self.high[samples]
        plain = moves.detach()
        wanted = values.lerp(torch.where(plain > 0, high, low), plain.abs())
        above = self._snapped(wanted, up=True)
        below = self._snapped(wanted, up=False)
        nearest = torch.where(above - wanted < wanted - below, above, below).clamp(low, high)
        stays = (wanted - values).abs() <= (wanted - nearest).abs()
        return torch.where(stays, before, nearest) + (moves - plain) * (high - low)


def _chosen(
    patterns: Tensor, current: Tensor, scores: Tensor, before: Tensor, gradients: bool
) -> Tensor:
    """The category's value whose coordinate is the highest.

    At a corner half of them tie, so there it is the XOR of their numbers: then one flip leads to
    each of the values, and a search meets them all.
    """
    plain = scores.detach()
    count = len(patterns)
    best = (plain + LOYALTY * current)[:, :count].argmax(1)
    if not gradients:
        powers = 2 ** torch.arange((count - 1).bit_length(), device=plain.device)
        bits = torch.arange(plain.shape[1], device=plain.device).unsqueeze(1) // powers % 2
        mixed = ((plain > 0).float() @ bits.float() % 2 * powers).sum(1).long()
        best = torch.where((plain.abs() == 1).all(1), mixed % count, best)
    chosen = torch.where(plain.any(1, keepdim=True), patterns[best], before)
    if not scores.requires_grad:
        return chosen
    blend = (3 * scores[:, :count]).softmax(1) @ patterns
    return chosen + (blend - blend.detach())


class Edits(Box):
    """The corrupted clients edit their features, and send what their bottoms make of them."""

    def __init__(
        self, own: Tensor, bottoms: Sequence[Bottom], editors: Sequence[Sequence[Editor]]
    ) -> None:
        self.own = own
        self.bottoms = bottoms
        self.editors = editors
        self.epsilon = own.new_ones(len(own))
        self.view = torch.cat([editor.view for inputs in editors for editor in inputs], dim=1)

    def features(self, samples: Tensor, points: Tensor) -> list[list[Tensor]]:
        """Each corrupted client's inputs, for (rows, coordinates) points."""
        widths = [sum(editor.widths) for inputs in self.editors for editor in inputs]
        parts = iter(points.split(widths, dim=1))
        return [[editor.edit(samples, next(parts)) for editor in inputs] for inputs in self.editors]

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        count, copies = perturbations.shape[:2]
        features = self.features(samples.repeat_interleave(copies), perturbations.flatten(0, 1))
        pairs = zip(self.bottoms, features, strict=True)
        sent = [bottom(*inputs).reshape(count, copies, -1).float() for bottom, inputs in pairs]
        return torch.cat(sent, dim=2) - self.own[samples].unsqueeze(1)


class ExactEdits(Edits):
    """For trees: what is sent takes the place of the `columns`, and is not added to them.

    A sum could round a value across a threshold, and could not fill in a missing one.
    """

    def __init__(self, edits: Edits, columns: Tensor) -> None:
        super().__init__(torch.zeros_like(edits.own), edits.bottoms, edits.editors)
        self.columns = columns

    def received(self, clean: Tensor) -> Tensor:
        return clean.index_fill(1, self.columns, 0)
