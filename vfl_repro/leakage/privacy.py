"""When clipping with noise amounts to a guarantee, and its ε.

The Gaussian mechanism on each sample's gradient (Abadi et al. 2016).
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.errors import require_number
from vfl_repro.federation.defense import Gradients
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.copies import is_patched
from vfl_repro.federation.privacy import gaussian_epsilon, keeps_samples_apart
from vfl_repro.leakage.defenses import ClippedNoise, GradientDefense
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.workers import Workers, epoch_batches
from vfl_repro.models.fourier import FourierConv
from vfl_repro.records.notes import Note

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
    layers = _plain_layers(federation)
    calls = []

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


Privacy = tuple[dict[str, float | None], list[str]]


def privacy(
    workers: Workers, played: Sequence[tuple[Setting, int]], fresh_weights: bool = True
) -> Privacy:
    """The record's metrics and notes. `played` has each training's setting and number of rounds."""
    defense = workers.defense
    if isinstance(defense, ClippedNoise):
        return _none("the batch is clipped, and not each sample. Use defense=sample_clipping")
    if not isinstance(defense, SampleClipping):
        return {"epsilon": None}, []
    if type(defense) is not SampleClipping:
        return _none("a subclass of the defence may send something else")
    if not defense.sigma:
        return _none("no noise is added")
    if not _keeps_samples_apart(workers):
        return _none(
            "a sample changes other samples' gradients, as through batch norm in training mode. "
            "batch_statistics=false stops that"
        )
    if not fresh_weights:
        return _none("the model's weights may have learnt from these samples")
    releases = sum(most_releases(*one) for one in played)
    epsilon = gaussian_epsilon(defense.sigma, releases, defense.delta)
    if not math.isfinite(epsilon):
        return _none("the noise is too small")
    public = "the labels, " * workers.setting.labels_given
    holds = f"ε holds with δ={defense.delta:g} for one sample, over the"
    limits = (
        f"Each further round adds to it. It takes {public}the batches' indices and the features' "
        "scaling as public, and does not cover the embeddings at the cut layer."
    )
    terms = Note(
        f"{holds} {releases:,} batches that hold it at most. {limits}",
        caption=f"{holds} batches that hold it. {limits}",
    )
    return {"epsilon": epsilon, "delta": defense.delta}, [terms]


def _none(reason: str) -> Privacy:
    return {"epsilon": None}, [f"There is no ε: {reason}."]


def most_releases(setting: Setting, rounds: int) -> int:
    """An epoch's last batch is filled up from its others, so this can exceed the epochs."""
    counts = torch.zeros(setting.images, dtype=torch.long)
    for epoch, first in enumerate(range(0, rounds, setting.epoch_rounds)):
        held = epoch_batches(setting, epoch)[: rounds - first]
        counts += held.flatten().bincount(minlength=setting.images)
    return int(counts.max())


def _keeps_samples_apart(workers: Workers) -> bool:
    def answer(samples: np.ndarray) -> Tensor:
        return workers.model(workers.parts(torch.from_numpy(samples)))

    return keeps_samples_apart(workers.model, answer, min(8, workers.setting.images))
