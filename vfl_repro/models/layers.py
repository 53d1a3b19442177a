"""Layers that the paper's architectures need and torch lacks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class JoinStrips(nn.Module):
    """Puts the clients' flattened feature maps, each (channels, height, width), side by side."""

    def __init__(self, shapes: Sequence[Sequence[int]], axis: int) -> None:
        super().__init__()
        self.shapes, self.axis = [tuple(shape) for shape in shapes], axis

    def forward(self, embeddings: Tensor) -> Tensor:
        parts = embeddings.split([math.prod(shape) for shape in self.shapes], dim=1)
        strips = [part.unflatten(1, s) for part, s in zip(parts, self.shapes, strict=True)]
        return torch.cat(strips, dim=self.axis).contiguous(memory_format=torch.channels_last)

    def extra_repr(self) -> str:
        return f"{self.shapes}, axis={self.axis}"


class SigmoidLogits(nn.Module):
    """One logit as two, whose softmax is its sigmoid."""

    def forward(self, logit: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(logit), logit], dim=1)
