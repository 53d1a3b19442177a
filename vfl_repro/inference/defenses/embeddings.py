"""Defences of the features. A client sends noisy embeddings, narrow ones, or only a vote."""

from typing import Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from vfl_repro.data.types import Features
from vfl_repro.federation.batches import take
from vfl_repro.federation.defense import Guarantee, Plan, Stage, TrainingDefense
from vfl_repro.federation.guarantees import GaussianGuarantee
from vfl_repro.federation.modules import Federation, TopModel
from vfl_repro.federation.privacy import keeps_samples_apart
from vfl_repro.inference.defenses.base import InferenceDefense, normal_like, with_bottoms
from vfl_repro.inference.settings import (
    ClientVotesSettings,
    EmbeddingNoiseSettings,
    NarrowEmbeddingSettings,
)
from vfl_repro.models.added import Extended, MeanVote, Widened
from vfl_repro.support.identity import is_ours

PROBED_ROWS = 16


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


class EmbeddingNoise(EmbeddingNoiseSettings, InferenceDefense):
    """The Gaussian mechanism: clip each embedding, and add noise, in predictions too.

    Args:
        clip: The largest norm of an embedding.
        sigma: The noise's standard deviation for each value, as a multiple of `clip`.
        frozen: Whether the bottoms keep their initial weights and stay in evaluation mode, which
            an ε needs.
        delta: The δ at which ε is stated.
    """

    protects = "features"

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        # A row is sent in each epoch, and once more to the finished model.
        self._releases = plan.epochs + 1
        with_bottoms(federation, lambda _, bottom: _Clipped(bottom, self.clip, self.frozen))
        pairs = zip(federation.bottoms, plan.data.train.features, strict=True)
        self._rows_apart = all(
            _keeps_rows_apart(bottom, share, federation.device) for bottom, share in pairs
        )
        return federation

    def protect_embedding(self, embedding: Tensor, client: int, generator: Generator) -> Tensor:
        return embedding + self.sigma * self.clip * normal_like(embedding, generator)

    def keeps_promise_with(self, other: TrainingDefense) -> bool:
        """Unless it changes an embedding after the clip, or is fitted to those without noise."""
        touches = other.overrides("protect_embedding") or other.overrides("calibrated")
        return is_ours(type(other).__module__) and not touches

    def guarantee(self) -> Guarantee:
        if not self.sigma:
            return Guarantee(None, "There is no ε without noise.")
        if not self._rows_apart:
            return Guarantee(
                None,
                "There is no ε, because a row reaches other rows' embeddings without noise, "
                "through the bottom's training or its batch norm. defense.frozen=true stops both.",
            )
        terms = (
            f"ε holds with δ={self.delta:g} for one row's features at one client, over the "
            f"{self._releases} times that it is sent. Each further prediction adds to it."
        )
        return GaussianGuarantee.of(
            terms, sigma=self.sigma, releases=self._releases, delta=self.delta, summed=False
        )


def _keeps_rows_apart(bottom: nn.Module, share: Features, device: torch.device) -> bool:
    """Whether in training a row's embedding depends on that row alone."""
    if any(parameter.requires_grad for parameter in bottom.parameters()):
        return False

    def answer(rows: np.ndarray) -> Tensor:
        return bottom(*take([share], rows, device))

    return keeps_samples_apart(bottom, answer, min(PROBED_ROWS, share.shape[0]))


class NarrowEmbedding(NarrowEmbeddingSettings, InferenceDefense):
    """Each client projects its embedding to a few values, and the server widens them again.

    Args:
        width: How many values a client sends for a row.
    """

    protects = "features"
    stage = Stage.BOTTOMS
    keeps_clients_apart = True

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        def narrowed(client: int, bottom: nn.Module) -> nn.Module:
            return Extended(bottom, [nn.Linear(plan.widths[client], self.width)])

        federation.top = TopModel(Widened(federation.top.net, self.width, plan.widths))
        return with_bottoms(federation, narrowed)


class ClientVotes(ClientVotesSettings, InferenceDefense):
    """Bounded voting with the heads at the clients, who send only class probabilities.

    The server's mean of the votes replaces the top.

    Args:
        width: Of the hidden layer in a client's head.
    """

    protects = "features"
    stage = Stage.HEADS
    replaces_top = True

    def clash_with(self, other: TrainingDefense) -> str | None:
        return None if other.sends_gradients else "the clients' heads learn only from gradients"

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        classes = len(plan.data.class_names)

        def voter(client: int, bottom: nn.Module) -> nn.Module:
            head = [
                nn.Linear(plan.widths[client], self.width),
                nn.ReLU(),
                nn.Linear(self.width, classes),
                nn.Softmax(1),
            ]
            return Extended(bottom, head)

        federation.top = TopModel(MeanVote(classes))
        return with_bottoms(federation, voter)
