"""The layers that the defences against leaks add to a model, which an export must rebuild."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vfl_repro.federation.own.outputs import Key, pick


class Extended(nn.Module):
    """A bottom, followed by more layers at the client.

    Args:
        net: The bottom.
        layers: They take its (rows, width) embedding.
        key: If the bottom returns several things, which of them is its embedding.
    """

    def __init__(self, net: nn.Module, layers: Sequence[nn.Module], key: Key = None) -> None:
        super().__init__()
        self.net = net
        self.layers = nn.Sequential(*layers)
        self.key = key

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        embedding = pick(self.net(*inputs, **named), self.key)
        precision = next(self.layers.parameters()).dtype
        return self.layers(embedding.reshape(len(embedding), -1).to(precision))


class Widened(nn.Module):
    """A top behind layers that bring `narrow` embeddings back to the `widths` that it takes."""

    def __init__(self, net: nn.Module, narrow: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.narrow = narrow
        self.widths = list(widths)
        self.layers = nn.ModuleList([nn.Linear(narrow, width) for width in widths])
        self.net = net

    def forward(self, joined: Tensor) -> Tensor:
        pairs = zip(self.layers, joined.split(self.narrow, dim=1), strict=True)
        return self.net(torch.cat([layer(part) for layer, part in pairs], dim=1))


class MeanVote(nn.Module):
    """The logarithm of the clients' mean probabilities."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def forward(self, votes: Tensor) -> Tensor:
        return votes.unflatten(1, (-1, self.classes)).mean(1).clamp(min=1e-12).log()


class Autoencoder(nn.Module):
    """A bottom that carries its decoder along, so that both are trained and cached."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features)
