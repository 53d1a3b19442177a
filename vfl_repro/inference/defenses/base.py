"""What every defence at the cut layer says of itself, and the parts that several share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn

from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.modules import BottomModel, Federation

SECRETS = ("labels", "features")


@dataclass(frozen=True)
class Guarantee:
    """Differential privacy for one row's secret, over the whole training.

    Where `epsilon` is None there is none. `terms` says what it covers, or why there is none.
    """

    epsilon: float | None
    terms: str
    delta: float = 0.0


class InferenceDefense(TrainingDefense):
    """Changes nothing. `protects` is the secret that a subclass is meant for."""

    protects: str | None = None
    notes: tuple[str, ...] = ()

    def guarantee(self) -> Guarantee | None:
        """Asked after the training."""
        return None


def normal_like(values: Tensor, generator: Generator) -> Tensor:
    return torch.randn(values.shape, generator=generator).to(values)


def with_bottoms(federation: Federation, net: Callable[[int, nn.Module], nn.Module]) -> Federation:
    """Each bottom becomes `net(client, bottom)`."""
    bottoms = enumerate(federation.bottoms)
    federation.bottoms = nn.ModuleList([BottomModel(net(*numbered)) for numbered in bottoms])
    return federation
