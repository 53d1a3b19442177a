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
from vfl_repro.evasion.top import Top
from vfl_repro.federation.batches import (
    Bottom,
    Share,
    arrays_of,
    embed_all,
    take,
)
from vfl_repro.federation.own.copies import layer_names
from vfl_repro.federation.own.validator import Deployed, Frozen
from vfl_repro.support.runtime import full_precision, seeded

MAX_TRAINING_SAMPLES = 10_000  # enough for a defence to calibrate on


class Source:
    """What lies below the cut. Without `training` features, ranges are those of the `test` ones."""

    def __init__(
        self,
        bottoms: Sequence[Bottom],
        test: Sequence[Share],
        training: Sequence[Share] | None,
        *,
        clients: Sequence[Client],
        device: torch.device,
    ) -> None:
        self.clients = clients
        self.bottoms = bottoms
        self.test = test
        self.training = training
        self.device = device
        self._known = test if training is None else training
        self._columns: dict[tuple[int, bool], list[Columns]] = {}

    @cached_property
    def ranges(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest that each embedding value gets."""
        count = arrays_of(self._known[0])[0].shape[0]
        ends: list[Tensor] = []
        with seeded(0), full_precision():
            for rows in np.array_split(np.arange(count), -(-count // MAX_TRAINING_SAMPLES)):
                joined = torch.cat(embed_all(self.bottoms, self._known, rows, self.device), dim=1)
                ends += joined.aminmax(dim=0)
        low, high = torch.stack(ends).aminmax(dim=0)
        return low, high

    def inputs(self, client: int, rows: np.ndarray) -> list[Tensor]:
        return take(arrays_of(self.test[client]), rows, self.device)

    def looks_up(self, client: int) -> bool:
        return any("Embedding" in name for name in layer_names(self.bottoms[client]))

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
    parts = embed_all(bottoms, test.features, np.arange(len(test)), device)
    return _victim(bottoms, top, parts, test=test, training=training, clients=clients)


def victim_of(frozen: Frozen, clients: Sequence[Client]) -> Victim:
    victim = _victim(
        frozen.bottoms,
        Top(frozen.top, frozen.outputs),
        frozen.embeddings,
        test=frozen.test,
        training=frozen.training,
        clients=clients,
    )
    return replace(victim, deployed=frozen.deployed, unsteady=frozen.unsteady)


@torch.no_grad()
def _victim(
    bottoms: Sequence[Bottom],
    top: Top,
    parts: Sequence[Tensor],
    test: Split,
    training: Sequence[Share] | None,
    clients: Sequence[Client],
) -> Victim:
    embeddings = torch.cat(list(parts), dim=1)

    @cache
    def embed_training() -> Tensor:
        if training is None:
            raise UserError("This defence calibrates on training data. Pass training_features.")
        count = arrays_of(training[0])[0].shape[0]
        rows = np.random.default_rng(0).permutation(count)[:MAX_TRAINING_SAMPLES]
        with seeded(0), full_precision():  # a user's bottom may be random
            return torch.cat(embed_all(bottoms, training, rows, embeddings.device), dim=1)

    widths = tuple(part.shape[1] for part in parts)
    classes = top(embeddings[:2].clone()).shape[1]
    source = Source(bottoms, test.features, training, clients=clients, device=embeddings.device)
    return Victim(
        top,
        embeddings,
        test.labels,
        widths=widths,
        clients=tuple(clients),
        classes=classes,
        training=embed_training,
        source=source,
    )
