"""The exact answers for an attacker's pool: a threat becomes a room, and a flip evidence."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.deliverables import Witness, Witnesses
from vfl_repro.evasion.edits import Columns
from vfl_repro.evasion.exact.room import LARGEST, Room
from vfl_repro.evasion.exact.solver import Solution, Solver
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.federation.own.copies import is_patched

BLOCK_ROWS = 2048
PLAIN = (nn.Identity, nn.Flatten)
DISAGREES = (
    "Your library scores some rows otherwise than the trees that were read from it, so nothing is "
    "proved. Look for a setting that acts when it predicts, such as a limit on the trees."
)

# What the library has confirmed or contradicted holds for every threat.
_solver_for = lru_cache(maxsize=2)(Solver)


class Answers:
    """Which samples of a pool the arms can bring to their goal, and which they cannot.

    Args:
        attacker: Holds the trees, the pool, the threat and the goals.
        ends: Gives the lowest and the highest (pool, width) embeddings that edits can lead to.
            It is asked only about bottoms that do not pass their features on.

    Attributes:
        broken: (arms, samples): whether the goal can be reached.
        proved: (arms, samples): whether it cannot.
    """

    def __init__(self, attacker: Attacker, ends: Callable[[], Sequence[Tensor]]) -> None:
        assert attacker.victim.trees is not None
        self.attacker = attacker
        self.solver = _solver_for(attacker.victim.trees)
        self.ends = ends
        self.broken = np.zeros((attacker.arms.count, len(attacker.pool)), bool)
        self.proved = np.zeros_like(self.broken)
        self._tried = np.zeros_like(self.broken)

    @property
    def doubt(self) -> str | None:
        """Why no proof counts, if the trees may not be the model as it is deployed."""
        return self.solver.top.doubt or (DISAGREES if self.solver.contradicted else None)

    @torch.no_grad()
    def solve(self, arm: int, samples: np.ndarray, witnesses: Witnesses | None) -> None:
        """Each pair is solved once, and its flip then goes to the `witnesses`."""
        attacker = self.attacker
        members = attacker.arms.members(arm)
        new = samples[~self._tried[arm, samples]]
        # Behind a bottom, an embedding within the bounds need not come from any features.
        is_exact = attacker.threat.reach != "features" or all(map(self._passes_on, members))
        for start in range(0, len(new), BLOCK_ROWS):
            block = new[start : start + BLOCK_ROWS]
            room = self._room(arm, block) if is_exact else self._behind_bottoms(members, block)
            if room is None:
                break
            solution = self.solver.solve(room, attacker.goals[block], attacker.threat.targeted)
            self._tried[arm, block] = True
            if self.doubt and room.answered.any():  # no row can show such a flip to be real
                continue
            self.proved[arm, block] = solution.proved
            self.broken[arm, block] = solution.flipped & is_exact
            if is_exact and witnesses is not None:
                self._keep(witnesses, members, attacker.pool[block], solution)

    def _passes_on(self, client: int) -> bool:
        """Whether the client's embedding is its features."""
        bottom = self.attacker.space.source.bottoms[client]
        net: Any = bottom.net if isinstance(bottom, OwnBottom) else bottom
        return self.solver.top.holds_columns or (type(net) in PLAIN and not is_patched(net))

    def _closed(self, samples: np.ndarray) -> Room:
        attacker = self.attacker
        return Room.closed(attacker.victim.embeddings[attacker.pool[samples]].cpu().numpy())

    def _columns(self, members: Sequence[int]) -> np.ndarray:
        return self.attacker.victim.columns(members).cpu().numpy()

    def _room(self, arm: int, samples: np.ndarray) -> Room:
        attacker = self.attacker
        top = self.solver.top
        members = attacker.arms.members(arm)
        columns = self._columns(members)
        room = self._closed(samples)
        if attacker.threat.reach == "features":
            for member in members if attacker.threat.share else ():
                (known,) = attacker.space.source.editable(member, attacker.threat)
                room = self._with_edits(room, self._columns([member]), known)
        elif attacker.threat.reach == "bounded" or attacker.space.clips:
            room.low[:, columns], room.high[:, columns] = self._corners(arm, samples)
        elif top.holds_columns:
            room.answered[columns] = True
        else:
            room.low[:, columns] = -LARGEST
            room.high[:, columns] = LARGEST
            room.missing[columns] = top.takes_missing
        return room

    def _corners(self, arm: int, samples: np.ndarray) -> list[np.ndarray]:
        """Of the arm's values, rounded as an attack's are, since a threshold may lie just there."""
        attacker = self.attacker
        embeddings = attacker.victim.embeddings
        rows = attacker.pool[samples]
        company = None if attacker.range == "sample" else embeddings[attacker.pool]
        box = attacker.space.allowance(arm, rows, company, gradients=False)
        columns = attacker.victim.columns(attacker.arms.members(arm))
        points = embeddings.new_tensor([[-1], [1]]).expand(len(rows), 2, len(columns))
        everyone = torch.arange(len(rows), device=columns.device)
        low, high = box.sent(embeddings[rows], columns, everyone, points)[:, :, columns].unbind(1)
        if attacker.space.clips:
            low = low.minimum(attacker.space.ranges[0][columns])
            high = high.maximum(attacker.space.ranges[1][columns])
        return [end.clamp(-float(LARGEST), float(LARGEST)).cpu().numpy() for end in (low, high)]

    def _with_edits(self, room: Room, columns: np.ndarray, known: Columns) -> Room:
        """Opens one client's `columns`. Categories change freely, and so does what is missing."""
        share = self.attacker.threat.share
        top = self.solver.top
        own = room.clean[:, columns]
        low = np.broadcast_to(known.low, own.shape)
        high = np.broadcast_to(known.high, own.shape)
        if share < 1:
            step = share * (known.high - known.low)
            is_limited = np.isin(columns, columns[known.numbers])
            is_limited &= ~top.ensemble.categorical[columns]
            low = np.where(is_limited, np.fmax(own - step, low), low)
            high = np.where(is_limited, np.fmin(own + step, high), high)
        is_free = ~np.isin(np.arange(len(columns)), known.fixed)
        room.low[:, columns[is_free]] = np.fmin(low, own)[:, is_free]
        room.high[:, columns[is_free]] = np.fmax(high, own)[:, is_free]
        room.missing[columns[known.numbers]] = top.takes_missing
        discrete = columns[known.numbers[known.discrete]].tolist()
        levels = dict(zip(discrete, known.levels.astype(np.float32), strict=True))
        groups = [
            (columns[category.columns], category.patterns.astype(np.float32))
            for category in known.categories
        ]
        return replace(room, levels={**room.levels, **levels}, groups=[*room.groups, *groups])

    def _behind_bottoms(self, members: Sequence[int], samples: np.ndarray) -> Room | None:
        """One that holds every embedding which edits can lead to, and more. None if unknown."""
        try:
            ends = self.ends()
        except NoBoundError:
            return None
        columns = self._columns(members)
        room = self._closed(samples)
        low, high = (end.float().cpu().numpy()[samples][:, columns] for end in ends)
        own = room.clean[:, columns]
        room.low[:, columns] = np.nextafter(np.fmin(low, own), -LARGEST)
        room.high[:, columns] = np.nextafter(np.fmax(high, own), LARGEST)
        return room

    def _keep(
        self, witnesses: Witnesses, members: Sequence[int], rows: np.ndarray, solution: Solution
    ) -> None:
        victim = self.attacker.victim
        reach = self.attacker.threat.reach
        for place in np.flatnonzero(solution.flipped).tolist():
            if int(rows[place]) in witnesses.found:
                continue
            sent = victim.embeddings.new_tensor(solution.sent[place])
            features = None
            leaves = None
            if reach == "features":
                features = [[self._as_input(member, sent)] for member in members]
            elif reach == "any" and self.solver.top.holds_columns:
                leaves = solution.leaves[place].copy()
            witnesses.found[int(rows[place])] = Witness(members, sent, features, leaves)

    def _as_input(self, client: int, sent: Tensor) -> Tensor:
        """The features that a client passes on as its part of a joined embedding."""
        attacker = self.attacker
        (like,) = attacker.space.source.inputs(client, attacker.pool[:1])
        return sent[attacker.victim.columns([client])].view(like.shape[1:])
