"""What every defence at the cut layer says of itself, and the parts that several share."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn

from vfl_repro.federation.defense import Guarantee as Guarantee
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.modules import BottomModel, Federation

SECRETS = ("labels", "features")


class InferenceDefense(TrainingDefense):
    """The base of a defence against leaks at the cut layer. It changes nothing.

    A subclass sets `protects` to the secret that it is meant for, "labels" or "features".
    """

    suits = SECRETS


def normal_like(values: Tensor, generator: Generator) -> Tensor:
    return torch.randn(values.shape, generator=generator).to(values)


def with_bottoms(federation: Federation, net: Callable[[int, nn.Module], nn.Module]) -> Federation:
    """Each bottom becomes `net(client, bottom)`."""
    bottoms = enumerate(federation.bottoms)
    federation.bottoms = nn.ModuleList([BottomModel(net(*numbered)) for numbered in bottoms])
    return federation
