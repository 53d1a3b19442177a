"""From a split's arrays to tensors and embeddings, in batches, so that sparse ones stay sparse."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from vfl_repro.data.types import Features, Split
from vfl_repro.errors import UserError
from vfl_repro.federation.exchange import Batch
from vfl_repro.federation.modules import Federation

EVALUATION_BATCH = 256
MAX_EMBEDDING_BYTES = 4 * 2**30
Bottom: TypeAlias = Callable[..., Tensor]
# A client's features: one array, or one for each input of its bottom.
Share: TypeAlias = Features | tuple[Features, ...]


def take(features: Sequence[Features], rows: np.ndarray, device: torch.device) -> list[Tensor]:
    shares = (share[rows] for share in features)
    dense = (share if isinstance(share, np.ndarray) else share.toarray() for share in shares)
    return [torch.from_numpy(share).to(device) for share in dense]


def in_order(count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, EVALUATION_BATCH):
        yield np.arange(start, min(start + EVALUATION_BATCH, count))


@torch.no_grad()
def accuracy(federation: Federation, split: Split) -> float:
    correct = 0
    for rows in in_order(len(split)):
        predicted = federation(take(split.features, rows, federation.device)).argmax(1)
        correct += int((predicted.cpu().numpy() == split.labels[rows]).sum())
    return correct / len(split)


@torch.no_grad()
def widths(federation: Federation, split: Split) -> tuple[int, ...]:
    """Of each client's embedding."""
    modes = [(module, module.training) for module in federation.modules()]
    rows = np.arange(min(2, len(split)))
    embeddings = federation.eval().embed(take(split.features, rows, federation.device))
    for module, mode in modes:
        module.training = mode
    return tuple(embedding.shape[1] for embedding in embeddings)


def batch_count(samples: int, size: int) -> int:
    # Rounding down and sharing out the rest avoids a batch of one, which batch norm refuses.
    return max(1, samples // size)


class ShuffledBatches:
    """One epoch's batches. The order follows from the seed and `epoch` alone."""

    def __init__(self, split: Split, size: int, seed: int, device: torch.device) -> None:
        self.split = split
        self.size = size
        self.seed = seed
        self.device = device
        self.epoch = 0

    def __len__(self) -> int:
        return batch_count(len(self.split), self.size)

    def __iter__(self) -> Iterator[Batch]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.split))
        first = self.epoch * len(self)
        self.epoch = self.epoch + 1
        for number, rows in enumerate(np.array_split(order, len(self)), first):
            features = take(self.split.features, rows, self.device)
            labels = torch.as_tensor(self.split.labels[rows], dtype=torch.int64, device=self.device)
            yield Batch(number, torch.from_numpy(rows), features, labels)


def arrays_of(share: Share) -> tuple[Features, ...]:
    return share if isinstance(share, tuple) else (share,)


@torch.no_grad()
def embed(bottom: Bottom, share: Share, rows: np.ndarray, device: torch.device) -> Tensor:
    """(rows, width)."""
    batches = (take(arrays_of(share), rows[batch], device) for batch in in_order(len(rows)))
    return torch.cat([bottom(*inputs).reshape(len(inputs[0]), -1) for inputs in batches])


def check_size(samples: int, widths: Iterable[int]) -> None:
    size = 4 * samples * sum(widths)
    if size > MAX_EMBEDDING_BYTES:
        raise UserError(
            f"The embeddings would take {size / 2**30:.1f} GiB, and the limit is "
            f"{MAX_EMBEDDING_BYTES // 2**30} GiB. Use fewer test samples."
        )


def embed_all(
    bottoms: Sequence[Bottom], features: Sequence[Share], rows: np.ndarray, device: torch.device
) -> list[Tensor]:
    """Each client's (rows, width) embeddings, in float32."""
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
