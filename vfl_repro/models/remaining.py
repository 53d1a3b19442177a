"""A federation without some of its parties: its architecture and its subject.

The parties that are left are numbered anew, so that no later step can send anything to the others.
"""

import copy
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.data.kept import KeptParties
from vfl_repro.data.tables.schema import Schema
from vfl_repro.data.types import Client, Split, VerticalData
from vfl_repro.federation.batches import widths
from vfl_repro.federation.modules import Federation, TopModel
from vfl_repro.federation.own.top import Smoothed
from vfl_repro.federation.own.validator import Frozen
from vfl_repro.federation.settings import TrainingSettings
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.support.fingerprint import identify

STAND_IN_ROWS = 256


class Padded(nn.Module):
    """A top that was built for more parties. It gets zeros in the place of those that are gone.

    Args:
        net: Takes all the parties' joined embeddings.
        widths: Of each of those.
        kept: The parties whose embeddings there are, numbered from 0.
    """

    def __init__(self, net: nn.Module, widths: Sequence[int], kept: Sequence[int]) -> None:
        super().__init__()
        self.net = net
        self.widths = list(widths)
        self.kept = list(kept)

    def forward(self, joined: Tensor) -> Tensor:
        sent = iter(joined.split([self.widths[party] for party in self.kept], dim=1))
        parts = [
            next(sent) if party in self.kept else joined.new_zeros(len(joined), width)
            for party, width in enumerate(self.widths)
        ]
        return self.net(torch.cat(parts, dim=1))


class WithoutParties(TrainedModel):
    """An architecture less some bottoms. The rest starts from the weights that it had with them.

    Args:
        whole: The architecture with all the parties.
        data: All the parties' data, of which a few rows stand in for the shapes of those dropped.
        parties: Who is kept.
    """

    def __init__(self, whole: TrainedModel, data: VerticalData, parties: KeptParties) -> None:
        super().__init__(**_settings_of(whole))
        self.whole = whole
        self.parties = parties
        self.clients = data.clients
        self.stand_ins = [share[:STAND_IN_ROWS] for share in data.train.features]

    @property
    def kept(self) -> list[str]:
        """The weights that could not be drawn afresh."""
        return getattr(self.whole, "kept", [])

    def build(self, data: VerticalData) -> Federation:
        data = self._with_stand_ins(data)
        federation = self.whole.build(data)
        top = Padded(federation.top.net, widths(federation, data.train), self.parties.kept)
        federation.bottoms = nn.ModuleList(self.parties.left(list(federation.bottoms)))
        federation.top = TopModel(top)
        return federation

    def _with_stand_ins(self, data: VerticalData) -> VerticalData:
        def filled(split: Split) -> Split:
            given = iter(split.features)
            repeated = np.arange(len(split)) % self.stand_ins[0].shape[0]
            shares = [
                next(given) if party in self.parties.kept else stand_in[repeated]
                for party, stand_in in enumerate(self.stand_ins)
            ]
            return Split(tuple(shares), split.labels)

        return replace(
            data,
            train=filled(data.train),
            validation=filled(data.validation),
            test=filled(data.test),
            clients=self.clients,
        )

    def notes(self) -> list[str]:
        return [*self.whole.notes(), self.parties.note]

    def epochs_for(self, data: VerticalData) -> int:
        return self._scheduled_whole().epochs_for(data)

    def weight_decay_for(self, data: VerticalData) -> float:
        return self._scheduled_whole().weight_decay_for(data)

    def _scheduled_whole(self) -> TrainedModel:
        """With this one's settings, which a defence may have changed."""
        whole = copy.copy(self.whole)
        vars(whole).update(_settings_of(self))
        return whole

    def _key(self, untrained: Federation, data: VerticalData, epochs: int) -> str | None:
        of_whole = self._scheduled_whole()._key(untrained, data, epochs)
        return of_whole and identify(of_whole, type(self), self.parties.kept)


def _settings_of(model: TrainedModel) -> dict[str, Any]:
    return {key.name: getattr(model, key.name) for key in fields(TrainingSettings)}


class Remaining(Subject):
    """A subject without some of its parties, measured on the same test rows.

    Args:
        whole: The subject with all of them.
        parties: Who is kept.
        keeps_weights: Whether its frozen model is a user's own, less some bottoms, for a training
            to go on from. Otherwise the architecture is trained afresh.
    """

    def __init__(self, whole: Subject, parties: KeptParties, keeps_weights: bool) -> None:
        self.whole = whole
        self.parties = parties
        self.device = whole.device
        self.may_move = False
        self.decision = whole.decision
        self._keeps_weights = keeps_weights and whole.has_weights
        self._frozen = {}

    # These two are made on first use, since a user's model may be one that cannot be drawn afresh.
    @cached_property
    def model(self) -> WithoutParties:  # type: ignore[override]
        return WithoutParties(self.whole.fresh(), self.whole.data, self.parties)

    @cached_property
    def data(self) -> VerticalData:
        return self.parties.data(replace(self.whole.data, test=self.whole.test_rows()))

    @property
    def clients(self) -> tuple[Client, ...]:
        if self._keeps_weights:
            return tuple(self.parties.left(self.whole.clients))
        return self.data.clients

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.whole.class_names

    @property
    def schema(self) -> Schema | None:
        return self.whole.schema

    @property
    def dropped(self) -> tuple[str, ...]:
        return (*self.whole.dropped, *self.parties.dropped)

    @property
    def checksum(self) -> str:
        return self.whole.checksum

    @property
    def notes(self) -> list[str]:
        return self.whole.notes

    @property
    def has_weights(self) -> bool:
        return self._keeps_weights

    @property
    def is_built_in(self) -> bool:
        return self.whole.is_built_in

    def frozen(self, split: str = "test") -> Frozen:
        if self._keeps_weights:
            return self._less_bottoms(self.whole.frozen(split))
        return super().frozen(split)

    def held_out_rows(self) -> Split:
        return self.parties.split(self.whole.held_out_rows())

    def for_choosing(self) -> tuple[Frozen, Split]:
        if not self._keeps_weights:
            return self.frozen(), self.held_out_rows()
        frozen, rows = self.whole.for_choosing()
        return self._less_bottoms(frozen), self.parties.split(rows)

    def _less_bottoms(self, frozen: Frozen) -> Frozen:
        left = self.parties.left
        top = frozen.top
        outputs = frozen.outputs
        if isinstance(top, Smoothed):  # a training goes on from the copy in full precision
            outputs = top.outputs
            top = top.smooth
        if isinstance(top, nn.Module):  # any other top can only be replaced
            top = Padded(top, [part.shape[1] for part in frozen.embeddings], self.parties.kept)
        return replace(
            frozen,
            bottoms=left(frozen.bottoms),
            top=top,
            outputs=outputs,
            test=self.parties.split(frozen.test),
            embeddings=left(frozen.embeddings),
            training=frozen.training and left(frozen.training),
            notes=[*frozen.notes, self.parties.note],
            deployed=None,
        )
