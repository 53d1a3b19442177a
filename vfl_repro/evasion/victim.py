"""The model under attack, with the embeddings of its test samples computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from vfl_repro.data.types import Client, Split
from vfl_repro.errors import UserError
from vfl_repro.evasion.edits import Columns, read_columns
from vfl_repro.evasion.fixed import features_of
from vfl_repro.evasion.threat import Threat, ends_of
from vfl_repro.evasion.top import Top
from vfl_repro.federation.batches import (
    Bottom,
    Share,
    arrays_of,
    embed,
    embed_all,
    take,
)
from vfl_repro.federation.decision import Decision
from vfl_repro.federation.own.copies import layer_names
from vfl_repro.federation.own.validator import Deployed, Frozen
from vfl_repro.models.trees.top import TreeTop, trees_of
from vfl_repro.support.runtime import full_precision, seeded

MAX_TRAINING_SAMPLES = 10_000  # enough for a defence to calibrate on


class Source:
    """What lies below the cut. Without `training` features, ranges are those of the `test` ones.

    With `keeps_missing`, as trees have it, an embedding may lack values.
    """

    def __init__(
        self,
        bottoms: Sequence[Bottom],
        test: Sequence[Share],
        training: Sequence[Share] | None,
        *,
        clients: Sequence[Client],
        device: torch.device,
        keeps_missing: bool = False,
    ) -> None:
        self.clients = clients
        self.bottoms = bottoms
        self.test = test
        self.training = training
        self.device = device
        self.keeps_missing = keeps_missing
        self._known = test if training is None else training
        self._columns: dict[tuple[int, bool], list[Columns]] = {}

    @cached_property
    def ranges(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest that each embedding value gets. 0 if it is always missing."""
        count = arrays_of(self._known[0])[0].shape[0]
        ends: list[Tensor] = []
        with seeded(0), full_precision():
            for rows in np.array_split(np.arange(count), -(-count // MAX_TRAINING_SAMPLES)):
                joined = torch.cat(self.embed(self._known, rows), dim=1)
                ends += ends_of(joined, dim=0, absent=torch.nan)
        return ends_of(torch.stack(ends), dim=0)

    def embed(self, shares: Sequence[Share], rows: np.ndarray) -> list[Tensor]:
        """Each client's (rows, width) embeddings."""
        if not self.keeps_missing:
            return embed_all(self.bottoms, shares, rows, self.device)
        pairs = zip(self.bottoms, shares, strict=True)
        return [embed(bottom, share, rows, self.device).float() for bottom, share in pairs]

    def inputs(self, client: int, rows: np.ndarray) -> list[Tensor]:
        return take(arrays_of(self.test[client]), rows, self.device)

    def looks_up(self, client: int) -> bool:
        return any("Embedding" in name for name in layer_names(self.bottoms[client]))

    def editable(self, client: int, threat: Threat) -> list[Columns]:
        """For each input, what the client can make of it under a threat."""
        inputs = self.columns(client, threat.share == 1)
        places = features_of(threat.fixed, self.clients[client])
        if not len(places):
            return inputs
        (table,) = inputs  # only a client with one table has named columns
        return [table.with_fixed(places)]

    def columns(self, client: int, whole_range: bool) -> list[Columns]:
        """For each input. Whole numbers among floats may be codes too, if the bottom has tables."""
        codes = whole_range and self.looks_up(client)
        if (client, codes) not in self._columns:
            self._columns[client, codes] = [
                read_columns(
                    array,
                    codes=codes or (array.dtype.kind != "f" and self.looks_up(client)),
                    codings=self.clients[client].codings,
                )
                for array in arrays_of(self._known[client])
            ]
        return self._columns[client, codes]


@dataclass(frozen=True)
class Victim:
    """`embeddings` is (samples, sum of `widths`). `training()` embeds training samples.

    `deployed` and `unsteady` are those of a user's `Frozen` model.
    """

    top: Top
    embeddings: Tensor
    labels: np.ndarray
    widths: tuple[int, ...]
    clients: tuple[Client, ...]
    classes: int
    training: Callable[[], Tensor]
    source: Source | None = None
    deployed: Deployed | None = None
    unsteady: Sequence[str] = ()

    @property
    def decision(self) -> Decision:
        return self.top.decision

    @property
    def trees(self) -> TreeTop | None:
        """The top, if it is an ensemble of trees."""
        return trees_of(self.top.model)

    @property
    def answers_splits(self) -> bool:
        """Whether the clients send no embeddings, and say which way a row goes at their splits."""
        return _holds_columns(self.top)

    def columns(self, members: Sequence[int]) -> Tensor:
        """Where these clients' values lie in a joined embedding."""
        ends = np.cumsum(self.widths)
        spans = [torch.arange(ends[m] - self.widths[m], ends[m]) for m in members]
        return torch.cat(spans).to(self.embeddings.device)


def make_victim(
    bottoms: Sequence[Bottom],
    top: Top,
    test: Split,
    training: Sequence[Share] | None,
    clients: Sequence[Client],
    device: torch.device,
) -> Victim:
    """For models that are known to fit their data. A user's are validated first."""
    source = Source(
        bottoms,
        test.features,
        training,
        clients=clients,
        device=device,
        keeps_missing=_holds_columns(top),
    )
    return _victim(source, top, source.embed(test.features, np.arange(len(test))), test.labels)


def victim_of(frozen: Frozen, clients: Sequence[Client]) -> Victim:
    top = Top(frozen.top, frozen.outputs, frozen.decision)
    if trees_of(frozen.top) is None:
        frozen.require_probabilities()
    source = Source(
        frozen.bottoms,
        frozen.test.features,
        frozen.training,
        clients=clients,
        device=frozen.embeddings[0].device,
        keeps_missing=_holds_columns(top),
    )
    victim = _victim(source, top, frozen.embeddings, frozen.test.labels)
    return replace(victim, deployed=frozen.deployed, unsteady=frozen.unsteady)


def _holds_columns(top: Top) -> bool:
    trees = trees_of(top.model)
    return trees is not None and trees.holds_columns


@torch.no_grad()
def _victim(source: Source, top: Top, parts: Sequence[Tensor], labels: np.ndarray) -> Victim:
    embeddings = torch.cat(list(parts), dim=1)
    training = source.training

    @cache
    def embed_training() -> Tensor:
        if training is None:
            raise UserError("This defence calibrates on training data. Pass training_features.")
        count = arrays_of(training[0])[0].shape[0]
        rows = np.random.default_rng(0).permutation(count)[:MAX_TRAINING_SAMPLES]
        with seeded(0), full_precision():  # a user's bottom may be random
            return torch.cat(source.embed(training, rows), dim=1)

    widths = tuple(part.shape[1] for part in parts)
    classes = top(embeddings[:2].clone()).shape[1]
    return Victim(
        top,
        embeddings,
        labels,
        widths=widths,
        clients=tuple(source.clients),
        classes=classes,
        training=embed_training,
        source=source,
    )
