"""A threat as it applies to one victim: its arms, and what each of them may send."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vfl_repro.bandits.base import Arms
from vfl_repro.errors import UserError
from vfl_repro.evasion.edits import Columns, Editor, Edits, ExactEdits, coordinates
from vfl_repro.evasion.threat import Box, Span, Threat
from vfl_repro.evasion.victim import Source, Victim
from vfl_repro.federation.own.top import OwnTop, Smoothed
from vfl_repro.models.hardened import Clip, without_clip

# How far, in ranges, the attacks first search beyond the range of a server that does not clip.
UNCLIPPED = 1000


@dataclass(frozen=True)
class OpenArms(Arms):
    """The sets of `untrusted` clients. A bandit gets plain `Arms`, which count only these."""

    untrusted: tuple[int, ...] = ()

    def members(self, arm: int) -> tuple[int, ...]:
        return tuple(self.untrusted[place] for place in super().members(arm))


class Space:
    """All that the arms may send to one victim under one threat.

    Its `victim` has the embeddings as the server accepts them, so clipped if it `clips`.
    With `betas`, each test sample has a room of its own, as a share of each value's range.
    """

    def __init__(self, victim: Victim, threat: Threat, betas: Tensor | None = None) -> None:
        untrusted = threat.corruptible([client.name for client in victim.clients])
        self.arms = OpenArms(len(untrusted), threat.corrupt, untrusted)
        self.victim = victim
        self.threat = threat
        self.betas = betas
        # An export or a defence puts a clip into the top, where it needs no assuming.
        self._own_clip = _clip_in(victim.top.model) if threat.reach == "any" else None
        self.clips = is_clipped(victim, threat)
        if self.clips:
            self.victim = replace(victim, embeddings=victim.embeddings.clamp(*self.ranges))

    @cached_property
    def ranges(self) -> tuple[Tensor, Tensor]:
        """The ends of each embedding value on training data, or else of the top's own clip."""
        if self._own_clip is not None and not self.threat.clip:
            return self._own_clip.low, self._own_clip.high
        if self.victim.source is not None:
            return self.victim.source.ranges
        low, high = self.victim.training().aminmax(dim=0)
        return low, high

    @property
    def source(self) -> Source:
        if self.victim.source is None:
            raise UserError("threat.reach=features needs the clients' bottoms and features.")
        return self.victim.source

    def identity(self) -> object:
        """What outcomes depend on, beside the threat and the test samples' embeddings."""
        if self.threat.reach != "features":
            return self.arms, None if self.threat.shares_a_range else self.ranges, self.betas
        source = self.source
        return self.arms, list(source.bottoms), source.test, self._columns

    def allowance(self, arm: int, rows: np.ndarray, company: Tensor | None, gradients: bool) -> Box:
        """What an arm may send for these test samples, to an attack with or without `gradients`.

        `company` has the joined embeddings that share their range, if any do.
        """
        members = self.arms.members(arm)
        threat = self.threat
        columns = self.victim.columns(members)
        own = self.victim.embeddings[rows][:, columns]
        if threat.shares_a_range:
            return threat.allowance(own, None if company is None else company[..., columns])
        if threat.reach == "features":
            return self._edits(own, members, rows, gradients)
        low, high = (end[columns] for end in self.ranges)
        view = (own.where(~own.isnan(), low) - low) / self._units[columns]
        if self.clips:
            return Span(down=(own - low).nan_to_num(), up=(high - own).nan_to_num(), view=view)
        is_bounded = threat.reach == "bounded"
        usual = threat.beta if is_bounded else UNCLIPPED
        beta = usual if self.betas is None else self.betas[rows, None]
        room = (beta * (high - low if is_bounded else self._units[columns])).expand_as(own)
        return Span(down=room, up=room, view=view)

    def _edits(
        self, own: Tensor, members: Sequence[int], rows: np.ndarray, gradients: bool
    ) -> Edits:
        bottoms = [self.source.bottoms[member] for member in members]
        editors = [self._editors(member, rows, gradients) for member in members]
        edits = Edits(own, bottoms, editors)
        if self.victim.trees is not None:
            edits = ExactEdits(edits, self.victim.columns(members))
        ends = np.cumsum([0, *self._coordinates])
        spans = [torch.arange(ends[member], ends[member + 1]) for member in members]
        edits.place = torch.cat(spans).to(own.device), int(ends[-1])
        return edits

    @cached_property
    def _units(self) -> Tensor:
        """Each value's range. One that never varied takes the widest of its client's."""
        spans = (self.ranges[1] - self.ranges[0]).split(list(self.victim.widths))
        units = torch.cat([torch.where(span > 0, span, span.max()) for span in spans])
        return torch.where(units > 0, units, 1)

    @cached_property
    def _columns(self) -> dict[int, list[Columns]]:
        return {client: self.source.editable(client, self.threat) for client in self.arms.untrusted}

    @cached_property
    def _coordinates(self) -> list[int]:
        """How many each client's features give an attack. A trusted client's give none."""
        counts = [0] * len(self.victim.widths)
        for client, inputs in self._columns.items():
            counts[client] = sum(sum(coordinates(columns)) for columns in inputs)
        return counts

    def _editors(self, client: int, rows: np.ndarray, gradients: bool) -> list[Editor]:
        pairs = zip(self._columns[client], self.source.inputs(client, rows), strict=True)
        return [Editor(columns, clean, self.threat.share, gradients) for columns, clean in pairs]


def is_clipped(victim: Victim, threat: Threat) -> bool:
    """Whether clients that may send anything are limited by a clip."""
    if victim.answers_splits:
        return False
    return threat.reach == "any" and bool(threat.clip or _clip_in(victim.top.model))


def _clip_in(top: object) -> Clip | None:
    """Also behind the adapters of a user's top, which an export in another precision gets."""
    if isinstance(top, Smoothed):
        top = top.exact
    if isinstance(top, OwnTop) and top.form == "joined":
        top = top.net
    return without_clip(top)[0]
