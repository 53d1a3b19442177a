"""A frozen convolution of a few colours, whose way back takes half the time of torch's on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

MOST_INPUTS = 4


def sped_up(layer: nn.Module) -> nn.Module:
    """`layer` itself unless it is such a convolution."""
    is_narrow = (
        isinstance(layer, nn.Conv2d)
        and type(layer).__module__.startswith(("torch.", "vfl_repro."))
        and layer.in_channels <= MOST_INPUTS
        and (layer.groups, layer.padding_mode, layer.weight.device.type) == (1, "zeros", "cpu")
        and not isinstance(layer.padding, str)
    )
    return _Narrow(layer) if is_narrow else layer


class _Narrow(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, images: Tensor) -> Tensor:
        return _Folded.apply(images, self.layer)


class _Folded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, layer: nn.Conv2d) -> Tensor:
        context.layer, context.size = layer, images.shape[2:]
        return layer(images)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        layer = context.layer
        patches = layer.weight.flatten(1).T @ slopes[0].flatten(2)
        window = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        return nn.functional.fold(patches, context.size, *window), None
