"""A bottom's embeddings of many samples, computed a batch at a time."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from vfl_repro.data.types import Features
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import in_order, take

MAX_EMBEDDING_BYTES = 4 * 2**30

Bottom: TypeAlias = Callable[..., Tensor]
# A client's features: one array, or one for each input of its bottom.
Share: TypeAlias = Features | tuple[Features, ...]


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
