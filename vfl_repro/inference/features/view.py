"""All that a curious server knows. A feature attack receives these types, and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from torch import Tensor, nn

# What an attack can ask to be given, as a record words it.
SIDE_KNOWLEDGE = {
    "rows": "some rows of the features",
    "bottom": "the trained bottom",
    "architecture": "the bottom's architecture",
    "statistics": "each feature's mean and spread",
}


@dataclass(frozen=True)
class ServerView:
    """Of some training rows, in a random order.

    `embeddings` is (times sent, rows, width): once for each epoch, and last by the trained bottom.
    `labels` are one-hot, and `others` are the other clients' last embeddings, joined. `shape` is
    that of a row's features, and `pixel_range` is None unless they are an image.
    """

    embeddings: Tensor
    labels: Tensor
    others: Tensor
    shape: tuple[int, ...]
    pixel_range: tuple[float, float] | None
    seed: int

    def without_client(self) -> "ServerView":
        return replace(self, embeddings=self.embeddings[:, :, :0])


@dataclass(frozen=True)
class SideKnowledge:
    """Each is None unless the attack names it in `knows`. Features are flat: (rows, features)."""

    rows: tuple[ServerView, Tensor] | None = None
    bottom: nn.Module | None = None
    architecture: nn.Module | None = None  # the bottom, with weights drawn afresh
    statistics: tuple[Tensor, Tensor] | None = None


class FeatureAttack(ABC):
    knows: tuple[str, ...] = ()

    @abstractmethod
    def rebuild(self, view: ServerView, side: SideKnowledge) -> Tensor | None:
        """The rows' features, (rows, features), or None where the attack does not apply."""
