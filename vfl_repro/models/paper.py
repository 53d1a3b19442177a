"""The architectures of Yao et al. (ICLR 2024). Only FashionMNIST's widths are published."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.trained import MIN_EPOCHS, TrainedModel
from vfl_repro.models.settings import PaperModelSettings
from vfl_repro.models.small import hidden_layers, linear_bottom
from vfl_repro.models.winograd import SmallMapConv
from vfl_repro.records.notes import TRAINING, Note

Parts = tuple[list[BottomModel], list[nn.Module]]


class JoinStrips(nn.Module):
    """Puts the clients' flattened feature maps, each (channels, height, width), side by side."""

    def __init__(self, shapes: Sequence[Sequence[int]], axis: int) -> None:
        super().__init__()
        self.shapes = [tuple(shape) for shape in shapes]
        self.axis = axis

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


def _convolutions(inputs: int, *stages: Sequence[int]) -> list[nn.Module]:
    """Conv-BN-ReLU for each width, with a max-pool between stages."""
    layers: list[nn.Module] = []
    for stage in stages:
        if layers:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        for width in stage:
            layers += [SmallMapConv(inputs, width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            inputs = width
    return layers


@torch.no_grad()
def _output_shape(layers: Sequence[nn.Module], *shape: int) -> tuple[int, ...]:
    net = nn.Sequential(*layers).eval()
    result = tuple(net(torch.zeros(1, *shape)).shape[1:])
    net.train()
    return result


def _linear_relu_bn(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.ReLU(), nn.BatchNorm1d(outputs)]


def _weight_normed(inputs: int, outputs: int) -> nn.Module:
    layer = weight_norm(nn.Linear(inputs, outputs))
    # torch adds a hook for its old checkpoints, and no outcome of a model with hooks is stored.
    layer._load_state_dict_pre_hooks.clear()
    return layer


def _he_initialised(layers: list[nn.Module]) -> list[nn.Module]:
    # With torch's default, the signal dies out in a deep stack that has no batch norm.
    for layer in layers:
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layers


def _credit(data: VerticalData) -> Parts:
    bottoms = [linear_bottom(share, 16) for share in data.train.features]
    hidden = [*_linear_relu_bn(16 * len(bottoms), 64), *_linear_relu_bn(64, 32)]
    if len(data.class_names) != 2:
        raise UserError("The paper's Credit model has two classes. Use model=small for this data.")
    return bottoms, [*hidden, _weight_normed(32, 1), SigmoidLogits()]


def _real_sim(data: VerticalData, extra_layers: int = 0, second_dropout: bool = False) -> Parts:
    bottoms = [
        BottomModel(nn.Sequential(*_linear_relu_bn(share.shape[1], 64), *_linear_relu_bn(64, 16)))
        for share in data.train.features
    ]
    top = [*hidden_layers(16 * len(bottoms), 128), nn.Dropout(0.5)]
    top += hidden_layers(*[128] * (1 + extra_layers), 64)
    top += [nn.Dropout(0.5)] if second_dropout else []
    return bottoms, [*top, *hidden_layers(64, 32), nn.Linear(32, len(data.class_names))]


def _fashion_mnist(data: VerticalData, third_pool: bool = False) -> Parts:
    bottoms = [linear_bottom(share, 448) for share in data.train.features]
    top = [JoinStrips([(64, 7, 1)] * len(bottoms), axis=3), nn.Conv2d(64, 128, 2, padding=1)]
    top += [nn.BatchNorm2d(128), nn.ReLU(inplace=True)]
    stages: list[list[int]] = [[128], [256] * 3, [512] * 3] + [[]] * third_pool
    top += [*_convolutions(128, *stages), nn.Flatten()]
    for inputs in (_output_shape(top, 448 * len(bottoms))[0], 512):
        top += [nn.Linear(inputs, 512), nn.Dropout(0.5), nn.ReLU()]
    return bottoms, [*top, nn.Linear(512, len(data.class_names))]


def _cifar10(data: VerticalData) -> Parts:
    strips = [share.shape[1:] for share in data.train.features]
    if any(len(strip) != 3 for strip in strips):
        raise UserError("The paper's CIFAR model needs strips. Use dataset.layout=rows or columns.")
    nets = [_convolutions(strip[0], [16, 16], []) for strip in strips]
    shapes = [_output_shape(net, *strip) for net, strip in zip(nets, strips, strict=True)]
    top = [JoinStrips(shapes, axis=2 if strips[0][1] < strips[0][2] else 3)]
    layers = [*top, *_convolutions(16, [32, 32], [64, 64], [128, 128], []), nn.Flatten()]
    (flat,) = _output_shape(layers, sum(math.prod(shape) for shape in shapes))
    layers += [*hidden_layers(flat, 256, 128), nn.Linear(128, len(data.class_names))]
    return [BottomModel(nn.Sequential(*net)) for net in nets], layers


def _caltech7(data: VerticalData) -> Parts:
    bottoms = [linear_bottom(share, 64) for share in data.train.features]
    top = [*hidden_layers(64 * len(bottoms), 256, 256, 128), nn.Dropout(0.2)]
    top += [*hidden_layers(128, 128, 128, 128), nn.Dropout(0.2), *hidden_layers(128, 64, 64)]
    return bottoms, [*_he_initialised(top), nn.Linear(64, len(data.class_names))]


def _imdb(data: VerticalData) -> Parts:
    # The dataset has already run the frozen encoder, so its features are the embeddings.
    bottoms = [BottomModel(nn.Identity()) for _ in data.train.features]
    joined = sum(share.shape[1] for share in data.train.features)
    return bottoms, [*hidden_layers(joined, 128, 64), nn.Linear(64, len(data.class_names))]


ARCHITECTURES: dict[str, dict[str, Callable[[VerticalData], Parts]]] = {
    "credit": {"standard": _credit},
    "real_sim": {
        "standard": _real_sim,
        "deep": partial(_real_sim, extra_layers=3),
        "dropout": partial(_real_sim, extra_layers=3, second_dropout=True),
    },
    "fashion_mnist": {"standard": _fashion_mnist},
    "cifar10": {"standard": _cifar10},
    "caltech7": {"standard": _caltech7},
    "imdb": {"standard": _imdb},
}


class PaperModel(PaperModelSettings, TrainedModel):
    """The E-TS paper's architecture for one of its six tasks.

    Args:
        task: The name of the dataset.
        top: "standard", or for Real-sim also "deep" and "dropout".
        pools: How many pooling layers FashionMNIST's top has, 2 or 3.
        epochs, batch_size, learning_rate, seed, select_on: As for every `TrainedModel`.
    """

    def _parts(self, data: VerticalData) -> Parts:
        if self.task == "fashion_mnist" and self.pools == 3:
            return _fashion_mnist(data, third_pool=True)
        return ARCHITECTURES[str(self.task)][self.top](data)

    def build(self, data: VerticalData) -> Federation:
        bottoms, top = self._parts(data)
        return Federation(bottoms, TopModel(nn.Sequential(*top)))

    def notes(self) -> list[str]:
        notes: list[str] = []
        if self.task != "fashion_mnist":
            notes.append(
                "The paper gives this model's layers but not their widths, which are ours."
            )
        if self.epochs is not None and self.epochs < MIN_EPOCHS:
            notes.append(
                Note(f"Reduced training: {self.epochs} epochs instead of {MIN_EPOCHS}.", TRAINING)
            )
        return notes
