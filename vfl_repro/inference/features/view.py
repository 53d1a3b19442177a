"""All that a curious server knows. A feature attack receives these types, and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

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
    """What the server holds of some training rows, which are in a random order.

    Args:
        embeddings: Those of the client that is spied on, (times sent, rows, width): once for each
            epoch, and last by the trained bottom.
        labels: One-hot, (rows, classes).
        others: The other clients' last embeddings, joined.
        shape: That of one row's features.
        pixel_range: The lowest and highest value if the features are an image, and else None.
        seed: For the attack's own random draws.
        whole_numbers: For each flat feature that is always a whole number, such as a category's
            code, the range in which it lies.
    """

    embeddings: Tensor
    labels: Tensor
    others: Tensor
    shape: tuple[int, ...]
    pixel_range: tuple[float, float] | None
    seed: int
    whole_numbers: dict[int, range] = field(default_factory=dict)

    def without_client(self) -> "ServerView":
        """What the server would hold if this client sent nothing."""
        return replace(self, embeddings=self.embeddings[:, :, :0])


@dataclass(frozen=True)
class SideKnowledge:
    """What the server knows from elsewhere. Each is None unless the attack names it in `knows`.

    Args:
        rows: The view of some other rows, and their true features, flat: (rows, features).
        bottom: The client's trained bottom.
        architecture: That bottom, with weights drawn afresh.
        statistics: Each feature's mean, and its standard deviation.
    """

    rows: tuple[ServerView, Tensor] | None = None
    bottom: nn.Module | None = None
    architecture: nn.Module | None = None
    statistics: tuple[Tensor, Tensor] | None = None


class FeatureAttack(ABC):
    """The base of an attack by which the server rebuilds a client's features.

    Attributes:
        knows: The fields of `SideKnowledge` that it needs.
    """

    knows: tuple[str, ...] = ()

    @abstractmethod
    def rebuild(self, view: ServerView, side: SideKnowledge) -> Tensor | None:
        """The rows' features, (rows, features), or None where the attack does not apply.

        Args:
            view: What the server holds of the rows to rebuild.
            side: What `knows` asks for.
        """
