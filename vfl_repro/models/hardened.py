"""The layers that a defence adds to a server's top: a clip, and a bounded vote."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class Clip(nn.Module):
    """Keeps each value within its own range. NaN counts as the lower end."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low.clone())
        self.register_buffer("high", high.clone())

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings.nan_to_num(-torch.inf).clamp(self.low, self.high)


class Vote(nn.Module):
    """A head for each client, whose softmax outputs are averaged. Returns the logarithms.

    Whatever a client sends, its head casts one vote: shares of the classes that sum to 1.
    """

    def __init__(self, widths: Sequence[int], hidden: Sequence[int], classes: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.hidden = list(hidden)
        self.classes = classes
        self.heads = nn.ModuleList(_head(width, *hidden, classes) for width in widths)

    def logits(self, embeddings: Tensor) -> Tensor:
        """(samples, clients, classes), finite also for a client that sends NaN or infinity."""
        parts = zip(self.heads, embeddings.float().split(self.widths, dim=1), strict=True)
        return torch.stack([head(part) for head, part in parts], dim=1).nan_to_num()

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.logits(embeddings).softmax(2).mean(1).clamp_min(1e-30).log()


def _head(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def without_clip(top: Any) -> tuple[Clip | None, Any]:
    """The clip that `with_clip` put in front of a top, if any, and that top."""
    if type(top) is nn.Sequential and len(top) == 2 and type(top[0]) is Clip:
        return top[0], top[1]
    return None, top


def with_clip(top: nn.Module, low: Tensor, high: Tensor) -> nn.Sequential:
    inner, rest = without_clip(top)
    ends = (low, high) if inner is None else (inner(low), inner(high))
    return nn.Sequential(Clip(*ends), rest).train(top.training)
