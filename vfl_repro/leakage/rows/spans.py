"""The row spaces of a linear layer's gradients, and how far fake rows lie from them.

The layer's gradient is Vᵀ·[H | 1] / K, so each sample's input lies in its row space.
That holds at any depth and for any labels, and testing it takes only a forward pass. Where batch
norm follows the layer, V's columns sum to zero, and the space holds the inputs less their mean.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from vfl_repro.leakage.regression import factorise
from vfl_repro.leakage.rows.prior import Prior
from vfl_repro.leakage.rows.replay import Replay, Weights
from vfl_repro.support.progress import check_time
from vfl_repro.support.randomness import torch_stream
from vfl_repro.support.runtime import seeded

PROBES = 4  # fake batches on which a layer is tried
LEAST_TELLING_MISFIT = 0.01  # of other batches' rows, in a layer that is of use
MOST_OWN_SHARE = 0.05  # of that misfit, left to a batch's own rows
WHITENING_RIDGE = 0.1  # of the inputs' mean variance
WHITENED_DIRECTIONS = 256


@dataclass(frozen=True)
class Layer:
    """A linear layer, whose spaces hold its inputs `centred`, or with a 1 added if `biased`."""

    name: str
    centred: bool
    biased: bool

    @property
    def owner(self) -> str:
        """`top`, or `bottoms.N`."""
        return self.name.partition(".net")[0]

    def joined(self, tensors: Weights) -> Tensor:
        """[weight | bias] for each round, of the weights or their gradients."""
        weight = tensors[f"{self.name}.weight"]
        if not self.biased:
            return weight
        return torch.cat([weight, tensors[f"{self.name}.bias"][..., None]], dim=2)

    def rows(self, inputs: Tensor) -> Tensor:
        """Each round's inputs in the form in which they lie in its space."""
        if self.centred:
            return inputs - inputs.mean(1, keepdim=True)
        return nn.functional.pad(inputs, (0, 1), value=1.0) if self.biased else inputs

    def bases(self, gradients: Tensor, batch_size: int) -> Tensor:
        """Orthonormal rows for each round, filled up with zeros."""
        rank = min(batch_size - self.centred, *gradients.shape[1:])
        bases = gradients.new_zeros(len(gradients), rank, gradients.shape[2], dtype=torch.float64)
        for basis, gradient in zip(bases, gradients, strict=True):
            check_time()
            rows = factorise(gradient.double(), rank)[1]
            basis[: len(rows)] = rows
        return bases


def usable_layers(replay: Replay, prior: Prior, size: int) -> tuple[list[Layer], str]:
    """The first layer of each bottom, and of the top, whose row space tells a batch of fakes from
    another. If there is none, the reason."""
    rows, targets = prior.draw(PROBES, size, torch_stream(replay.setting.seed, "layers"))
    names = _linear_layers(replay, rows)
    if not names:
        return [], "no nn.Linear that is trained takes one vector per sample"
    gradients = replay.named(replay.gradients(rows, targets, None))
    found = {}
    for name, inputs in zip(names, replay.inputs(names, rows, None), strict=True):
        plain = Layer(name, centred=False, biased=f"{name}.bias" in gradients)
        if plain.owner in found:
            continue
        forms = [plain, Layer(name, centred=True, biased=False)] if size > 1 else [plain]
        misfits = {form: _own_and_other(form, inputs, gradients) for form in forms}
        holding = [form for form, (own, other) in misfits.items() if own < MOST_OWN_SHARE * other]
        if any(misfits[form][1] > LEAST_TELLING_MISFIT for form in holding):
            # Where the plain form holds, the centred one would leave out a direction of the space.
            found[plain.owner] = holding[0]
    top_convolves = any(isinstance(module, nn.Conv2d) for module in replay.model.top.modules())
    if top_convolves and len(found) > len(prior.clients):
        del found["top"]  # it would cost far more than all the bottoms
    widest = max(min(replay.trained[f"{name}.weight"].shape) for name in names)
    return list(found.values()), (
        f"no linear layer's gradient singles out a batch of {size}. That takes more inputs, and "
        f"more units that samples switch on and off, than the batch has samples, and the best "
        f"layer has {widest} at most"
    )


def _own_and_other(layer: Layer, inputs: Tensor, gradients: Weights) -> tuple[float, float]:
    """The misfit of batches to their own spaces, and to other batches' spaces."""
    bases = layer.bases(layer.joined(gradients), inputs.shape[1])
    rows = layer.rows(inputs).double()
    own = float(_sines(rows, bases).mean())
    other = float(_sines(rows.roll(1, 0), bases).mean())
    return own, other


@torch.no_grad()
def _linear_layers(replay: Replay, rows: Tensor) -> list[str]:
    """In the order of a forward pass: those called once, on one vector per sample."""
    calls: dict[str, list[int]] = {}

    def note(name: str, _: nn.Module, given: tuple[Tensor, ...]) -> None:
        calls.setdefault(name, []).append(given[0][..., 0].numel() if given else 0)

    with ExitStack() as hooks:
        for name, layer in replay.model.named_modules():
            if isinstance(layer, nn.Linear) and f"{name}.weight" in replay.trained:
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        replay.logits(rows[:1])
    return [name for name, counts in calls.items() if counts == [rows.shape[1]]]


def _sines(rows: Tensor, bases: Tensor) -> Tensor:
    """The squared sine between each row and its round's space."""
    outside = rows - rows @ bases.mT @ bases
    return outside.square().sum(2) / (rows.square().sum(2) + 1e-20)


class Spans:
    """Every round's row space at one layer.

    Angles are taken after whitening. Otherwise the few directions that all samples share lie in
    every round's space, and fakes would settle there. `sized` has rows that span each space, with
    the sizes that they have in its gradient.
    """

    def __init__(self, layer: Layer, gradients: Weights, batch_size: int) -> None:
        self.layer = layer
        seen = layer.joined(gradients)
        bases = layer.bases(seen, batch_size)
        loadings = seen @ bases.mT.to(seen)
        sized = (torch.linalg.qr(loadings, mode="r").R @ bases.to(seen)).float()
        self.sized = sized / sized.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
        sized = self.sized.flatten(0, 1)
        directions = min(WHITENED_DIRECTIONS, *sized.shape)
        with seeded(0):
            _, values, self.common = torch.svd_lowrank(sized, directions)
        power = values.square() * sized.shape[1] / sized.square().sum().clamp(min=1e-30)
        self.shrink = (self.common * (1 - (1 + power / WHITENING_RIDGE).rsqrt())).T
        live = bases.norm(dim=2, keepdim=True) > 0
        self.bases = (torch.linalg.qr(self._whitened(bases).mT).Q.mT * live).float()

    def _whitened(self, rows: Tensor) -> Tensor:
        return rows - rows @ self.common.to(rows) @ self.shrink.to(rows)

    def misfit(self, inputs: Tensor, rounds: Tensor, others: Tensor | None = None) -> Tensor:
        """(rounds, batch). Nearness to the spaces of `others` rounds counts against a row."""
        rows = self._whitened(self.layer.rows(inputs))
        misfit = _sines(rows, self.bases[rounds])
        if others is None:
            return misfit
        inside = (rows @ self.bases[others].mT).square().sum(2)
        return misfit + inside / (rows.square().sum(2) + 1e-20)
