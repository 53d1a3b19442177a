"""The model under attack, with the embeddings of its test samples computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from vfl_repro.data.types import Client, Split
from vfl_repro.errors import UserError
from vfl_repro.evasion.top import Top
from vfl_repro.federation.embeddings import Bottom, Share, arrays_of, check_size, embed
from vfl_repro.federation.own import Validated
from vfl_repro.support.runtime import full_precision, seeded

MAX_TRAINING_SAMPLES = 10_000  # enough for a defence to calibrate on


@dataclass(frozen=True)
class Victim:
    """`embeddings` is (samples, sum of `widths`). `training()` embeds training samples."""

    top: Top
    embeddings: Tensor
    labels: np.ndarray
    widths: tuple[int, ...]
    clients: tuple[Client, ...]
    classes: int
    training: Callable[[], Tensor]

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
    parts = _embed(bottoms, test.features, np.arange(len(test)), device)
    return _victim(bottoms, top, parts, test.labels, training, clients)


def own_victim(own: Validated, clients: Sequence[Client]) -> Victim:
    top = Top(own.top, own.outputs)
    return _victim(own.bottoms, top, own.embeddings, own.test.labels, own.training, clients)


@torch.no_grad()
def _victim(
    bottoms: Sequence[Bottom],
    top: Top,
    parts: Sequence[Tensor],
    labels: np.ndarray,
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
            return torch.cat(_embed(bottoms, training, rows, embeddings.device), dim=1)

    widths, classes = tuple(part.shape[1] for part in parts), top(embeddings[:2].clone()).shape[1]
    return Victim(top, embeddings, labels, widths, tuple(clients), classes, embed_training)


def _embed(
    bottoms: Sequence[Bottom], features: Sequence[Share], rows: np.ndarray, device: torch.device
) -> list[Tensor]:
    """Each client's (rows, width) embeddings."""
    pairs = list(zip(bottoms, features, strict=True))
    check_size(len(rows), (embed(*pair, rows[:2], device).shape[1] for pair in pairs))
    parts = [embed(*pair, rows, device).float() for pair in pairs]
    for number, part in enumerate(parts, 1):
        if not part.isfinite().all():
            raise UserError(
                f"Client {number}'s bottom model returned NaN or infinite values. "
                "Check its weights, and its test and training features."
            )
    return parts
