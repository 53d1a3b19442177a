"""Clipping each sample's gradient and adding noise (Abadi et al. 2016), and the ε that it earns."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.federation.defense import Gradients, Guarantee
from vfl_repro.federation.guarantees import (
    GaussianGuarantee,
    Privacy,
    no_epsilon,
    privacy_of_a_person,
)
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.copies import is_patched
from vfl_repro.federation.privacy import keeps_samples_apart
from vfl_repro.leakage.defenses import ClippedNoise, GradientDefense, with_noise
from vfl_repro.leakage.network import is_plain_convolution, trainable
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.settings import SampleClippingSettings
from vfl_repro.leakage.workers import Workers, epoch_batches
from vfl_repro.models.fourier import FourierConv
from vfl_repro.records.notes import Note

WEIGHTED = (nn.Linear, nn.Conv2d, FourierConv)
PLAIN = (nn.Sequential, nn.Identity, nn.Flatten, nn.MaxPool2d, nn.ReLU, nn.Sigmoid, nn.Tanh)
PROBE_SAMPLES = 8


class SampleClipping(SampleClippingSettings, GradientDefense):
    """Clip each sample's gradient, and add Gaussian noise to the batch's sum.

    The server gets that sum over the batch size.

    Args:
        clip: The largest norm of a sample's gradient.
        sigma: The spread of the noise on each entry of the sum, as a multiple of `clip`.
        delta: The δ for which ε is stated.
    """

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
        trained = trainable(federation)
        losses, norms = sample_norms(federation, features, labels)
        weights = (self.clip / norms).clamp(max=1.0)
        clipped = torch.autograd.grad(
            (weights * losses).mean(), list(trained.values()), materialize_grads=True
        )
        spread = self.noise(len(labels))
        sent = {
            name: with_noise(gradient, spread, generator).contiguous()
            for name, gradient in zip(trained, clipped, strict=True)
        }
        return sent, losses.mean()

    def guarantee(self, releases: int = 1) -> Guarantee:
        """For a sample in so many batches, if samples do not interact."""
        if not self.sigma:
            return Guarantee(None, "There is no ε: no noise is added.")
        holds = f"ε holds with δ={self.delta:g} for one sample, over the"
        limits = (
            "Each further round adds to it. It does not cover the embeddings at the cut layer, or "
            "what the server is given: its side knowledge, and with labels_given the labels."
        )
        terms = Note(
            f"{holds} {releases:,} batches that hold it at most. {limits}",
            caption=f"{holds} batches that hold it. {limits}",
        )
        return GaussianGuarantee.of(
            terms, sigma=self.sigma, releases=releases, delta=self.delta, summed=True
        )


def privacy(
    workers: Workers,
    played: Sequence[tuple[Setting, int]],
    fresh_weights: bool = True,
    largest_group: int = 1,
) -> Privacy:
    """The record's metrics and notes. `played` has each training's setting and number of rounds."""
    defense = workers.defense
    if isinstance(defense, ClippedNoise):
        return no_epsilon("the batch is clipped, and not each sample. Use defense=sample_clipping")
    if not isinstance(defense, SampleClipping):
        return {"epsilon": None}, []
    if type(defense) is not SampleClipping:
        return no_epsilon("a subclass of the defence may send something else")
    if not _keeps_samples_apart(workers):
        return no_epsilon(
            "a sample changes other samples' gradients, as through batch norm in training mode. "
            "batch_statistics=false stops that"
        )
    releases = sum(most_releases(setting, rounds) for setting, rounds in played)
    return privacy_of_a_person(defense.guarantee(releases), largest_group, fresh_weights)


def most_releases(setting: Setting, rounds: int) -> int:
    """The most batches that hold one sample.

    An epoch's last batch is filled up from its others, so this can exceed the epochs.
    """
    counts = torch.zeros(setting.images, dtype=torch.long)
    for epoch, first in enumerate(range(0, rounds, setting.epoch_rounds)):
        held = epoch_batches(setting, epoch)[: rounds - first]
        counts += held.flatten().bincount(minlength=setting.images)
    return int(counts.max())


def _keeps_samples_apart(workers: Workers) -> bool:
    def answer(samples: np.ndarray) -> Tensor:
        return workers.model(workers.parts(torch.from_numpy(samples)))

    return keeps_samples_apart(workers.model, answer, min(PROBE_SAMPLES, workers.setting.images))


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
        outputs = [output for _, _, output in calls]
        slopes = torch.autograd.grad(losses.sum(), outputs, retain_graph=True)
        squares = [
            _squares(layer, inputs, slope)
            for (layer, inputs, _), slope in zip(calls, slopes, strict=True)
        ]
        return losses, torch.stack(squares).sum(0).sqrt()
    parameters = list(trainable(federation).values())
    norms = []
    for loss in losses:
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        norms.append(nn.utils.get_total_norm(gradients))
    return losses, torch.stack(norms)


def _plain_layers(federation: Federation) -> list[nn.Module]:
    """The layers with weights, or none if a weight might be used in any other way, or twice."""
    nets: list[Any] = [part.net for part in (*federation.bottoms, federation.top)]
    modules = [module for net in nets for module in net.modules()]
    if any(type(module) not in WEIGHTED + PLAIN or is_patched(module) for module in modules):
        return []
    uses = [parameter for _, parameter in federation.named_parameters(remove_duplicate=False)]
    if len(uses) != len(trainable(federation)):  # a weight is shared or frozen
        return []
    layers = [module for module in federation.modules() if isinstance(module, WEIGHTED)]
    if any(isinstance(layer, nn.Conv2d) and not is_plain_convolution(layer) for layer in layers):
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
    inputs = inputs.reshape(len(inputs), -1, inputs.shape[-1])
    slopes = slopes.reshape(len(slopes), -1, slopes.shape[-1])
    if inputs.shape[1] ** 2 < inputs.shape[2] * slopes.shape[2]:
        # ‖SᵀX‖² = ⟨SSᵀ, XXᵀ⟩, which never forms a sample's gradient.
        squares = ((inputs @ inputs.mT) * (slopes @ slopes.mT)).sum((1, 2)).clamp(min=0)
    else:
        squares = (slopes.mT @ inputs).square().sum((1, 2))
    return squares if layer.bias is None else squares + slopes.sum(1).square().sum(1)
