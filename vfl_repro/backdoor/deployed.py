"""A trained federation behind its defence, as one party can reach it at prediction time."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.backdoor.filters import Filter
from vfl_repro.backdoor.limits import Limits, ValidFeatures
from vfl_repro.backdoor.poisoning import Poisoned, Trained
from vfl_repro.data.types import Split
from vfl_repro.evasion.server import Server, decisions
from vfl_repro.evasion.top import Inputs, Queries, Top
from vfl_repro.federation.batches import embed_all, take
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.subject import Subject, defenders_seed
from vfl_repro.models.filtered import Filtered
from vfl_repro.support.progress import check_time
from vfl_repro.support.randomness import numpy_stream, stream_seed

CHUNK = 1024
KEPT_VALUES = 2**25  # of the training rows' embeddings; beyond that a sample of rows is kept
# From the party's honest (rows, width) values to those that it would like to use.
Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Rows:
    """Some rows: all clients' honest `embeddings` joined, and the party's `own` values."""

    embeddings: Tensor
    own: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Tensor | slice) -> Self:
        return type(self)(self.embeddings[chosen], self.own[chosen], self.labels[chosen])


class Deployed:
    """Judges what the party sends. Its values are its embedding, or with `valid` its features.

    Args:
        subject: The data, and the device.
        trained: The federation.
        guard: A defence that acts only now, or None.
        party: Numbered from 0.
        valid: The values that its features can take, if it changes those.
        seed: Draws the defences' noise.

    Attributes:
        training, test: The rows of those splits.
        limits: What the party may use.
    """

    def __init__(
        self,
        subject: Subject,
        trained: Trained,
        guard: Filter | Server | None,
        party: int,
        *,
        valid: ValidFeatures | None,
        seed: int,
    ) -> None:
        self.federation = trained.federation
        self.decision = subject.decision
        self.defense = trained.defense.deciding(self.decision)
        self.party = party
        self.valid = valid
        self.device = subject.device
        self._exchange = Exchange([trained.defense], seed=defenders_seed(seed))
        self._occasions = 0
        data = subject.data
        self._shape = data.train.features[party].shape[1:]
        self.test = self._rows(data.test, np.arange(len(data.test)))
        most = max(CHUNK, KEPT_VALUES // (self.test.embeddings.shape[1] + self.test.own.shape[1]))
        kept = np.sort(numpy_stream(seed, "kept rows").permutation(len(data.train))[:most])
        self.training = self._rows(data.train, kept)
        self.limits = valid or Limits(*self.training.own.aminmax(dim=0))

        self.top: nn.Module = self.federation.top
        self.server: Server | None = None
        if isinstance(guard, Filter):
            sent = self._sent(trained, kept).split(self.widths, dim=1)
            self.top = guard.calibrated(self.top, lambda: sent)
        elif guard is not None:
            self.server = copy.deepcopy(guard)
            generator = torch.Generator(self.device).manual_seed(stream_seed(seed, "server"))
            top = Top(self.top, decision=self.decision)
            self.server.deploy(top, lambda: self._sent(trained, kept), generator)

    def _predicting(self) -> AbstractContextManager[None]:
        self._occasions += 1
        return self._exchange.predicting(self.federation, f"backdoor {self._occasions}")

    def _rows(self, split: Split, rows: np.ndarray) -> Rows:
        with self._predicting():
            parts = embed_all(list(self.federation.bottoms), split.features, rows, self.device)
        self.widths = [part.shape[1] for part in parts]
        own = parts[self.party]
        if self.valid:
            own = take([split.features[self.party]], rows, self.device)[0].flatten(1)
        labels = torch.as_tensor(split.labels[rows], dtype=torch.int64, device=self.device)
        return Rows(torch.cat(parts, dim=1), own, labels)

    def _sent(self, trained: Trained, kept: np.ndarray) -> Tensor:
        """What a defence calibrates on. The server cannot tell poisoned rows from the rest."""
        parts = [part.clone() for part in self.training.embeddings.split(self.widths, dim=1)]
        if isinstance(trained, Poisoned) and len(trained.altered):
            _, places, among = np.intersect1d(kept, trained.altered.numpy(), return_indices=True)
            parts[self.party][places] = trained.sent[among].to(parts[self.party])
        return torch.cat(parts, dim=1)

    def _received(self, rows: Rows, change: Change | None) -> Tensor:
        if change is None:
            return rows.embeddings
        sent = self.limits.nearest(change(rows.own), rows.own)
        if self.valid:
            with self._predicting():
                sent = self.federation.bottoms[self.party](sent.view(len(rows), *self._shape))
        parts: list[Tensor] = list(rows.embeddings.split(self.widths, dim=1))
        parts[self.party] = sent.float()
        return torch.cat(parts, dim=1)

    @torch.no_grad()
    def answers(self, rows: Rows, change: Change | None = None) -> Tensor:
        """The class that each row gets, or `ABSTAIN`."""
        found = []
        for some in _chunks(rows):
            received = self._received(some, change)
            if self.server:
                found.append(decisions(self.server, received, CHUNK))
            elif self.decision.threshold is not None:
                found.append(self.decision.classes(self.top(received)))
            else:
                found.append(self.defense.answers(self.top, received))
        return torch.cat(found)

    @torch.no_grad()
    def proved(self, rows: Rows) -> Tensor | None:
        """The rows that the defence proves to get no other class, if it has a proof."""
        if self.decision.threshold is not None:
            return None  # a defence's proof is that the highest class stays so
        found = [self.defense.proved(self.top, x.embeddings, self.party) for x in _chunks(rows)]
        return None if found[0] is None else torch.cat(found)  # type: ignore[arg-type]

    def scores(self, rows: Rows, change: Change) -> tuple[Tensor, Tensor | None]:
        """For a gradient: each class's score if the party passes the filter, and its excess there.

        The filter's own gradient is 0 wherever it flags the party, which would stall a search.
        """
        received = self._received(rows, change)
        if isinstance(self.top, Filtered):
            excess = self.top.excess(received)
            passing = excess.detach().clone()
            passing[:, self.party] = 0
            logits = self.top.top(self.top.cleaned(received, passing))
            return self.decision.shifted(logits), excess[:, self.party]
        if self.server is None:
            return self.decision.shifted(self.top(received)), None
        samples = torch.arange(len(rows), device=self.device)
        inputs = Inputs(self.server.top, received, samples[:0], fast=False)
        self.server.begin(inputs)
        return self.server.scores(Queries(inputs, samples, received[:, None, :0])), None


def _chunks(rows: Rows) -> Iterator[Rows]:
    for start in range(0, max(1, len(rows)), CHUNK):
        check_time()
        yield rows[start : start + CHUNK]
