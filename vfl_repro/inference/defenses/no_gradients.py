"""Clients that learn alone, and so hear nothing of the labels."""

import math

from torch import Tensor, nn

from vfl_repro.federation.defense import Plan
from vfl_repro.federation.modules import Federation
from vfl_repro.inference.defenses.base import InferenceDefense, with_bottoms


class _Autoencoder(nn.Module):
    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features)


class NoGradients(InferenceDefense):
    """Each client trains its bottom to rebuild its own features. The server trains only the top."""

    protects = "labels"
    sends_gradients = False

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        sizes = [math.prod(share.shape[1:]) for share in plan.data.train.features]
        self._decoders = list(map(nn.Linear, plan.widths, sizes))
        return with_bottoms(federation, lambda n, bottom: _Autoencoder(bottom, self._decoders[n]))

    def client_loss(self, features: Tensor, embedding: Tensor, client: int) -> Tensor:
        rebuilt = self._decoders[client](embedding)
        return nn.functional.mse_loss(rebuilt, features.reshape(rebuilt.shape).to(rebuilt))
