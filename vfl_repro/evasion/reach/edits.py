"""Editing a client's own features: from perturbations in [-1, 1] to valid rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vfl_repro.evasion.reach import Box
from vfl_repro.evasion.reach.columns import Columns
from vfl_repro.federation.embeddings import Bottom

LOYALTY = 0.05  # a category stays until another one's coordinate is higher by this much


def coordinates(columns: Columns) -> list[int]:
    """How many the numbers have, and each category: one for each value, up to a power of two."""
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

        self.like, self.moves, self.gradients = clean, share > 0, gradients
        self.numbers, self.discrete = tensor(columns.numbers), tensor(columns.discrete)
        self.levels = tensor(columns.levels)
        self.clean = clean.reshape(len(clean), -1).to(self.levels)
        self.categories = [
            (tensor(one.columns), tensor(one.patterns).to(self.levels))
            for one in columns.categories
        ]
        self.widths = coordinates(columns)

        low, high = tensor(columns.low)[self.numbers], tensor(columns.high)[self.numbers]
        values, step = self.clean[:, self.numbers], share * (high - low)
        self.values = torch.where(values.isfinite(), values, low)  # a missing one may be filled in
        lowest = (self.values - step).maximum(low) if share < 1 else low
        highest = (self.values + step).minimum(high) if share < 1 else high
        self.low = self._snapped(lowest.minimum(self.values), up=True).minimum(self.values)
        self.high = self._snapped(highest.maximum(self.values), up=False).maximum(self.values)
        self.current = [
            nn.functional.pad(
                (self.clean[:, None, places] == rows).all(2).float(), (0, width - len(rows))
            )
            for (places, rows), width in zip(self.categories, self.widths[1:], strict=True)
        ]
        place = (self.values - low) / (high - low).clamp_min(1e-30)
        self.view = torch.cat([place.clamp(-1, 2).float(), *self.current], dim=1)

    def _snapped(self, values: Tensor, up: bool) -> Tensor:
        """(rows, numbers), with each discrete one at the next level above or below."""
        if not len(self.discrete):
            return values
        wanted = values[:, self.discrete].T.contiguous()
        places = torch.searchsorted(self.levels, wanted, right=not up) - int(not up)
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
                    patterns, current[samples], scores, rows[:, places], self.gradients
                )
        elif points.requires_grad:
            rows = rows + 0 * points.sum()
        return rows.to(self.like.dtype).view(len(rows), *self.like.shape[1:])

    def _numbers(self, samples: Tensor, moves: Tensor, before: Tensor) -> Tensor:
        values, low, high = self.values[samples], self.low[samples], self.high[samples]
        plain = moves.detach()
        wanted = values.lerp(torch.where(plain > 0, high, low), plain.abs())
        above, below = self._snapped(wanted, up=True), self._snapped(wanted, up=False)
        nearest = torch.where(above - wanted < wanted - below, above, below).clamp(low, high)
        stays = (wanted - values).abs() <= (wanted - nearest).abs()
        return torch.where(stays, before, nearest) + (moves - plain) * (high - low)


def _chosen(
    patterns: Tensor, current: Tensor, scores: Tensor, before: Tensor, gradients: bool
) -> Tensor:
    """The value whose coordinate is the highest. At a corner half of them tie, so there it is the
    XOR of their numbers: then one flip leads to each of the values, and a search meets them all.
    """
    plain, count = scores.detach(), len(patterns)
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
        self.own, self.bottoms, self.editors = own, bottoms, editors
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
