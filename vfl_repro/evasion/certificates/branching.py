"""Branch and bound for what α-CROWN leaves open (β-CROWN, Wang et al. 2021).

A part of the box is where some ReLUs' inputs have given signs. There those ReLUs are exact, and a
multiplier for each keeps the bound to that part. A lead is proved once it is in every part.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.curves import Relu
from vfl_repro.evasion.certificates.propagation import Propagation, row_width
from vfl_repro.support.progress import check_time

MAX_OPEN = 256  # parts at a time
MAX_WEIGHTS = 2**20  # of the open parts at one node, so a very wide model has fewer
MAX_SPLITS = 60  # in a row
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
    """For one sample, given a pass over its box alone."""

    def __init__(self, passed: Propagation) -> None:
        graph = passed.graph
        self.passed = passed
        self.units = {}
        for place, node in enumerate(graph.nodes):
            if isinstance(node.layer, Relu) and place not in graph.leaves:
                low, high = passed.inputs(place)
                self.units[place] = ((low[0] < 0) & (high[0] > 0)).nonzero().squeeze(1)
        self.counts = [len(units) for units in self.units.values()]
        self.most_open = min(MAX_OPEN, MAX_WEIGHTS // row_width(graph, passed.ends[0]))

    def proves(self, weights: Tensor, enough: float) -> bool:
        """Whether `weights` times the outputs exceeds `enough` on the whole box."""
        if not sum(self.counts):
            return False
        zeros = weights.new_zeros(1, sum(self.counts))
        parts = _Parts(signs=zeros, slopes=zeros + 0.5, multipliers=zeros)
        for _ in range(MAX_SPLITS):
            check_time()
            bound, parts, slack = self._tuned(weights, parts)
            left = ~(bound > enough)
            if not left.any():
                return True
            parts = _Parts(parts.signs[left], parts.slopes[left], parts.multipliers[left])
            slack = slack[left]
            if len(slack) > self.most_open or not (parts.signs == 0).any(1).all():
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
            if step < STEPS - 1 and total.requires_grad:
                by_slope, by_multiplier = torch.autograd.grad(total, tuned, materialize_grads=True)
                slope_move = by_slope.sign() * STEP_DECAY**step
                multiplier_move = by_multiplier.sign() * STEP_DECAY**step
                slopes = (slopes + SLOPE_STEP * slope_move).clamp(0, 1)
                multipliers = (multipliers + MULTIPLIER_STEP * pulls.abs() * multiplier_move).relu()
        return best.squeeze(1), _Parts(signs, best_slopes, best_multipliers), best_slack

    def _bound(self, weights: Tensor, parts: _Parts) -> tuple[Tensor, Tensor, Tensor]:
        """Each part's bound, and for each unit its weight and the height of its relaxation."""
        by_layer = zip(*(tensor.split(self.counts, 1) for tensor in parts), strict=True)
        own = dict(zip(self.units, by_layer, strict=True))
        pulls = {place: torch.zeros_like(signs) for place, (signs, _, _) in own.items()}

        def relax(place: int, weights: Tensor) -> tuple[Tensor, Tensor]:
            """The parts are the rows of the one sample's bound."""
            lines = self.passed.lines(place)
            units = self.units[place]
            signs, slopes, multipliers = own[place]
            pull = weights[0, :, units]
            pulls[place] = pull.detach()
            whole = signs == 0
            relaxed = torch.where(pull < 0, lines.upper[0, units], slopes)
            pulled = pull * torch.where(whole, relaxed, signs.relu()) - multipliers * signs
            shift = (pull.clamp(max=0) * whole) @ lines.above[0, units]
            return (weights * lines.upper).index_copy(2, units, pulled.unsqueeze(0)), shift

        bound = self.passed.by_lines(weights.expand(1, len(parts.signs), -1), relax)[0]
        gaps = [self.passed.lines(place).above[0, units] for place, units in self.units.items()]
        return bound, torch.cat(list(pulls.values()), dim=1), torch.cat(gaps)
