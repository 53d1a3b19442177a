"""The Gaussian mechanism on each sample's gradient (Abadi et al. 2016)."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from vfl_repro.errors import require_number
from vfl_repro.federation.defense import Gradients
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.copies import is_patched
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.models.kernels.fourier import FourierConv

WEIGHTED = (nn.Linear, nn.Conv2d, FourierConv)
PLAIN = (nn.Sequential, nn.Identity, nn.Flatten, nn.MaxPool2d, nn.ReLU, nn.Sigmoid, nn.Tanh)


class SampleClipping(GradientDefense):
    """Scale each sample's gradient to a norm of at most `clip`, and add noise of spread
    `sigma`·`clip` to each entry of the batch's sum. The server gets that sum over the batch size.
    """

    def __init__(self, clip: float = 1.0, sigma: float = 1.0, delta: float = 1e-5) -> None:
        self.clip = require_number("defense.clip", clip, high=1e6, above=True)
        self.sigma = require_number("defense.sigma", sigma, high=1e4)
        self.delta = require_number("defense.delta", delta, high=0.5, above=True)

    @property
    def changes_gradients(self) -> bool:
        return True

    def noise(self, batch_size: int) -> float:
        """Its spread in each entry that the server gets."""
        return self.sigma * self.clip / batch_size

    def differentiate(
        self,
        federation: Federation,
        features: Sequence[Tensor],
        labels: Tensor,
        generator: torch.Generator,
    ) -> tuple[Gradients, Tensor]:
        trained = {name: one for name, one in federation.named_parameters() if one.requires_grad}
        parameters = list(trained.values())
        losses, norms = sample_norms(federation, features, labels)
        weights = (self.clip / norms).clamp(max=1.0)
        values = torch.autograd.grad((weights * losses).mean(), parameters, materialize_grads=True)
        spread = self.noise(len(labels))
        noisy = (
            one + spread * torch.randn(one.shape, generator=generator).to(one) for one in values
        )
        sent = {name: one.contiguous() for name, one in zip(trained, noisy, strict=True)}
        return sent, losses.mean()


def sample_norms(
    federation: Federation, features: Sequence[Tensor], labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Each sample's loss, and the norm of that loss's gradient.

    For plain stacks of layers one backward pass gives them all. Others take a pass for each sample.
    """
    layers, calls = _plain_layers(federation), []

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((layer, inputs[0].detach(), output))
        return output.clone()  # the next layer may work in place

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        losses = nn.functional.cross_entropy(federation(features), labels, reduction="none")
    if layers and all(len(inputs) == len(labels) for _, inputs, _ in calls):
        slopes = torch.autograd.grad(losses.sum(), [call[2] for call in calls], retain_graph=True)
        squares = (_squares(*call[:2], slope) for call, slope in zip(calls, slopes, strict=True))
        return losses, torch.stack(list(squares)).sum(0).sqrt()
    parameters = [one for one in federation.parameters() if one.requires_grad]
    each = (
        torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        for loss in losses
    )
    return losses, torch.stack([nn.utils.get_total_norm(gradients) for gradients in each])


def _plain_layers(federation: Federation) -> list[nn.Module]:
    """The layers with weights, or none if a weight might be used in any other way, or twice."""
    nets: list[Any] = [part.net for part in (*federation.bottoms, federation.top)]
    if any(
        type(one) not in WEIGHTED + PLAIN or is_patched(one) for n in nets for one in n.modules()
    ):
        return []
    uses = [one for _, one in federation.named_parameters(remove_duplicate=False)]
    if len(set(map(id, uses))) < len(uses) or not all(one.requires_grad for one in uses):
        return []
    layers = [one for one in federation.modules() if isinstance(one, WEIGHTED)]
    for one in layers:
        if isinstance(one, nn.Conv2d) and (
            one.groups > 1 or one.padding_mode != "zeros" or isinstance(one.padding, str)
        ):
            return []
    return list(layers)


def _squares(layer: Any, inputs: Tensor, slopes: Tensor) -> Tensor:
    """Each sample's squared gradient norm in one layer, from its inputs and its outputs' slopes."""
    if isinstance(layer, nn.Conv2d):
        padding: Any = layer.padding
        inputs = nn.functional.unfold(
            inputs, layer.kernel_size, layer.dilation, padding, layer.stride
        ).mT
        slopes = slopes.flatten(2).mT
    inputs, slopes = (one.reshape(len(one), -1, one.shape[-1]) for one in (inputs, slopes))
    if inputs.shape[1] ** 2 < inputs.shape[2] * slopes.shape[2]:
        # ‖SᵀX‖² = ⟨SSᵀ, XXᵀ⟩, which never forms a sample's gradient.
        squares = ((inputs @ inputs.mT) * (slopes @ slopes.mT)).sum((1, 2)).clamp(min=0)
    else:
        squares = (slopes.mT @ inputs).square().sum((1, 2))
    return squares if layer.bias is None else squares + slopes.sum(1).square().sum(1)
