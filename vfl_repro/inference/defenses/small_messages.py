"""Defences that change what a client sends: a few values, or only a vote."""

import torch
from torch import Tensor, nn

from vfl_repro.errors import require_int
from vfl_repro.federation.defense import Plan
from vfl_repro.federation.modules import Federation, TopModel
from vfl_repro.inference.defenses.base import InferenceDefense, with_bottoms


class _Widened(nn.Module):
    """Brings narrow embeddings back to the widths that the top takes."""

    def __init__(self, narrow: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.narrow = narrow
        self.layers = nn.ModuleList([nn.Linear(narrow, width) for width in widths])

    def forward(self, joined: Tensor) -> Tensor:
        pairs = zip(self.layers, joined.split(self.narrow, dim=1), strict=True)
        return torch.cat([layer(part) for layer, part in pairs], dim=1)


class NarrowEmbedding(InferenceDefense):
    """Each client projects its embedding to `width` values."""

    protects = "features"

    def __init__(self, width: int = 2) -> None:
        self.width = require_int("defense.width", width, 1, 4096)

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        federation.top = TopModel(nn.Sequential(_Widened(self.width, plan.widths), federation.top))
        return with_bottoms(
            federation, lambda n, net: nn.Sequential(net, nn.Linear(plan.widths[n], self.width))
        )


class _MeanVote(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def forward(self, votes: Tensor) -> Tensor:
        return votes.unflatten(1, (-1, self.classes)).mean(1).clamp(min=1e-12).log()


class ClientVotes(InferenceDefense):
    """Bounded voting with the heads at the clients, who send only class probabilities.

    The server's mean of the votes replaces the top.
    """

    protects = "features"

    def __init__(self, width: int = 64) -> None:
        self.width = require_int("defense.width", width, 1, 4096)

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        classes = len(plan.data.class_names)

        def voter(client: int, bottom: nn.Module) -> nn.Module:
            hidden = nn.Linear(plan.widths[client], self.width), nn.ReLU()
            return nn.Sequential(bottom, *hidden, nn.Linear(self.width, classes), nn.Softmax(1))

        federation.top = TopModel(_MeanVote(classes))
        return with_bottoms(federation, voter)
