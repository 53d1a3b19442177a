"""The server's own runs of the model on fake batches, many rounds at once.

The rounds that the server has kept.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.server import Observation, Setting

Weights = dict[str, Tensor]


class _Enough(BaseException):
    """Ends a forward pass early. It is no Exception, which a user's module might catch."""


class Replay:
    """`rows` are (rounds, batch, features) in [0, 1]. `weights` are (rounds, parameters), flat in
    the order of `trained`, or None for those that the model has now. So are gradients.

    Only the `watched` parameters count as trained, if those are given.
    """

    def __init__(
        self, model: Federation, setting: Setting, watched: Collection[str] | None = None
    ) -> None:
        self.model = model
        self.setting = setting
        self.now = {n: one.detach() for n, one in model.named_parameters() if one.requires_grad}
        self.trained = {n: one for n, one in self.now.items() if watched is None or n in watched}
        self.size = sum(one.numel() for one in self.trained.values())
        self.vectorised = True

    def flat(self, tensors: Weights) -> Tensor:
        return torch.cat([tensors[name].flatten().float() for name in self.trained])

    def named(self, flat: Tensor) -> Weights:
        parts = flat.split([one.numel() for one in self.trained.values()], dim=1)
        pairs = zip(self.trained.items(), parts, strict=True)
        return {name: part.view(-1, *one.shape).to(one.dtype) for (name, one), part in pairs}

    def inputs(self, layers: Sequence[str], rows: Tensor, weights: Tensor | None) -> list[Tensor]:
        """What enters each of these layers, (rounds, batch, width). The pass ends at the last."""
        found: dict[str, Tensor] = {}

        def keep(name: str, _: nn.Module, given: tuple[Tensor, ...]) -> None:
            found.setdefault(name, given[0].reshape(-1, given[0].shape[-1]).float())
            if len(found) == len(layers):
                raise _Enough

        def one_round(batch: Tensor, own: Weights) -> tuple[Tensor, ...]:
            found.clear()
            with suppress(_Enough):
                self._logits(batch, own)
            return tuple(found[name] for name in layers)

        with ExitStack() as hooks:
            for name in layers:
                layer = self.model.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
            return self._each(one_round, rows, None if weights is None else self.named(weights))

    def logits(self, rows: Tensor, weights: Weights | None = None) -> Tensor:
        return self._each(lambda *given: (self._logits(*given),), rows, weights)[0]

    def gradients(self, rows: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        """Of each round's mean loss, for `targets` that are probabilities."""
        if weights is None:
            own = {name: one.expand(len(rows), *one.shape) for name, one in self.trained.items()}
        else:
            own = self.named(weights)
        leaves = [one.requires_grad_() for one in own.values()]
        with torch.enable_grad():
            loss = -(self.logits(rows, own).log_softmax(2) * targets).sum() / rows.shape[1]
            again = rows.requires_grad or targets.requires_grad
            values = torch.autograd.grad(loss, leaves, create_graph=again, materialize_grads=True)
            return torch.cat([one.flatten(1).float() for one in values], dim=1)

    def _logits(self, batch: Tensor, weights: Weights) -> Tensor:
        parts = self.setting.layout.split(batch.view(len(batch), *self.setting.shape))
        return functional_call(self.model, self.now | weights, (parts,))

    def _each(
        self, run: Callable[..., tuple[Tensor, ...]], rows: Tensor, weights: Weights | None
    ) -> list[Tensor]:
        # The faster kernels for attention have no second derivatives.
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            if self.vectorised:
                try:
                    dims = (0, None if weights is None else 0)
                    return list(vmap(run, dims)(rows, weights or self.trained))
                except Exception:  # a user's module may branch on its data, which vmap refuses
                    self.vectorised = False
            own: list[Any] = [self.trained] * len(rows)
            if weights is not None:
                each = zip(*(one.unbind() for one in weights.values()), strict=True)
                own = [dict(zip(weights, values, strict=True)) for values in each]
            return list(map(torch.stack, zip(*map(run, rows, own), strict=True)))


def cosine_misfit(fake: Tensor, seen: Tensor) -> Tensor:
    """1 − cosine, for each round's gradient."""
    lengths = fake.norm(dim=1) * seen.norm(dim=1)
    return 1 - torch.linalg.vecdot(fake, seen) / lengths.clamp(min=1e-30)


LEAST_EIGENVALUE = 1e-6
CENSORED_TRUST = 0.15


@dataclass(frozen=True)
class Rounds:
    """A row per round. `weights` is None if the model stood still, and `labels` are one-hot.

    Unless it `is_ordered`, no batches overlap in known ways, and `indices` only count places.
    `trust` weighs the gradients' entries, where a defence has spoilt some and not others.
    """

    indices: Tensor
    gradients: Tensor
    weights: Tensor | None
    labels: Tensor | None
    is_ordered: bool
    is_distorted: bool = False
    trust: Tensor | None = None

    def weights_of(self, rounds: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[rounds]

    def by_sample(self) -> "Rounds | None":
        """A round for each sample alone, for a model in which samples do not interact.

        A batch's gradient is then the mean of its samples', so about N rounds determine them all.
        """
        if not self.is_ordered or self.weights is not None:
            return None
        count = int(self.indices.max()) + 1
        size = self.indices.shape[1]
        held = self.gradients.new_zeros(len(self.indices), count, dtype=torch.float64)
        together = held.scatter_(1, self.indices, 1.0).T @ held
        if torch.linalg.eigvalsh(together)[0] < LEAST_EIGENVALUE:
            return None
        gradients = (size * torch.linalg.solve(together, held.T)).float() @ self.gradients
        labels = None
        if self.labels is not None:
            labels = self.labels.new_zeros(count, 1, self.labels.shape[2])
            labels[self.indices, 0] = self.labels
        alone = torch.arange(count, device=held.device)[:, None]
        return Rounds(alone, gradients, None, labels, True)


def keep(kept: State, observation: Observation, replay: Replay) -> None:
    number = observation.round
    weights = replay.flat(replay.trained)
    kept[f"gradients/{number}"] = replay.flat(observation.gradients)
    if not number or not weights.equal(kept["weights/0"]):
        kept[f"weights/{number}"] = weights
    if observation.indices is not None:
        kept[f"indices/{number}"] = observation.indices
    if (distortion := observation.distortion) is not None:
        kept["distorted"] = torch.tensor(True)
        if distortion.censors:
            sent = observation.gradients.items()
            exact = {name: distortion.weights(one.reshape(1, -1)) for name, one in sent}
            kept[f"trust/{number}"] = replay.flat(exact).clamp(min=CENSORED_TRUST)
    if observation.labels is not None:
        kept[f"labels/{number}"] = torch.eye(replay.setting.classes).to(weights)[observation.labels]


def gathered(kept: State, replay: Replay, is_ordered: bool) -> Rounds:
    numbers = range(sum(name.startswith("gradients/") for name in kept))

    def stacked(kind: str) -> Tensor:
        return torch.stack([kept.get(f"{kind}/{n}", kept[f"{kind}/0"]) for n in numbers])

    # The model takes one more step after the last round that it sends.
    now = replay.flat(replay.trained)
    still = all(kept[name].equal(now) for name in kept if name.startswith("weights/"))
    places = torch.arange(len(numbers) * replay.setting.batch_size, device=now.device)
    return Rounds(
        stacked("indices") if is_ordered else places.view(len(numbers), -1),
        stacked("gradients"),
        None if still else stacked("weights"),
        stacked("labels") if "labels/0" in kept else None,
        is_ordered,
        "distorted" in kept,
        stacked("trust") if "trust/0" in kept else None,
    )
