"""What the attacker wants and may do, and the box of perturbations that follows from it.

This module does not import torch, so that a bad threat is refused at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.support.settings import (
    Count,
    Natural,
    NonNegative,
    Proportion,
    Settings,
    whole_number,
)

if TYPE_CHECKING:
    from torch import Tensor

MAX_QUERIES = 10**9
NAMES_SHOWN = 12
DRAWN_CLASSES = 9  # the E-TS authors' code never draws the tenth

Reach = Literal["bounded", "any", "features"]


@dataclass(frozen=True)
class Threat(Settings):
    """The threat model: what the attacker wants, which clients it controls and what they may send.

    `one_target`, `bound_on`, `clamp`, `success` and the wider ranges are where the E-TS authors'
    code departs from their paper: see docs/protocols.md. For `reach`, see docs/robustness.md.

    Args:
        goal: "untargeted" wins with any wrong class, and "targeted" only with the target.
        corrupt: How many clients the attacker controls at once.
        beta: How far each embedding value may move, as a share of the range.
        queries: The budget for each sample.
        target: A class's number, or None for a seeded wrong class for each sample.
        repeats: How often each query is sent. Replies are averaged, and every copy is counted.
        one_target: Whether one drawn target serves all samples.
        range: Whose values give the range: the corrupted clients' in the "sample", the "batch" or
            the "pool", or each "value" its own on training data. "auto" is the pool if one is set,
            and otherwise the batch.
        bound_on: "rows" bounds every row that is sent. "offsets" bounds a probe's distance from
            the current point, so that it may lie outside the bound.
        clamp: Whether all values, honest clients' too, are clamped to the range.
        success: "any_row" counts every row within the bound, and "steps" only the points that an
            attack steps to, which are checked for free.
        reach: With "bounded" the clients move their embeddings by `beta`. With "any" they send
            whatever the server accepts. With "features" they move their features by `share`.
        trusted: Clients that are never corrupted, by name or by number from 1.
        clip: True states that the server clips each value to its range on training data. With
            None, a built-in model's server does, and a user's model has only its own clip.
        share: How far each feature may move, as a share of its range.
        fixed: The columns that nobody can edit, by name. Only "features" is bound by this.
    """

    group = "threat"

    goal: Literal["targeted", "untargeted"] = "untargeted"
    corrupt: Count = 2
    beta: NonNegative = 0.3
    queries: Annotated[int, Field(ge=1, le=MAX_QUERIES)] = 2000
    target: Natural | None = None
    repeats: Count = 1
    one_target: bool = False
    range: Literal["sample", "value", "batch", "pool", "auto"] = "sample"
    bound_on: Literal["rows", "offsets"] = "rows"
    clamp: bool = False
    success: Literal["any_row", "steps"] = "any_row"
    reach: Reach = "bounded"
    trusted: Sequence[Count | str] = ()
    clip: bool | None = None
    share: Proportion = 1.0
    fixed: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.fixed, list | tuple):
            # A command line reads a column called 2024 as a number.
            names = [str(name) if isinstance(name, int | float) else name for name in self.fixed]
            object.__setattr__(self, "fixed", names)
        super().__post_init__()
        if not self.shares_a_range and (self.clamp or self.bound_on == "offsets"):
            raise UserError(
                "threat.clamp=true and threat.bound_on=offsets, as in protocol=authors, need the "
                "paper's bound. Use protocol=strict, or threat.reach=bounded with a shared range."
            )

    @property
    def targeted(self) -> bool:
        return self.goal == "targeted"

    @property
    def shares_a_range(self) -> bool:
        """Whether it is the paper's bound, which depends on the clients' units."""
        return self.reach == "bounded" and self.range != "value"

    def for_model(self, built_in: bool) -> Threat:
        """With `clip` settled: no clip is assumed for a user's model."""
        return replace(self, clip=built_in) if self.clip is None else self

    def corruptible(self, names: Sequence[str]) -> tuple[int, ...]:
        """The clients that are not trusted, numbered from 0."""
        trusted = {number for client in self.trusted for number in _numbers_of(client, names)}
        left = tuple(number for number in range(len(names)) if number not in trusted)
        if not left:
            raise UserError(
                "threat.trusted lists every client, so nobody could attack. Leave at least one out."
            )
        if trusted and len(left) < self.corrupt:
            raise UserError(
                f"threat.corrupt={self.corrupt} is not possible when threat.trusted leaves only "
                f"{len(left)} of {len(names)} clients. Corrupt fewer, or trust fewer."
            )
        return left

    def range_over(self, pool: int | None) -> str:
        """Whose values give the range: the `sample`'s, the `batch`'s or the `pool`'s."""
        if not self.shares_a_range:
            return "sample"  # no other sample under attack matters
        if self.range != "auto":
            return self.range
        return "batch" if pool is None else "pool"

    def allowance(self, own: Tensor, company: Tensor | None = None) -> Box:
        """What the paper's bound lets clients send, given their (samples, columns) clean values.

        `company` has those of the whole batch or pool, if `own` is only a part of it. With a
        leading axis, it has one batch for each sample.
        """
        if self.range == "sample":
            company = None
        elif company is None:
            company = own
        kind = ClampedBox if self.clamp else Box
        box = kind(own, self.beta, company)
        if self.bound_on == "offsets":
            box.probe_limit = 2  # within the bound of a point that is within the bound
        return box

    def check_target(self, classes: int) -> None:
        if self.target is None:
            return
        if self.target >= classes:
            raise UserError(
                f"threat.target={self.target} is not a class. Use a number from 0 to {classes - 1}."
            )
        if not self.targeted:
            raise UserError(
                "threat.target needs threat.goal=targeted. Add that, or drop the target."
            )

    def goals(self, labels: np.ndarray, classes: int, seed: int) -> np.ndarray:
        """Per sample, the class to reach if targeted, or else the class to leave."""
        if not self.targeted:
            return labels
        if self.target is not None:
            return np.full_like(labels, self.target)
        if self.one_target:
            drawn = np.random.default_rng([seed, 2]).integers(min(classes, DRAWN_CLASSES))
            return np.full_like(labels, drawn)
        shifts = np.random.default_rng([seed, 1]).integers(1, classes, len(labels))
        return (labels + shifts) % classes


