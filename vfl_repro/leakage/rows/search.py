"""Fitting one fake row per index to all the rounds watched, by their spaces or their gradients."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import normalize, one_hot
from torch.utils.flop_counter import FlopCounterMode

from vfl_repro.leakage.matching import total_variation
from vfl_repro.leakage.rows.prior import Prior
from vfl_repro.leakage.rows.replay import Replay, Rounds, cosine_misfit
from vfl_repro.leakage.rows.spans import Layer, Spans, usable_layers

STEP_SIZE = 0.15  # in spreads of a feature, of descent on the spaces
MATCHING_STEP_SIZE = 0.1
LABEL_STEP_SIZE = 0.3
EPOCHS_A_STEP = 2
POLISHED_EPOCHS = 4
FEWEST_ROUNDS = 4  # that stand for an epoch
BOTTOM_WEIGHT = 0.25  # of a bottom's spaces, where the top's have 1
SMOOTHNESS = 0.05  # the weight of an image's total variation in gradient matching
STEP_FLOPS = 2e9  # of a step's forward pass: a larger model takes fewer steps
PARAMETER_FLOPS = 50  # what each entry of a round's gradient costs, in their terms
NEAR = 1e-3  # the mean squared sine of rows that fit their spaces


def adam(objective: Callable[[int], Tensor], sizes: dict[Tensor, float], steps: int) -> None:
    """Changes the tensors in place. Each has its step size, which fades over the second half."""
    tensors = list(sizes)
    groups = [{"params": [tensor]} for tensor in tensors]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99), eps=1e-12)
    for step in range(steps):
        slopes = torch.autograd.grad(objective(step), tensors, materialize_grads=True)
        fade = min(1, 2.1 - 2 * step / steps)
        for tensor, slope, group in zip(tensors, slopes, optimizer.param_groups, strict=True):
            tensor.grad = slope.nan_to_num(0, 0, 0)
            group["lr"] = sizes[tensor] * fade
        optimizer.step()


def lbfgs(misfit: Callable[[], Tensor], free: Tensor, steps: int) -> None:
    """Changes `free` in place.

    It lowers the logarithm, since torch's fixed thresholds would stop a misfit that nears 0.
    """
    optimizer = torch.optim.LBFGS(
        [free],
        max_iter=steps,
        tolerance_grad=0,
        tolerance_change=1e-7,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        value = (misfit() + 1e-14).log()
        (slope,) = torch.autograd.grad(value, free, materialize_grads=True)
        free.grad = slope.nan_to_num(0, 0, 0).contiguous()
        return value.detach().nan_to_num(100, 100)

    optimizer.step(objective)


class Affordable(NamedTuple):
    """The share of their steps that descent on the spaces and gradient matching can take."""

    descent: float
    matching: float


class Search:
    """The moves of the search. Each takes rows, (samples, features) in [0, 1], and returns better.

    `layers` are those whose spaces tell batches apart. If there is none, `obstacle` says why.
    """

    def __init__(self, replay: Replay, prior: Prior, seen: Rounds) -> None:
        self.replay = replay
        self.prior = prior
        self.seen = seen
        self.size = seen.indices.shape[1]
        self.epoch = math.ceil(replay.setting.images / self.size)
        self.layers, self.obstacle = usable_layers(replay, prior, self.size)
        gradients = replay.named(seen.gradients)
        self.spans = [Spans(layer, gradients, self.size) for layer in self.layers]
        self.rounds = torch.arange(len(seen.indices), device=seen.indices.device)

    @cached_property
    def affordable(self) -> Affordable:
        batch = self.prior.draw(1, self.size, torch.Generator())[0]
        rounds = len(self._some(0))
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            self.replay.inputs(self._names, batch, None)
            to_layers = counter.get_total_flops()
            self.replay.logits(batch)
            whole = counter.get_total_flops() - to_layers + PARAMETER_FLOPS * self.replay.size
        return Affordable(
            descent=min(1, STEP_FLOPS / (1 + to_layers * rounds)),
            matching=min(1, STEP_FLOPS / (whole * rounds)),
        )

    @property
    def _names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def apart(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The groups of rows that have offsets of their own: each batch, if no round links them."""
        return (rows,) if self.seen.is_ordered else rows.split(self.size)

    def calibrated(self, rows: Tensor, either_sign: bool = False) -> Tensor:
        return torch.cat([self.prior.calibrated(group, either_sign) for group in self.apart(rows)])

    def _some(self, step: int, epochs: int = EPOCHS_A_STEP) -> Tensor:
        """The rounds that a step looks at. Steps take turns through all of them."""
        count = min(len(self.rounds), epochs * max(self.epoch, FEWEST_ROUNDS))
        return (step * count + self.rounds[:count]) % len(self.rounds)

    def _span_misfit(self, rows: Tensor, rounds: Tensor, shift: int = 0) -> Tensor:
        """With a `shift`, contrasted with the rounds that many later."""
        batches = rows[self.seen.indices[rounds]]
        inputs = self.replay.inputs(self._names, batches, self.seen.weights_of(rounds))
        others = (rounds + shift) % len(self.rounds) if shift else None
        weights = [1 if layer.owner == "top" else BOTTOM_WEIGHT for layer in self.layers]
        misfits = [
            weight * spans.misfit(given, rounds, others)
            for weight, spans, given in zip(weights, self.spans, inputs, strict=True)
        ]
        return torch.stack(misfits).sum(0) / sum(weights)

    @torch.no_grad()
    def misfits(self, rows: Tensor, epochs: int = 8) -> Tensor:
        """Each row's mean squared sine to the spaces of its rounds."""
        sums = rows.new_zeros(len(rows))
        counts = rows.new_zeros(len(rows))
        for rounds in self._some(0, epochs).split(4 * self.epoch):
            held = self.seen.indices[rounds].flatten()
            values = self._span_misfit(rows, rounds)
            sums.index_add_(0, held, values.flatten())
            counts += held.bincount(minlength=len(rows))
        return sums / counts.clamp(min=1)

    def holds(self, inputs: dict[Layer, Tensor]) -> bool:
        """Whether these inputs lie in the spaces of all their rounds."""
        rounds = self._some(0, 8)
        held = self.seen.indices[rounds]
        return all(
            spans.misfit(inputs[spans.layer][held], rounds).mean() < NEAR
            for spans in self.spans
            if spans.layer in inputs
        )

    def _moved(self, rows: Tensor, change: Tensor) -> Tensor:
        """An outlier has further to go, and takes longer steps."""
        prior = self.prior
        lengths = prior.spread + (rows - prior.centre).abs() / 3
        return rows + prior.balanced(change * lengths) * ~prior.codes

    def descend(self, rows: Tensor, steps: int, contrast: bool, first: int = 0) -> Tensor:
        """Adam on the spaces. With `contrast`, rows also move away from other rounds' spaces."""
        change = torch.zeros_like(rows, requires_grad=True)

        def objective(step: int) -> Tensor:
            shift = self.epoch + step % self.epoch if contrast and self.size > 1 else 0
            moved = self._moved(rows, change)
            return self._span_misfit(moved, self._some(first + step), shift).mean()

        adam(objective, {change: STEP_SIZE}, steps)
        return self.calibrated(self._moved(rows, change.detach()))

    def mirrored(self, rows: Tensor) -> Tensor:
        """A row's mirror image about the mean nearly lies in the same spaces, and traps descent."""
        return torch.where(self.prior.codes, rows, 2 * rows.mean(0) - rows)

    def better(self, rows: Tensor, others: Tensor) -> Tensor:
        """For each sample, the row that fits its spaces better."""
        return torch.where((self.misfits(others) < self.misfits(rows))[:, None], others, rows)

    def mirror_shares(self, rows: Tensor) -> Tensor:
        """The same trap holds single clients' shares of a row."""
        best = self.misfits(rows)
        mirrored = self.mirrored(rows)
        for client in self.prior.clients:
            tried = rows.clone()
            tried[:, client.features] = mirrored[:, client.features]
            now = self.misfits(tried)
            rows = torch.where((now < best)[:, None], tried, rows)
            best = best.minimum(now)
        return rows

    def choose_codes(self, rows: Tensor) -> Tensor:
        """Try each of the commonest values of every column that has no slope."""
        rows = rows.clone()
        best = self.misfits(rows, 4)
        # Batch norm would hide a value that all rows took at once.
        groups = torch.arange(len(rows)).chunk(2 if self.prior.hides else 1)
        for features, values in self.prior.code_choices():
            for value in values:
                for group in groups:
                    tried = rows.clone()
                    tried[group, features] = value
                    now = self.misfits(tried, 4)
                    gained = group[(now < best)[group].cpu()]
                    rows[gained, features] = value
                    best[gained] = now[gained]
        return rows

    def mirror_clients(self, rows: Tensor) -> Tensor:
        """Centred inputs come with no sign. The top's spaces tell each client's, or all at once."""
        best = self.misfits(rows, 2).mean()
        shares = [client.features for client in self.prior.clients]
        for features in [*shares, torch.cat(shares), *shares]:
            tried = rows.clone()
            tried[:, features] = self.mirrored(rows)[:, features]
            if (now := self.misfits(tried, 2).mean()) < 0.999 * best:
                rows = tried
                best = now
        return rows

    def polish(self, rows: Tensor, steps: int, turn: int = 0) -> Tensor:
        """L-BFGS on the spaces, which makes rows that are near exact."""
        rounds = self._some(turn, POLISHED_EPOCHS)
        return self._lowered(lambda moved: self._span_misfit(moved, rounds).mean(), rows, steps)

    def fit_inputs(
        self, rows: Tensor, targets: dict[Layer, Tensor], steps: int, smoothness: float
    ) -> tuple[Tensor, float]:
        """Rows that give the layers these inputs in the first epoch, and the share unexplained.

        Convolutions may leave pixels open, which a weight of `smoothness` settles.
        """
        rounds = self.rounds[: self.epoch]
        held = self.seen.indices[rounds]
        names = [layer.name for layer in targets]

        def misfit(moved: Tensor) -> Tensor:
            inputs = self.replay.inputs(names, moved[held], self.seen.weights_of(rounds))
            total = moved.new_zeros(())
            for (layer, target), given in zip(targets.items(), inputs, strict=True):
                fake = given.flatten(0, 1)
                true = target[held.flatten()]
                if layer.centred:
                    fake = _standardised(fake)
                    true = _standardised(true)
                size = (true - true.mean(0)).square().sum() + 1e-20
                total = total + (fake - true).square().sum() / size
            return total / len(targets)

        def penalised(moved: Tensor) -> Tensor:
            images = (moved / self.prior.spread).view(-1, *self.replay.setting.shape)
            colours = images - images.mean(1, keepdim=True)
            edges = (planes.diff(dim=axis) for planes in (images, 3 * colours) for axis in (2, 3))
            roughness = sum((edge.square() + 0.01).sqrt().sum() for edge in edges) / moved.numel()
            return misfit(moved) + smoothness * roughness

        rows = self._lowered(misfit if self.prior.is_table else penalised, rows, steps)
        return rows, float(misfit(rows))

    def _lowered(self, misfit: Callable[[Tensor], Tensor], rows: Tensor, steps: int) -> Tensor:
        change = torch.zeros_like(rows, requires_grad=True)
        lbfgs(lambda: misfit(self._moved(rows, change)), change, steps)
        moved = self._moved(rows, change.detach())
        return moved if moved.isfinite().all() else rows

    def rescaled(self, rows: Tensor) -> tuple[Tensor, list[int]]:
        """Batch norm adds its eps to a variance, so rows that fit exactly show their scale.

        It also returns the numbers of the clients for which they did.
        """
        shown = []
        for number, client in enumerate(self.prior.clients):
            scaled = self._rescaled_share(rows, client.features) if client.hides_scale else None
            if scaled is not None:
                rows = scaled
                shown.append(number)
        return rows, shown

    def _rescaled_share(self, rows: Tensor, features: Tensor) -> Tensor | None:
        centred = torch.zeros_like(rows)
        centred[:, features] = rows[:, features] - rows[:, features].mean(0)

        def scaled(log_scale: float) -> Tensor:
            return rows + math.expm1(log_scale) * centred

        def misfit(log_scale: float) -> float:
            return float(self.misfits(scaled(log_scale), 4).double().mean())

        best = minimize_scalar(misfit, bounds=(-0.8, 0.8), options={"xatol": 1e-3})
        is_clear = abs(best.x) < 0.75 and misfit(best.x - 0.7) > 2 * best.fun
        return scaled(best.x) if is_clear else None

    def _gradient_misfit(self, rows: Tensor, targets: Tensor, rounds: Tensor) -> Tensor:
        seen = self.seen
        given = targets[seen.indices[rounds]] if seen.labels is None else seen.labels[rounds]
        batches = rows[seen.indices[rounds]]
        weights = seen.weights_of(rounds)
        fake = self.replay.gradients(batches, given, weights)
        true = seen.gradients[rounds]
        if seen.trust is not None:
            fake = fake * seen.trust[rounds]
            true = true * seen.trust[rounds]
        if seen.is_distorted:
            return cosine_misfit(fake, true)
        # A model without biases shows a row's length only in that of its gradient.
        fake_length = fake.norm(dim=1)
        true_length = true.norm(dim=1)
        apart = (fake_length - true_length) / (fake_length + true_length + 1e-30)
        return cosine_misfit(fake, true) + apart.square()

    def gradient_misfit(self, rows: Tensor, labels: Tensor) -> float:
        """The median round's, with each row's likeliest label."""
        targets = one_hot(labels.argmax(1), labels.shape[1]).to(labels)
        epochs = self._some(0, 4 if self.affordable.matching == 1 else 1).split(self.epoch)
        misfits = torch.cat([self._gradient_misfit(rows, targets, rounds) for rounds in epochs])
        return max(0.0, float(misfits.quantile(0.5)))

    def fit_labels(self, rows: Tensor, steps: int, epochs: int) -> Tensor:
        """The logits of each row's label.

        The gradient is linear in how far a label is from the prediction, so that gap is fitted
        freely. Its largest entry is the label's, even if a defence scales it.
        """
        free = rows.new_zeros(len(rows), self.replay.setting.classes).requires_grad_()
        rounds = self._some(0, epochs)
        held = self.seen.indices[rounds]
        weights = self.seen.weights_of(rounds)
        named = None if weights is None else self.replay.named(weights)
        predicted = self.replay.logits(rows[held], named).softmax(2).detach()
        seen = self.seen.gradients[rounds]

        def misfit() -> Tensor:
            targets = predicted + (free - free.mean(1, keepdim=True))[held]
            fake = self.replay.gradients(rows[held], targets, weights)
            return (fake - seen).square().sum() / (seen.square().sum() + 1e-30)

        if self.seen.labels is None:
            lbfgs(misfit, free, steps)
        return 3 * normalize(free.detach().nan_to_num(0, 0, 0), dim=1)

    def match(self, rows: Tensor, labels: Tensor, steps: int, first: int) -> tuple[Tensor, Tensor]:
        """Gradient matching, which needs no linear layer and averages noise away."""
        change = torch.zeros_like(rows, requires_grad=True)
        labels = labels.clamp(-2, 2).requires_grad_()
        shape = self.replay.setting.shape

        def objective(step: int) -> Tensor:
            moved = self._moved(rows, change)
            rounds = self._some(first + step)
            value = self._gradient_misfit(moved, labels.softmax(1), rounds).mean()
            outside = (moved - moved.clamp(0, 1)) / self.prior.spread
            penalty = outside.square().mean()
            if not self.prior.is_table:
                penalty += SMOOTHNESS * total_variation(moved.view(-1, *shape)).sum() / rows.numel()
            return value + value.detach() * penalty

        adam(objective, {change: MATCHING_STEP_SIZE, labels: LABEL_STEP_SIZE}, steps)
        return self.calibrated(self._moved(rows, change.detach())), labels.detach()


def _standardised(inputs: Tensor) -> Tensor:
    """Without the offsets and the one scale that batch norm hides."""
    return normalize((inputs - inputs.mean(0)).flatten(), dim=0).view_as(inputs)
