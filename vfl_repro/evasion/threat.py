"""What the attacker wants and may do.

What the corrupted clients of some samples may send. A threat builds it; the oracle asks it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vfl_repro.errors import (
    UserError,
    did_you_mean,
    require_choice,
    require_flag,
    require_int,
    require_number,
)

if TYPE_CHECKING:
    from torch import Tensor


class Box:
    """Each value may move by its sample's `epsilon`. Perturbations are in units of that bound.

    The range is each sample's own, or that of all the rows in `company` together with 0.
    """

    probe_limit = 1  # how far a row may go that is sent only to learn from
    # If an attack is not to see the embeddings in their own units: what it sees instead. If its
    # coordinates are not their columns: where they lie among how many of all clients.
    view: Tensor | None = None
    place: tuple[Tensor, int] | None = None

    def __init__(self, own: Tensor, beta: float, company: Tensor | None = None) -> None:
        self.low = own.amin(1)
        self.high = own.amax(1)
        if company is not None:
            self.low = company.min().clamp(max=0).expand(len(own))
            self.high = company.max().clamp(min=0).expand(len(own))
        self.epsilon = beta * (self.high - self.low)

    def received(self, clean: Tensor) -> Tensor:
        """The joined embeddings that perturbations are added to."""
        return clean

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
        self._down = self.low[:, None] - own
        self._up = self.high[:, None] - own

    def received(self, clean: Tensor) -> Tensor:
        return clean.clamp(self.low[:, None], self.high[:, None])

    def project(self, samples: Tensor, points: Tensor) -> Tensor:
        unit = self.epsilon[samples, None].clamp_min(1e-30)
        return points.clamp(self._down[samples] / unit, self._up[samples] / unit).clamp_(-1, 1)

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        offsets = super().offsets(samples, perturbations)
        return offsets.clamp(self._down[samples, None], self._up[samples, None])


if TYPE_CHECKING:
    from torch import Tensor

MAX_QUERIES = 10**9
NAMES_SHOWN = 12
DRAWN_CLASSES = 9  # the E-TS authors' code never draws the tenth


@dataclass(frozen=True)
class Threat:
    """`corrupt` clients may each move their embedding by `beta` times its range, per value.

    `target` is a class's number, or None for a seeded wrong class per sample. Each query is sent
    `repeats` times and its replies are averaged; every copy counts against `queries`.
    The next five fields are where the E-TS authors' code departs from that: see docs/protocols.md.

    With `reach="any"` they send whatever the server accepts. `clip=True` states that it clips each
    value to its range on training data. With None, a built-in model's server does, and a user's
    model has only the clip that it holds. With "features" they move their features by a `share` of
    their ranges.
    `trusted` clients, by name or number from 1, are never corrupted. See docs/robustness.md.
    """

    goal: str = "untargeted"
    corrupt: int = 2
    beta: float = 0.3
    queries: int = 2000
    target: int | None = None
    repeats: int = 1
    one_target: bool = False
    range: str = "sample"
    bound_on: str = "rows"
    clamp: bool = False
    success: str = "any_row"
    reach: str = "bounded"
    trusted: Sequence[int | str] = ()
    clip: bool | None = None
    share: float = 1.0

    def __post_init__(self) -> None:
        require_choice("threat.goal", self.goal, ("targeted", "untargeted"))
        require_choice("threat.range", self.range, ("sample", "value", "batch", "pool", "auto"))
        require_choice("threat.reach", self.reach, ("bounded", "any", "features"))
        if self.clip is not None:
            require_flag("threat.clip", self.clip)
        require_choice("threat.bound_on", self.bound_on, ("rows", "offsets"))
        require_choice("threat.success", self.success, ("any_row", "steps"))
        require_flag("threat.one_target", self.one_target)
        require_flag("threat.clamp", self.clamp)
        if not self.shares_a_range and (self.clamp or self.bound_on == "offsets"):
            raise UserError(
                "threat.clamp=true and threat.bound_on=offsets, as in protocol=authors, need the "
                "paper's bound. Use protocol=strict, or threat.reach=bounded with a shared range."
            )
        trusted: Any = () if self.trusted is None else self.trusted
        listed = isinstance(trusted, Iterable) and not isinstance(trusted, str)
        checked: dict[str, Any] = {
            "trusted": tuple(
                one if isinstance(one, str) else require_int("threat.trusted", one, 1)
                for one in (trusted if listed else [trusted])
            ),
            "share": require_number("threat.share", self.share, 0, 1),
            "corrupt": require_int("threat.corrupt", self.corrupt, 1),
            "beta": require_number("threat.beta", self.beta),
            "queries": require_int("threat.queries", self.queries, 1, MAX_QUERIES),
            "repeats": require_int("threat.repeats", self.repeats, 1),
        }
        if self.target is not None:
            checked["target"] = require_int("threat.target", self.target)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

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
        trusted = set()
        for one in self.trusted:
            if not isinstance(one, str):
                trusted.add(require_int("threat.trusted", one, 1, len(names)) - 1)
            elif one in names:
                trusted |= {number for number, name in enumerate(names) if name == one}
            else:
                shown = ", ".join(map(repr, names[:NAMES_SHOWN])) + " …" * (
                    len(names) > NAMES_SHOWN
                )
                raise UserError(
                    f"threat.trusted names {one!r}, which is not a client. Use a number from 1 to "
                    f"{len(names)}, or one of: {shown}.{did_you_mean(one, names)}"
                )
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
        return self.range if self.range != "auto" else "batch" if pool is None else "pool"

    def allowance(self, own: Tensor, company: Tensor | None = None) -> Box:
        """What the paper's bound lets clients send, given their (samples, columns) clean values.

        `company` has those of the whole batch or pool, if `own` is only a part of it.
        """
        shared = None if self.range == "sample" else own if company is None else company
        box = (ClampedBox if self.clamp else Box)(own, self.beta, shared)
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
