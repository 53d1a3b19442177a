"""Fitting one fake row per index to all the rounds watched."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from vfl_repro.leakage.inversions.priors import total_variation
from vfl_repro.leakage.inversions.rows.prior import Prior
from vfl_repro.leakage.inversions.rows.replay import Replay
from vfl_repro.leakage.inversions.rows.spans import Layer, Spans

STEP_SIZE, MATCHING_STEP_SIZE, LABEL_STEP_SIZE = 0.15, 0.1, 0.3
EPOCHS_A_STEP, POLISHED_EPOCHS = 2, 4
BOTTOM_WEIGHT = 0.25
SMOOTHNESS = 0.05
MAX_CODES = 64


@dataclass(frozen=True)
class Rounds:
    """What was watched, a row per round. `weights` is None if the model stood still."""

    indices: Tensor
    gradients: Tensor
    weights: Tensor | None
    labels: Tensor | None

    def weights_of(self, rounds: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[rounds]


class Search:
    """Methods take rows, (samples, features) in [0, 1], and return better ones."""

    def __init__(self, replay: Replay, prior: Prior, layers: list[Layer], seen: Rounds) -> None:
        self.replay, self.prior, self.seen = replay, prior, seen
        self.epoch, size = replay.setting.epoch_rounds, replay.setting.batch_size
        self.spans = [Spans(layer, replay.named(seen.gradients), size) for layer in layers]
        self.rounds = torch.arange(len(seen.indices), device=seen.indices.device)

    def _some(self, step: int, epochs: int = EPOCHS_A_STEP) -> Tensor:
        count = min(len(self.rounds), epochs * self.epoch)
        return (step * count + self.rounds[:count]) % len(self.rounds)

    def _span_misfit(self, rows: Tensor, rounds: Tensor, shift: int = 0) -> Tensor:
        """With a `shift`, contrasted with the rounds that many later."""
        names = [one.layer.name for one in self.spans]
        batches = rows[self.seen.indices[rounds]]
        inputs = self.replay.inputs(names, batches, self.seen.weights_of(rounds))
        others = (rounds + shift) % len(self.rounds) if shift else None
        weights = [1 if one.layer.owner == "top" else BOTTOM_WEIGHT for one in self.spans]
        terms = zip(weights, self.spans, inputs, strict=True)
        misfits = [weight * one.misfit(x, rounds, others) for weight, one, x in terms]
        return torch.stack(misfits).sum(0) / sum(weights)

    @torch.no_grad()
    def misfits(self, rows: Tensor, epochs: int = 8) -> Tensor:
        """Each row's mean squared sine to the spaces of its rounds."""
        sums, counts = rows.new_zeros(2, len(rows))
        for rounds in self._some(0, epochs).split(4 * self.epoch):
            held, values = self.seen.indices[rounds].flatten(), self._span_misfit(rows, rounds)
            sums.index_add_(0, held, values.flatten())
            counts += held.bincount(minlength=len(rows))
        return sums / counts.clamp(min=1)

    def _moved(self, rows: Tensor, change: Tensor) -> Tensor:
        """An outlier has further to go, and takes longer steps."""
        prior = self.prior
        return rows + change * (prior.spread + (rows - prior.centre).abs() / 3) * ~prior.codes

    def descend(self, rows: Tensor, steps: int, contrast: bool, first: int = 0) -> Tensor:
        change = torch.zeros_like(rows, requires_grad=True)

        def objective(step: int) -> Tensor:
            shift = (self.epoch + step % self.epoch) * contrast
            moved = self._moved(rows, change)
            return self._span_misfit(moved, self._some(first + step), shift).mean()

        adam(objective, {change: STEP_SIZE}, steps)
        return self.prior.calibrated(self._moved(rows, change.detach()))

    def mirrored(self, rows: Tensor) -> Tensor:
        """A row's mirror image about the mean nearly lies in the same spaces, and traps descent."""
        return torch.where(self.prior.codes, rows, 2 * rows.mean(0) - rows)

    def better(self, rows: Tensor, others: Tensor) -> Tensor:
        return torch.where((self.misfits(others) < self.misfits(rows))[:, None], others, rows)

    def mirror_shares(self, rows: Tensor) -> Tensor:
        """The same trap holds single clients' shares of a row."""
        best, mirrored = self.misfits(rows), self.mirrored(rows)
        for client in self.prior.clients:
            tried = rows.clone()
            tried[:, client.features] = mirrored[:, client.features]
            now = self.misfits(tried)
            rows, best = torch.where((now < best)[:, None], tried, rows), best.minimum(now)
        return rows

    def choose_codes(self, rows: Tensor) -> Tensor:
        """Try each of the commonest values of every feature that has no slope."""
        rows, best = rows.clone(), self.misfits(rows, 4)
        for feature in self.prior.codes.nonzero()[:, 0]:
            values, counts = self.prior.marginals[:, feature].unique(return_counts=True)
            for value in self.prior.nudged(values[counts.argsort(descending=True)[:MAX_CODES]]):
                for half in torch.arange(len(rows)).chunk(1 + self.prior.hides):
                    tried = rows.clone()
                    tried[half, feature] = value
                    now = self.misfits(tried, 4)
                    gained = half[(now < best)[half].cpu()]
                    rows[gained, feature], best[gained] = value, now[gained]
        return rows

    def polish(self, rows: Tensor, steps: int, turn: int = 0) -> Tensor:
        change = torch.zeros_like(rows, requires_grad=True)
        rounds = self._some(turn, POLISHED_EPOCHS)
        optimizer = torch.optim.LBFGS(
            [change], 1, steps, None, 0, 1e-7, history_size=20, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            value = (self._span_misfit(self._moved(rows, change), rounds).mean() + 1e-14).log()
            (change.grad,) = torch.autograd.grad(value, change, materialize_grads=True)
            return value.detach()

        optimizer.step(objective)
        moved = self._moved(rows, change.detach())
        return moved if moved.isfinite().all() else rows

    def rescaled(self, rows: Tensor) -> Tensor:
        """Batch norm adds its eps to a variance, so rows that fit exactly show their scale."""
        for client in (one for one in self.prior.clients if one.hides_scale):
            own, mean = torch.zeros_like(rows), rows[:, client.features].mean(0)
            own[:, client.features] = rows[:, client.features] - mean

            def misfit(log_scale: float, rows: Tensor = rows, own: Tensor = own) -> float:
                return float(self.misfits(rows + math.expm1(log_scale) * own, 4).double().mean())

            best = minimize_scalar(misfit, bounds=(-0.8, 0.8), options={"xatol": 1e-3})
            if abs(best.x) < 0.75 and misfit(best.x - 0.7) > 2 * best.fun:
                rows = rows + math.expm1(best.x) * own
        return rows

    def _gradient_misfit(self, rows: Tensor, targets: Tensor, rounds: Tensor) -> Tensor:
        seen = self.seen
        given = targets[seen.indices[rounds]] if seen.labels is None else seen.labels[rounds]
        batches, weights = rows[seen.indices[rounds]], seen.weights_of(rounds)
        return self.replay.misfit(batches, given, weights, seen.gradients[rounds])

    def gradient_misfit(self, rows: Tensor, labels: Tensor) -> float:
        """1 − the median cosine, with each row's likeliest label."""
        targets = torch.eye(labels.shape[1]).to(labels)[labels.argmax(1)]
        epochs = self._some(0, 4).split(self.epoch)
        misfits = torch.cat([self._gradient_misfit(rows, targets, one) for one in epochs])
        return max(0.0, float(misfits.quantile(0.5)))

    def fit_labels(self, rows: Tensor, steps: int) -> Tensor:
        """Their logits."""
        labels = rows.new_zeros(len(rows), self.replay.setting.classes).requires_grad_()

        def objective(step: int) -> Tensor:
            return self._gradient_misfit(rows, labels.softmax(1), self._some(step, 1)).mean()

        if self.seen.labels is None:
            adam(objective, {labels: LABEL_STEP_SIZE}, steps)
        return labels.detach()

    def match(self, rows: Tensor, labels: Tensor, steps: int, first: int) -> tuple[Tensor, Tensor]:
        """Gradient matching, which needs no linear layer and averages noise away."""
        change = torch.zeros_like(rows, requires_grad=True)
        labels, shape = (labels / 2).requires_grad_(), self.replay.setting.shape

        def objective(step: int) -> Tensor:
            moved, rounds = self._moved(rows, change), self._some(first + step)
            value = self._gradient_misfit(moved, labels.softmax(1), rounds).mean()
            outside = (moved - moved.clamp(0, 1)) / self.prior.spread
            penalty = outside.square().mean()
            if not self.prior.is_table:
                penalty += SMOOTHNESS * total_variation(moved.view(-1, *shape)).sum() / rows.numel()
            return value + value.detach() * penalty

        adam(objective, {change: MATCHING_STEP_SIZE, labels: LABEL_STEP_SIZE}, steps)
        return self.prior.calibrated(self._moved(rows, change.detach())), labels.detach()


def adam(objective: Callable[[int], Tensor], sizes: dict[Tensor, float], steps: int) -> None:
    """Each tensor has its step size, which fades over the second half."""
    optimizer = torch.optim.Adam([{"params": [one]} for one in sizes], betas=(0.8, 0.99), eps=1e-12)
    for step in range(steps):
        slopes = torch.autograd.grad(objective(step), list(sizes), materialize_grads=True)
        for (one, size), slope, group in zip(
            sizes.items(), slopes, optimizer.param_groups, strict=True
        ):
            one.grad, group["lr"] = slope.nan_to_num(0, 0, 0), size * min(1, 2.1 - 2 * step / steps)
        optimizer.step()
