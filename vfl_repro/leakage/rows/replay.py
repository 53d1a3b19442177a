"""The rounds that the server has kept, and its own runs of those rounds on fake batches."""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import one_hot

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.progress import check_time

Weights = dict[str, Tensor]

LEAST_EIGENVALUE = 1e-6  # below it, the batches do not tell all the samples apart
CENSORED_TRUST = 0.15  # in an entry that a defence has pruned or capped; an exact one has 1


class _Enough(BaseException):
    """Ends a forward pass early. It is no Exception, which a user's module might catch."""


class Replay:
    """Runs the model on fake batches, many rounds at once.

    `rows` are (rounds, batch, features) in [0, 1]. Gradients and `weights` are (rounds,
    parameters), flat in the order of `trained`. Weights of None are those that the model has now.
    Only the `watched` parameters count as trained, if those are given.
    """

    def __init__(
        self, model: Federation, setting: Setting, watched: Collection[str] | None = None
    ) -> None:
        self.model = model
        self.setting = setting
        self.now = {
            name: weight.detach()
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        self.trained = {
            name: weight for name, weight in self.now.items() if watched is None or name in watched
        }
        self.size = sum(weight.numel() for weight in self.trained.values())
        self.vectorised = True

    def flat(self, tensors: Weights) -> Tensor:
        """One round's weights or gradients as a vector."""
        return torch.cat([tensors[name].flatten().float() for name in self.trained])

    def named(self, flat: Tensor) -> Weights:
        """(rounds, parameters) as a tensor for each parameter, with the rounds first."""
        parts = flat.split([weight.numel() for weight in self.trained.values()], dim=1)
        return {
            name: part.view(-1, *weight.shape).to(weight.dtype)
            for (name, weight), part in zip(self.trained.items(), parts, strict=True)
        }

    def inputs(self, layers: Sequence[str], rows: Tensor, weights: Tensor | None) -> list[Tensor]:
        """What enters each of these layers, (rounds, batch, width). The pass ends at the last."""
        found: dict[str, Tensor] = {}

        def keep(name: str, _: nn.Module, given: tuple[Tensor, ...]) -> None:
            found.setdefault(name, given[0].reshape(-1, given[0].shape[-1]).float())
            if len(found) == len(layers):
                raise _Enough

        def run_round(batch: Tensor, round_weights: Weights) -> tuple[Tensor, ...]:
            found.clear()
            with suppress(_Enough):
                self._logits(batch, round_weights)
            return tuple(found[name] for name in layers)

        named = None if weights is None else self.named(weights)
        with ExitStack() as hooks:
            for name in layers:
                layer = self.model.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
            return self._map_rounds(run_round, rows, named)

    def logits(self, rows: Tensor, weights: Weights | None = None) -> Tensor:
        def run_round(batch: Tensor, round_weights: Weights) -> tuple[Tensor, ...]:
            return (self._logits(batch, round_weights),)

        return self._map_rounds(run_round, rows, weights)[0]

    def gradients(self, rows: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        """Of each round's mean loss, for `targets` that are probabilities."""
        if weights is None:
            named = {
                name: weight.expand(len(rows), *weight.shape)
                for name, weight in self.trained.items()
            }
        else:
            named = self.named(weights)
        leaves = [weight.requires_grad_() for weight in named.values()]
        with torch.enable_grad():
            loss = -(self.logits(rows, named).log_softmax(2) * targets).sum() / rows.shape[1]
            again = rows.requires_grad or targets.requires_grad
            slopes = torch.autograd.grad(loss, leaves, create_graph=again, materialize_grads=True)
            return torch.cat([slope.flatten(1).float() for slope in slopes], dim=1)

    def _logits(self, batch: Tensor, weights: Weights) -> Tensor:
        parts = self.setting.layout.split(batch.view(len(batch), *self.setting.shape))
        return functional_call(self.model, self.now | weights, (parts,))

    def _map_rounds(
        self, run: Callable[..., tuple[Tensor, ...]], rows: Tensor, weights: Weights | None
    ) -> list[Tensor]:
        """What `run` gives for each round's batch and weights, stacked."""
        check_time()  # every step of every search comes through here
        # The faster kernels for attention have no second derivatives.
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            if self.vectorised:
                try:
                    dims = (0, None if weights is None else 0)
                    return list(vmap(run, dims)(rows, weights or self.trained))
                except Exception:  # a user's module may branch on its data, which vmap refuses
                    self.vectorised = False
            by_round = [self.trained] * len(rows)
            if weights is not None:
                unbound = zip(*(weight.unbind() for weight in weights.values()), strict=True)
                by_round = [dict(zip(weights, values, strict=True)) for values in unbound]
            results = map(run, rows, by_round)
            return [torch.stack(outputs) for outputs in zip(*results, strict=True)]


def cosine_misfit(fake: Tensor, seen: Tensor) -> Tensor:
    """1 − cosine, for each round's gradient."""
    lengths = fake.norm(dim=1) * seen.norm(dim=1)
    return 1 - torch.linalg.vecdot(fake, seen) / lengths.clamp(min=1e-30)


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
        held.scatter_(1, self.indices, 1.0)
        together = held.T @ held
        if torch.linalg.eigvalsh(together)[0] < LEAST_EIGENVALUE:
            return None
        gradients = (size * torch.linalg.solve(together, held.T)).float() @ self.gradients
        labels = None
        if self.labels is not None:
            labels = self.labels.new_zeros(count, 1, self.labels.shape[2])
            labels[self.indices, 0] = self.labels
        alone = torch.arange(count, device=held.device)[:, None]
        return Rounds(alone, gradients, weights=None, labels=labels, is_ordered=True)


def keep(kept: State, observation: Observation, replay: Replay) -> None:
    """Add a round to `kept`, a dictionary that a checkpoint can hold."""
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
            exact = {
                name: distortion.weights(sent.reshape(1, -1))
                for name, sent in observation.gradients.items()
            }
            kept[f"trust/{number}"] = replay.flat(exact).clamp(min=CENSORED_TRUST)
    if observation.labels is not None:
        kept[f"labels/{number}"] = one_hot(observation.labels, replay.setting.classes).to(weights)


def gathered(kept: State, replay: Replay, is_ordered: bool) -> Rounds:
    """All the rounds that `keep` has added."""
    numbers = range(sum(name.startswith("gradients/") for name in kept))

    def stacked(kind: str) -> Tensor:
        return torch.stack([kept.get(f"{kind}/{number}", kept[f"{kind}/0"]) for number in numbers])

    # The model takes one more step after the last round that it sends.
    now = replay.flat(replay.trained)
    still = all(kept[name].equal(now) for name in kept if name.startswith("weights/"))
    places = torch.arange(len(numbers) * replay.setting.batch_size, device=now.device)
    return Rounds(
        indices=stacked("indices") if is_ordered else places.view(len(numbers), -1),
        gradients=stacked("gradients"),
        weights=None if still else stacked("weights"),
        labels=stacked("labels") if "labels/0" in kept else None,
        is_ordered=is_ordered,
        is_distorted="distorted" in kept,
        trust=stacked("trust") if "trust/0" in kept else None,
    )