def _numbers_of(client: int | str, names: Sequence[str]) -> list[int]:
    """The clients, numbered from 0, that an entry of `threat.trusted` stands for."""
    if not isinstance(client, str):
        return [whole_number("threat.trusted", client, 1, len(names)) - 1]
    if client in names:
        return [number for number, name in enumerate(names) if name == client]
    shown = ", ".join(map(repr, names[:NAMES_SHOWN]))
    if len(names) > NAMES_SHOWN:
        shown += " …"
    raise UserError(
        f"threat.trusted names {client!r}, which is not a client. Use a number from 1 to "
        f"{len(names)}, or one of: {shown}.{did_you_mean(client, names)}"
    )


def ends_of(values: Tensor, dim: int, absent: float = 0.0) -> tuple[Tensor, Tensor]:
    """The lowest and the highest that are not missing, or `absent` where all are."""
    missing = values.isnan()
    none = missing.all(dim)
    low = values.masked_fill(missing, math.inf).amin(dim)
    high = values.masked_fill(missing, -math.inf).amax(dim)
    return low.masked_fill(none, absent), high.masked_fill(none, absent)


class Box:
    """What the corrupted clients of some samples may send. A threat builds it; the oracle asks it.

    Each value may move by its sample's `epsilon`, and perturbations are in units of that bound.
    A missing value stays so. The range is each sample's own, or that of all the rows in `company`
    together with 0.
    """

    probe_limit = 1  # how far a row may go that is sent only to learn from
    # What an attack sees, if that is not the embeddings in their own units.
    view: Tensor | None = None
    # If an attack's coordinates are not embedding columns: theirs, and how many all clients have.
    place: tuple[Tensor, int] | None = None

    def __init__(self, own: Tensor, beta: float, company: Tensor | None = None) -> None:
        self.low, self.high = ends_of(own, dim=1)
        if company is not None:
            low, high = ends_of(company.flatten(-2), dim=-1)
            self.low = low.clamp(max=0).expand(len(own))
            self.high = high.clamp(min=0).expand(len(own))
        self.epsilon = beta * (self.high - self.low)

    @property
    def stuck(self) -> Tensor:
        """Which samples have no room at all."""
        return self.epsilon == 0

    def received(self, clean: Tensor) -> Tensor:
        """The joined embeddings that perturbations are added to."""
        return clean

    def sent(self, clean: Tensor, columns: Tensor, samples: Tensor, points: Tensor) -> Tensor:
        """What the top gets for (samples, copies, coordinates) points: (samples, copies, width)."""
        rows = self.received(clean)[samples].unsqueeze(1).repeat(1, points.shape[1], 1)
        rows[:, :, columns] += self.offsets(samples, points)
        return rows

    def project(self, samples: Tensor, points: Tensor) -> Tensor:
        """The nearest (samples, columns) perturbations that are allowed."""
        return points.clamp(-1, 1)

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        """(samples, copies, columns) perturbations in the embeddings' own units."""
        return perturbations.float() * self.epsilon[samples].view(-1, 1, 1)


class Span(Box):
    """Each value has its own room `down` and `up`, whose ends are the perturbations -1 and 1."""

    def __init__(self, down: Tensor, up: Tensor, view: Tensor) -> None:
        self.down = down
        self.up = up
        self.view = view
        self.epsilon = view.new_ones(len(view))

    @property
    def stuck(self) -> Tensor:
        return (self.down + self.up == 0).all(1)

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        down = self.down[samples, None]
        up = self.up[samples, None]
        plain = perturbations.detach()
        offsets = plain.float() * up.where(plain > 0, down)
        if not perturbations.requires_grad:
            return offsets
        # A value at an end has no room on that side, which must not hide its gradient.
        return offsets + (perturbations - plain) * (down + up) / 2


class ClampedBox(Box):
    """As in the E-TS authors' code, all values are clamped to the range, honest clients' too."""

    def __init__(self, own: Tensor, beta: float, company: Tensor | None = None) -> None:
        super().__init__(own, beta, company)
        self._down = (self.low[:, None] - own).nan_to_num()
        self._up = (self.high[:, None] - own).nan_to_num()

    def received(self, clean: Tensor) -> Tensor:
        return clean.clamp(self.low[:, None], self.high[:, None])

    def project(self, samples: Tensor, points: Tensor) -> Tensor:
        unit = self.epsilon[samples, None].clamp_min(1e-30)
        return points.clamp(self._down[samples] / unit, self._up[samples] / unit).clamp_(-1, 1)

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        offsets = super().offsets(samples, perturbations)
        return offsets.clamp(self._down[samples, None], self._up[samples, None])
