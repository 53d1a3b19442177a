"""Defences that change what a client sends: a few values, or only a vote.

The Gaussian mechanism on embeddings, and when it amounts to a guarantee.
"""

import warnings
from typing import Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from vfl_repro.data.types import Features
from vfl_repro.errors import require_flag, require_int, require_number
from vfl_repro.federation.batches import take
from vfl_repro.federation.defense import Guarantee, Plan
from vfl_repro.federation.modules import Federation, TopModel
from vfl_repro.inference.defenses.base import InferenceDefense, normal_like, with_bottoms


class _Clipped(nn.Module):
    """A bottom whose embeddings have a norm of at most `clip`."""

    def __init__(self, bottom: nn.Module, clip: float, frozen: bool) -> None:
        super().__init__()
        self.bottom = bottom
        self.clip = clip
        self.frozen = frozen
        if frozen:
            bottom.eval().requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        embedding = self.bottom(features)
        return embedding / (embedding.norm(dim=1, keepdim=True) / self.clip).clamp(min=1)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)


class EmbeddingNoise(InferenceDefense):
    """Clip each embedding's norm to `clip`, and add noise of spread `sigma`·`clip` to each value.

    `frozen` bottoms keep their initial weights, and stay in evaluation mode.
    """

    protects = "features"

    def __init__(
        self, clip: float = 3.0, sigma: float = 0.3, frozen: bool = False, delta: float = 1e-5
    ) -> None:
        self.clip = require_number("defense.clip", clip, high=1e6, above=True)
        self.sigma = require_number("defense.sigma", sigma, high=1e4)
        self.frozen = require_flag("defense.frozen", frozen)
        self.delta = require_number("defense.delta", delta, high=0.5, above=True)

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        # A row is sent in each epoch, and once more to the finished model.
        self._releases = plan.epochs + 1
        with_bottoms(federation, lambda _, bottom: _Clipped(bottom, self.clip, self.frozen))
        pairs = zip(federation.bottoms, plan.data.train.features, strict=True)
        self._rows_apart = all(_keeps_rows_apart(*pair, federation.device) for pair in pairs)
        return federation

    def protect_embedding(self, embedding: Tensor, client: int, generator: Generator) -> Tensor:
        return embedding + self.sigma * self.clip * normal_like(embedding, generator)

    def guarantee(self) -> Guarantee:
        if not self.sigma:
            return Guarantee(None, "There is no ε without noise.")
        if not self._rows_apart:
            return Guarantee(
                None,
                "There is no ε, because a row reaches other rows' embeddings without noise, "
                "through the bottom's training or its batch norm. defense.frozen=true stops both.",
            )
        from opacus.accountants import RDPAccountant

        accountant = RDPAccountant()
        # The server knows who is in a batch, so sampling gains nothing. One row's features put
        # for another's move its embedding by up to twice the clip.
        for _ in range(self._releases):
            accountant.step(noise_multiplier=self.sigma / 2, sample_rate=1.0)
        with warnings.catch_warnings(action="ignore"):  # that a tighter bound may exist
            epsilon = max(accountant.get_epsilon(self.delta), 0.0)
        terms = (
            f"ε holds with δ={self.delta:g} for one row's features at one client, over the "
            f"{self._releases} times that it is sent. Each further prediction adds to it. It takes "
            "the features' scaling and the bottom's initial weights as public."
        )
        return Guarantee(epsilon, terms, self.delta)


@torch.no_grad()
def _keeps_rows_apart(bottom: nn.Module, share: Features, device: torch.device) -> bool:
    """Whether in training a row's embedding depends on that row alone."""
    inner = [module for module in bottom.modules() if not list(module.children())]
    if any(one.requires_grad for one in bottom.parameters()):
        return False
    if any(module.training and list(module.buffers()) for module in inner):
        return False
    rows = np.arange(min(16, share.shape[0]))
    whole, half = (bottom(*take([share], some, device)) for some in (rows, rows[: len(rows) // 2]))
    return torch.allclose(whole[: len(half)], half, atol=1e-5)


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
