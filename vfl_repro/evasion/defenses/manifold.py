"""Manifold projection: an autoencoder of clean embeddings in front of the top model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from vfl_repro.evasion.server import Server
from vfl_repro.evasion.settings import ManifoldProjectionSettings
from vfl_repro.evasion.top import Queries, Top
from vfl_repro.support import cache
from vfl_repro.support.identity import code_identity
from vfl_repro.support.progress import progress
from vfl_repro.support.runtime import seeded, threads

HIDDEN = 256
BATCH = 128
LEARNING_RATE = 2e-3


class ManifoldProjection(ManifoldProjectionSettings, Server):
    """Passes the joined embeddings through an autoencoder that was trained on clean ones.

    Args:
        width: The number of values in the autoencoder's bottleneck.
        steps: The batches that it trains on.
        seed: Of its initial weights and its batches.
    """

    def deploy(self, top: Top, training: Callable[[], Tensor], generator: torch.Generator) -> None:
        super().deploy(top, training, generator)
        clean = training()
        self._centre = clean.mean(0)
        self._scale = clean.std().clamp_min(1e-12)
        with seeded(self.seed):
            self._net = _autoencoder(clean.shape[1], self.width).to(clean.device)
        # A subclass may train in a way of its own, which only the whole training would show.
        key = None
        if type(self) is ManifoldProjection:
            task = repr(self._net), self.steps, self.seed, clean.cpu().numpy()
            key = cache.digest(task, code_identity([__name__]))
        weights = cache.cached_arrays("weights", key, lambda: self._fit(clean))
        self._net.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        self._net.requires_grad_(False)

    def _fit(self, clean: Tensor) -> cache.Arrays:
        scaled = (clean - self._centre) / self._scale
        optimizer = torch.optim.Adam(self._net.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        generator = torch.Generator().manual_seed(self.seed)
        with torch.enable_grad(), threads(1), progress("Autoencoder", self.steps) as advance:
            for _ in range(self.steps):
                batch = scaled[torch.randint(len(scaled), (BATCH,), generator=generator)]
                optimizer.zero_grad()
                nn.functional.mse_loss(self._net(batch), batch).backward()
                optimizer.step()
                schedule.step()
                advance()
        return {name: value.cpu().numpy() for name, value in self._net.state_dict().items()}

    def scores(self, queries: Queries) -> Tensor:
        return self.top(self._project(queries.rows()))

    def _project(self, rows: Tensor) -> Tensor:
        return self._net((rows - self._centre) / self._scale) * self._scale + self._centre

    def certified_model(self) -> nn.Module:
        return _Projected(self)


def _autoencoder(width: int, bottleneck: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, bottleneck),
        nn.Linear(bottleneck, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, width),
    )


class _Projected(nn.Module):
    """The autoencoder and the top as one module, which a certificate can trace."""

    def __init__(self, server: ManifoldProjection) -> None:
        super().__init__()
        self.project = server._project
        self.top = server.top.model

    def forward(self, rows: Tensor) -> Tensor:
        return self.top(self.project(rows))
