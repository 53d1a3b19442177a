"""Terms in a loss that keep a secret out of the embeddings. Either secret can be meant.

The server adds the term for the labels, and each client for its features. The last epoch is kept,
since an early one may be the most accurate just because the penalty has not yet acted.
"""

import torch
from torch import Generator, Tensor, nn

from vfl_repro.federation.defense import Plan, Received
from vfl_repro.federation.modules import Federation, TopModel
from vfl_repro.inference.defenses.base import InferenceDefense, normal_like, with_bottoms
from vfl_repro.inference.settings import BottleneckSettings, DistanceCorrelationSettings, Secret

TINY = 1e-12


def distance_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Székely's, from 0 to 1, between two descriptions of the same rows."""
    first = _centred_distances(first)
    second = _centred_distances(second)
    scale = (first.square().mean() * second.square().mean() + TINY**2).sqrt()
    return ((first * second).mean() / scale).clamp(min=TINY).sqrt()


def _centred_distances(rows: Tensor) -> Tensor:
    rows = rows.reshape(len(rows), -1).float()
    distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")
    return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()


class DistanceCorrelation(DistanceCorrelationSettings, InferenceDefense):
    """A penalty on the distance correlation of embeddings and secret (Sun et al. 2022).

    Args:
        weight: Of each client's penalty in the loss.
        protects: The secret, "labels" or "features".
    """

    protects: Secret
    keeps_last_epoch = True

    def client_loss(self, features: Tensor, embedding: Tensor, client: int) -> Tensor | None:
        if self.protects == "labels":
            return None
        return self.weight * distance_correlation(embedding, features)

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        loss = super().loss(top, received, generator)
        if self.protects == "labels":
            labels = nn.functional.one_hot(received.labels)
            for embedding in received.embeddings:
                loss = loss + self.weight * distance_correlation(embedding, labels)
        return loss


class _Gaussian(nn.Module):
    """Maps an embedding to a Gaussian's mean, from which its variance follows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean = nn.Linear(width, width)
        self.log_variance = nn.Linear(width, width)

    def forward(self, embedding: Tensor) -> Tensor:
        return self.mean(embedding)

    def _log_variance(self, mean: Tensor) -> Tensor:
        return self.log_variance(mean).clamp(-20, 20)

    def draw(self, mean: Tensor, generator: Generator) -> Tensor:
        return mean + (self._log_variance(mean) / 2).exp() * normal_like(mean, generator)

    def divergence(self, mean: Tensor) -> Tensor:
        """From the standard normal, in nats a sample."""
        log_variance = self._log_variance(mean)
        return (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2


class _BehindGaussians(nn.Module):
    """A top that predicts from the means."""

    def __init__(self, gaussians: list[_Gaussian], top: nn.Module) -> None:
        super().__init__()
        self.gaussians = nn.ModuleList(gaussians)
        self.top = top
        self.widths = [gaussian.mean.in_features for gaussian in gaussians]

    def forward(self, joined: Tensor) -> Tensor:
        pairs = zip(self.gaussians, joined.split(self.widths, dim=1), strict=True)
        return self.top(torch.cat([gaussian(part) for gaussian, part in pairs], dim=1))


class Bottleneck(BottleneckSettings, InferenceDefense):
    """A Gaussian layer on each embedding, held by the secret's owner (MID, Zou et al. 2023).

    Args:
        weight: Of each layer's KL divergence in the loss.
        protects: The secret, "labels" or "features".
    """

    protects: Secret
    keeps_last_epoch = True

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        self._gaussians = list(map(_Gaussian, plan.widths))
        self._top = federation.top
        if self.protects == "features":
            return with_bottoms(
                federation, lambda client, bottom: nn.Sequential(bottom, self._gaussians[client])
            )
        federation.top = TopModel(_BehindGaussians(self._gaussians, federation.top))
        return federation

    def client_loss(self, features: Tensor, embedding: Tensor, client: int) -> Tensor | None:
        if self.protects == "labels":
            return None
        return self.weight * self._gaussians[client].divergence(embedding)

    def protect_embedding(self, embedding: Tensor, client: int, generator: Generator) -> Tensor:
        if self.protects == "labels":
            return embedding
        return self._gaussians[client].draw(embedding, generator)

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        if self.protects == "features":
            return super().loss(top, received, generator)
        drawn = []
        divergences = []
        for gaussian, embedding in zip(self._gaussians, received.embeddings, strict=True):
            mean = gaussian(embedding)
            drawn.append(gaussian.draw(mean, generator))
            divergences.append(gaussian.divergence(mean))
        loss = super().loss(self._top, Received(received.round, drawn, received.labels), generator)
        return loss + self.weight * sum(divergences)
