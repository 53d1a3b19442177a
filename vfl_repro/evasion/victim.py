"""The model under attack, with the embeddings of its test samples computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from vfl_repro.data.types import Client, Features, Split
from vfl_repro.errors import UserError
from vfl_repro.evasion.top import Top
from vfl_repro.federation.batches import in_order, take

MAX_EMBEDDING_BYTES = 4 * 2**30
MAX_TRAINING_SAMPLES = 10_000  # enough for a defence to calibrate on

Bottom = Callable[[Tensor], Tensor]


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


@torch.no_grad()
def make_victim(
    bottoms: Sequence[Bottom],
    top: Top,
    test: Split,
    training: Sequence[Features] | None,
    clients: Sequence[Client],
    device: torch.device,
) -> Victim:
    parts = _embed(bottoms, test.features, np.arange(len(test)), device)
    embeddings = torch.cat(parts, dim=1)
    try:
        classes = top(embeddings[:2]).shape[1]
    except UserError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"The top model failed on joined embeddings of width {embeddings.shape[1]}: {error}. "
            "It must take one (samples, width) argument, with the clients in order."
        ) from error
    if test.labels.max() >= classes:
        raise UserError(
            f"The labels go up to {test.labels.max()}, but the top model has {classes} classes. "
            "Number the labels from 0, in the order of the model's outputs."
        )

    @cache
    def embed_training() -> Tensor:
        if training is None:
            raise UserError("This defence calibrates on training data. Pass training_features.")
        rows = np.random.default_rng(0).permutation(training[0].shape[0])[:MAX_TRAINING_SAMPLES]
        return torch.cat(_embed(bottoms, training, rows, device), dim=1)

    widths = tuple(part.shape[1] for part in parts)
    return Victim(top, embeddings, test.labels, widths, tuple(clients), classes, embed_training)


@torch.no_grad()
def _embed(
    bottoms: Sequence[Bottom], features: Sequence[Features], rows: np.ndarray, device: torch.device
) -> list[Tensor]:
    """Each client's (rows, width) embeddings."""
    batches = []
    for batch in in_order(len(rows)):
        shares = zip(bottoms, take(features, rows[batch], device), strict=True)
        batches.append([_embed_one(n, bottom, x) for n, (bottom, x) in enumerate(shares, 1)])
        size = 4 * len(rows) * sum(part.shape[1] for part in batches[-1])
        if size > MAX_EMBEDDING_BYTES:
            raise UserError(
                f"The embeddings would take {size / 2**30:.1f} GiB, and the limit is "
                f"{MAX_EMBEDDING_BYTES // 2**30} GiB. Use fewer test samples."
            )
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def _embed_one(number: int, bottom: Bottom, share: Tensor) -> Tensor:
    try:
        embedding = bottom(share).reshape(len(share), -1).float()
    except (RuntimeError, TypeError, AttributeError) as error:
        raise UserError(
            f"Client {number}'s bottom model failed on features of shape {tuple(share.shape)}: "
            f"{error}. Give each client the features that its model was trained on."
        ) from error
    if not embedding.isfinite().all():
        raise UserError(
            f"Client {number}'s bottom model returned NaN or infinite values. "
            "Check its weights and its features."
        )
    return embedding
