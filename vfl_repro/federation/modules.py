"""The clients' bottom models, the server's top model, and the federation that joins them."""

from collections.abc import Sequence

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn


class BottomModel(LightningModule):
    """One client's features to its embedding, (samples, width)."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, features: Tensor) -> Tensor:
        return self.net(features).reshape(len(features), -1)


class TopModel(LightningModule):
    """The joined embeddings to logits, (samples, classes)."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.net(embeddings)


class Federation(LightningModule):
    """A bottom for each client, and the top. Horizontally, all workers share one bottom."""

    # Whose weights its training kept, counted from 1. None if they came from the cache.
    kept_epoch: int | None = None

    def __init__(
        self, bottoms: Sequence[BottomModel], top: TopModel, learning_rate: float = 1e-3
    ) -> None:
        super().__init__()
        self.bottoms = nn.ModuleList(bottoms)
        self.top = top
        self.learning_rate = learning_rate
        self.weight_decay = 0.0  # the model's own
        self.added_decay = 0.0  # a defence's

    def embed(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [bottom(share) for bottom, share in zip(self.bottoms, features, strict=True)]

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.top(torch.cat(self.embed(features), dim=1))

    def training_step(self, batch: tuple[Sequence[Tensor], Tensor]) -> Tensor:
        features, labels = batch
        return nn.functional.cross_entropy(self(features), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        decay = self.weight_decay + self.added_decay
        return torch.optim.Adam(
            self.parameters(), lr=self.learning_rate, weight_decay=decay, fused=True
        )


def both_classes(values: Tensor, outputs: str = "logits") -> Tensor:
    """(samples, classes) logits or probabilities. A lone column is that of the second of two."""
    if values.shape[1] > 1:
        return values
    first = torch.zeros_like(values) if outputs == "logits" else 1 - values
    return torch.cat([first, values], dim=1)
