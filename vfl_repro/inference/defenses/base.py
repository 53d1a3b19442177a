"""The base of the defences at the cut layer, and the parts that several share."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn

from vfl_repro.federation.defense import Guarantee as Guarantee
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.modules import BottomModel, Federation

SECRETS = ("labels", "features")


class InferenceDefense(TrainingDefense):
    """The base of a defence against leaks at the cut layer. It changes nothing.

    A subclass overrides `protect_gradient`, `protect_embedding`, `protect_labels`, `loss`,
    `client_loss`, `adapt` or `guarantee`, which `TrainingDefense` describes. No attack can replay
    the generator that it is handed.

    Attributes:
        protects: The secret that it is meant for, "labels", "features" or "membership".
    """

    suits = SECRETS


def normal_like(values: Tensor, generator: Generator) -> Tensor:
    """Standard normal noise. It is drawn on the CPU, so that every device gets the same."""
    return torch.randn(values.shape, generator=generator).to(values)


def with_bottoms(federation: Federation, wrap: Callable[[int, nn.Module], nn.Module]) -> Federation:
    """Each bottom becomes `wrap(client, bottom)`."""
    wrapped = [wrap(client, bottom) for client, bottom in enumerate(federation.bottoms)]
    federation.bottoms = nn.ModuleList(map(BottomModel, wrapped))
    return federation
