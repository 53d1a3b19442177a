"""Branch and bound for what α-CROWN leaves open (β-CROWN, Wang et al. 2021).

A part of the box is where some ReLUs' inputs have given signs. There those ReLUs are exact, and a
multiplier for each keeps the bound to that part. A lead is proved once it is in every part.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.bounds import Stage
from vfl_repro.evasion.certificates.layers import Affine, Dense, Layer, Relu

MAX_OPEN = 256  # parts at a time
MAX_SPLITS = 60  # in a row
MAX_WIDTH = 4096  # of a layer
STEPS = 5
SLOPE_STEP = 0.3
MULTIPLIER_STEP = 0.3
STEP_DECAY = 0.7


class _Parts(NamedTuple):
    """Each is (parts, units), over the ReLUs whose input can have either sign."""

    signs: Tensor
    slopes: Tensor
    multipliers: Tensor


class Branching:
    """For one sample. `stages` are those of a pass over its box alone."""

    def __init__(self, layers: Sequence[Layer], stages: Sequence[Stage]) -> None:
        self.layers = layers
        self.stages = stages
        self.units = {
            place: ((stage.low[0] < 0) & (stage.high[0] > 0)).nonzero().squeeze(1)
            for place, (layer, stage) in enumerate(zip(layers, stages, strict=False))
            if isinstance(layer, Relu)
        }
        self.lines = {
            place: layer.lines(stage.low, stage.high)
            for place, (layer, stage) in enumerate(zip(layers, stages, strict=False))
            if not isinstance(layer, Affine)
        }
        self.counts = [len(units) for units in self.units.values()]
        low = stages[0].low[0]
        high = stages[0].high[0]
        self.centre = (low + high) / 2
        self.radius = (high - low) / 2
        self.moving = self.radius.nonzero().squeeze(1)

    def proves(self, weights: Tensor, enough: float) -> bool:
        """Whether `weights` times the outputs exceeds `enough` on the whole box."""
        if not sum(self.counts) or max(layer.size for layer in self.layers) > MAX_WIDTH:
            return False
        zeros = weights.new_zeros(1, sum(self.counts))
        parts = _Parts(signs=zeros, slopes=zeros + 0.5, multipliers=zeros)
        for _ in range(MAX_SPLITS):
            bound, parts, slack = self._tuned(weights, parts)
            left = ~(bound > enough)
            if not left.any():
                return True
            parts = _Parts(parts.signs[left], parts.slopes[left], parts.multipliers[left])
            slack = slack[left]
            if len(slack) > MAX_OPEN or not (parts.signs == 0).any(1).all():
                return False
            loosest = slack.masked_fill(parts.signs != 0, -1).argmax(1, keepdim=True)
            signs = torch.cat([parts.signs.scatter(1, loosest, side) for side in (-1, 1)])
            parts = _Parts(signs, parts.slopes.repeat(2, 1), parts.multipliers.repeat(2, 1))
        return False

    def _tuned(self, weights: Tensor, parts: _Parts) -> tuple[Tensor, _Parts, Tensor]:
        """Each part's best bound, its settings then, and what each relaxation costs it."""
        signs, slopes, multipliers = parts
        best = torch.full_like(signs[:, :1], -torch.inf)
        best_slopes = slopes
        best_multipliers = multipliers
        best_slack = torch.zeros_like(signs)
        for step in range(STEPS):
            tuned = slopes.detach().requires_grad_(), multipliers.detach().requires_grad_()
            with torch.enable_grad():
                bound, pulls, gaps = self._bound(weights, _Parts(signs, *tuned))
                total = bound.sum()
            bound = bound.detach().unsqueeze(1)
            slack = (pulls.abs() - 0.8 * pulls.relu()) * gaps
            better = bound > best
            best = torch.where(better, bound, best)
            best_slopes = torch.where(better, slopes, best_slopes)
            best_multipliers = torch.where(better, multipliers, best_multipliers)
            best_slack = torch.where(better, slack, best_slack)
            if step < STEPS - 1:
                by_slope, by_multiplier = torch.autograd.grad(total, tuned)
                slope_move = by_slope.sign() * STEP_DECAY**step
                multiplier_move = by_multiplier.sign() * STEP_DECAY**step
                slopes = (slopes + SLOPE_STEP * slope_move).clamp(0, 1)
                multipliers = (multipliers + MULTIPLIER_STEP * pulls.abs() * multiplier_move).relu()
        return best.squeeze(1), _Parts(signs, best_slopes, best_multipliers), best_slack

    def _bound(self, weights: Tensor, parts: _Parts) -> tuple[Tensor, Tensor, Tensor]:
        """Each part's bound, and for each unit its weight and the height of its relaxation."""
        by_layer = zip(*(tensor.split(self.counts, 1) for tensor in parts), strict=True)
        own = dict(zip(self.units, by_layer, strict=True))
        rows = weights.expand(len(parts.signs), -1)
        bound = weights.new_zeros(())
        pulls: list[Tensor] = []
        gaps: list[Tensor] = []
        centre = self.centre
        radius = self.radius
        for place in reversed(range(len(self.layers))):
            layer = self.layers[place]
            stage = self.stages[place]
            if isinstance(layer, Affine):
                assert stage.error is not None
                bound = bound + rows @ layer.bias - rows.abs() @ stage.error[0]
                if place == 0 and isinstance(layer, Dense):
                    bound = bound + rows @ layer.apply(centre)
                    rows = rows @ layer.weight[:, self.moving]
                    radius = radius[self.moving]
                    centre = torch.zeros_like(radius)
                else:
                    rows = layer.pull(rows.unsqueeze(0))[0]
                continue
            lines = self.lines[place]
            if lines.sources is not None:
                bound = bound + rows.clamp(max=0) @ lines.shift[0]
                pulled = rows * torch.where(rows < 0, lines.upper, lines.lower)
                rows = rows.new_zeros(len(rows), stage.low.shape[1])
                rows = rows.index_add(1, lines.sources[0], pulled)
                continue
            units = self.units[place]
            signs, slopes, multipliers = own[place]
            pull = rows[:, units]
            shift = lines.shift[0, units]
            whole = signs == 0
            relaxed = torch.where(pull < 0, lines.upper[0, units], slopes)
            pulled = pull * torch.where(whole, relaxed, signs.relu()) - multipliers * signs
            bound = bound + (pull.clamp(max=0) * whole) @ shift
            rows = (rows * lines.upper).index_copy(1, units, pulled)
            pulls.insert(0, pull.detach())
            gaps.insert(0, shift)
        return bound + rows @ centre - rows.abs() @ radius, torch.cat(pulls, 1), torch.cat(gaps)
