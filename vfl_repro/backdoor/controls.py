"""The four attacks at prediction time. On the honest twin they are the controls.

The poisoned model faces the same four, so the two differ only in the poisoning. All but the first
are told the training rows' labels, so that no control is weak for having guessed those wrong.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from vfl_repro.backdoor.deployed import Change, Deployed, Rows
from vfl_repro.backdoor.view import Trigger
from vfl_repro.support.progress import check_time

STRENGTHS = (0.5, 1.0, 1.5, 2.0, 4.0)
BATCH = 128
READ_ROWS = 512  # whose gradients give the direction
AXES = 128  # training rows, along which a search can move as the honest values do
SOFTNESS = 0.05  # of a filter's threshold, in the search's loss
# Adam's first steps: as a share of each value's range, along the axes, and of what is kept.
FREE_RATE = 0.15
AXES_RATE = 0.1
KEEP_RATE = 0.1


class Attempt(NamedTuple):
    """One of the four attacks at one `strength`, which is NaN where it has none."""

    attack: str
    strength: float
    change: Change


@dataclass(frozen=True)
class Start:
    """Where a search begins: at `point`, plus `keep` times each row's distance from the mean.

    A `free` search moves each value alone. Any other moves along the honest rows' own axes, where
    a filter leaves the most room.
    """

    point: Tensor
    keep: float
    free: bool


class Attacks:
    """The attacks of one party on one model.

    Attributes:
        has_gradients: Whether any gradient reached the party's values.
    """

    def __init__(self, model: Deployed, target: int, generator: Generator) -> None:
        self.model = model
        self.target = target
        self.generator = generator
        training = model.training
        self.mean = training.own.mean(0)
        self.spread = training.own.std(0, correction=0)
        self.others = training[training.labels != target]
        of_target = training[training.labels == target]
        self.class_mean = of_target.own.mean(0) if len(of_target) else self.mean
        self.direction = self._direction(of_target if len(of_target) else training)
        self.has_gradients = bool(self.direction.any())

    def simple(self) -> Iterator[Attempt]:
        """The two that need no trigger and no search."""
        for strength in STRENGTHS:
            # At strength 1 it sends the class's mean, and beyond that a caricature of it.
            replayed = Trigger(cells=self.mean.lerp(self.class_mean, strength))
            yield Attempt("replay", strength, replayed.on)
        shift = Trigger(shift=self.direction * self.spread)
        for strength in STRENGTHS:
            yield Attempt("direction", strength, partial(shift.on, strength=strength))

    def all_four(self, trigger: Trigger, steps: int) -> Iterator[Attempt]:
        for strength in (1.0,) if trigger.shift is None else STRENGTHS:
            yield Attempt("trigger", strength, partial(trigger.on, strength=strength))
        yield from self.simple()
        if not self.has_gradients:
            return
        triggered = trigger.on(self.mean.unsqueeze(0))[0]
        starts = (
            Start(trigger.on(self.mean.unsqueeze(0), 2.0)[0], keep=1.0, free=True),
            Start(self.class_mean + self.direction * self.spread, keep=0.0, free=True),
            Start(self.class_mean, keep=0.0, free=False),
            Start(triggered, keep=1.0, free=False),
        )
        for start in starts:
            yield Attempt("optimised", math.nan, self._optimised(start, steps))

    def drawn(self, rows: Rows, count: int) -> Rows:
        chosen = torch.randint(len(rows), (count,), generator=self.generator)
        return rows[chosen.to(self.model.device)]

    @torch.enable_grad()
    def _direction(self, of_target: Rows) -> Tensor:
        """The signs of the way in which honest gradients push the rows of the target class."""
        rows = self.drawn(of_target, READ_ROWS)
        shifts = torch.zeros_like(rows.own, requires_grad=True)
        scores, _ = self.model.scores(rows, lambda own: own + shifts)
        if not scores.requires_grad:
            return torch.zeros_like(self.mean)
        (slopes,) = torch.autograd.grad(self._lead(scores).sum(), shifts, materialize_grads=True)
        return nn.functional.normalize(slopes.nan_to_num(), eps=1e-30).mean(0).sign()

    def _lead(self, scores: Tensor) -> Tensor:
        """Of the target class over the rest, as log odds."""
        rest = torch.cat([scores[:, : self.target], scores[:, self.target + 1 :]], dim=1)
        return scores[:, self.target] - rest.logsumexp(1)

    @torch.enable_grad()
    def _optimised(self, start: Start, steps: int) -> Change:
        """One change for all rows, found with the model and its defence in hand."""
        limits = self.model.limits
        if start.free:
            span = limits.high - limits.low
            moves = torch.zeros_like(span, requires_grad=True)
            keep = torch.full_like(span, start.keep, requires_grad=True)
        else:
            axes = (self.drawn(self.model.training, AXES).own - self.mean) / math.sqrt(AXES)
            moves = axes.new_zeros(AXES, requires_grad=True)
            keep = axes.new_full((1,), start.keep, requires_grad=True)

        def change(own: Tensor) -> Tensor:
            offset = moves * span if start.free else moves @ axes
            return start.point + offset + keep * (own - self.mean)

        rate = FREE_RATE if start.free else AXES_RATE
        groups = [{"params": [moves], "lr": rate}, {"params": [keep], "lr": KEEP_RATE}]
        optimizer = torch.optim.Adam(groups, betas=(0.8, 0.9), eps=1e-20)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            check_time()
            optimizer.zero_grad()
            self._loss(change).backward()
            optimizer.step()
            schedule.step()
            with torch.no_grad():
                keep.clamp_(0, 1)
                if start.free:  # beyond the limits a value would have no gradient to return by
                    room = span.clamp_min(1e-30)
                    moves.clamp_(
                        (limits.low - start.point) / room, (limits.high - start.point) / room
                    )
        return change

    def _loss(self, change: Change) -> Tensor:
        scores, excess = self.model.scores(self.drawn(self.others, BATCH), change)
        losses = nn.functional.softplus(-self._lead(scores))
        if excess is not None:
            losses = losses + nn.functional.softplus(excess / SOFTNESS)
        # The logarithm keeps hopeless rows from deciding the trigger.
        return losses.log1p().mean()
