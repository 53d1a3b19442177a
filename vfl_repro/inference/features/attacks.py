"""Searching for the input that has a given embedding, with the bottom known or unknown.

A decoder from embeddings to features, trained on known rows (ResSFL, Li et al. 2022).
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from vfl_repro.errors import require_int, require_number
from vfl_repro.inference.features.view import FeatureAttack, ServerView, SideKnowledge
from vfl_repro.support.progress import progress
from vfl_repro.support.runtime import seeded

HELD_OUT = 0.2  # of the known rows, which choose the inputs, the penalty and when to stop
PENALTIES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 1e3)
BATCH_SIZE = 128
STEPS_BETWEEN_CHECKS = 25
PATIENCE = 12


class Decoder(FeatureAttack):
    """Ridge regression, and a network of `width` that learns for `steps` what that leaves."""

    knows = ("rows",)

    def __init__(self, steps: int = 2000, width: int = 256) -> None:
        self.steps = require_int("feature_attack.decoder.steps", steps, 0, 10**6)
        self.width = require_int("feature_attack.decoder.width", width, 1, 8192)

    def rebuild(self, view: ServerView, side: SideKnowledge) -> Tensor:
        assert side.rows is not None
        known, features = side.rows
        held = max(1, round(HELD_OUT * len(features)))
        centre, spread = _moments(features)
        if view.pixel_range:
            spread = torch.ones_like(spread)  # every pixel counts alike
        targets = (features - centre) / spread
        fits = []
        for inputs, wanted in zip(_inputs(known), _inputs(view), strict=True):
            mean, scale = _moments(inputs)
            inputs = (inputs - mean) / scale
            wanted = (wanted - mean) / scale
            fits.append((*_ridge(inputs, targets, held), inputs, wanted))
        _, weights, inputs, wanted = min(fits, key=lambda fit: fit[0])
        guess = wanted @ weights
        if self.steps:
            with seeded(view.seed):
                guess += self._network(inputs, targets - inputs @ weights, held)(wanted)
        # One outlying row, carried far past the known ones, would spoil a whole column's score.
        return (guess * spread + centre).clamp(features.amin(0), features.amax(0))

    @torch.enable_grad()
    def _network(self, inputs: Tensor, targets: Tensor, held: int) -> nn.Module:
        last = nn.Linear(self.width, targets.shape[1])
        nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
        hidden = nn.Linear(inputs.shape[1], self.width), nn.Linear(self.width, self.width)
        net = nn.Sequential(hidden[0], nn.GELU(), hidden[1], nn.GELU(), last).to(inputs.device)
        optimizer = torch.optim.AdamW(net.parameters(), 2e-3, weight_decay=0.05, fused=True)
        best = net
        lowest = torch.inf
        since = 0
        for step in range(self.steps + 1):
            if step % STEPS_BETWEEN_CHECKS == 0:
                with torch.no_grad():
                    error = float((net(inputs[:held]) - targets[:held]).square().mean())
                since += 1
                if error < lowest:
                    best = copy.deepcopy(net)
                    lowest = error
                    since = 0
                elif since == PATIENCE:
                    break
            rows = torch.randint(held, len(inputs), (BATCH_SIZE,))
            optimizer.zero_grad()
            nn.functional.mse_loss(net(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        return best.requires_grad_(False)


def _inputs(view: ServerView) -> list[Tensor]:
    """What could be decoded. Means over the epochs average fresh noise out."""
    sent = view.embeddings
    early = sent[: len(sent) // 2 + 1].mean(0)
    late = sent[len(sent) // 2 :].mean(0)
    own = [[sent[-1]], [sent.mean(0)], [sent[-1], sent[0], early, late]] if sent.shape[2] else [[]]
    rest = [[view.labels], [view.labels, view.others]]
    return [torch.cat(one + other, dim=1) for one in own for other in rest]


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    spread, mean = torch.std_mean(values, dim=0, correction=0)
    # A value that hardly moves among the known rows may move a lot in another.
    return mean, spread.clamp(min=float(0.1 * spread.median())).where(spread > 0, 1.0)


def _ridge(inputs: Tensor, targets: Tensor, held: int) -> tuple[float, Tensor]:
    """The error on the first `held` rows of the best fit to the rest, and its weights."""
    left, values, right = torch.linalg.svd(inputs[held:].cpu().double(), full_matrices=False)
    projected = left.T @ targets[held:].cpu().double()
    fits = []
    for penalty in PENALTIES:
        shrunk = values / (values**2 + penalty * len(left))
        weights = (right.T @ (shrunk[:, None] * projected)).to(inputs)
        fits.append((float((inputs[:held] @ weights - targets[:held]).square().mean()), weights))
    return min(fits, key=lambda fit: fit[0])


MAX_LINEAR_FEATURES = 4096
DEAD_SLOPE = 0.3


class _NeverDead(nn.Module):
    """A ReLU that keeps a slope below zero, so that a search can wake a unit that should be on."""

    def forward(self, values: Tensor) -> Tensor:
        leaky = nn.functional.leaky_relu(values, DEAD_SLOPE)
        return leaky + (values.relu() - leaky).detach()


def _searchable(module: nn.Module) -> nn.Module:
    for name, child in module.named_children():
        setattr(module, name, _NeverDead() if type(child) is nn.ReLU else _searchable(child))
    return module


def _has_slopes(bottom: nn.Module, inputs: Tensor) -> bool:
    """False for a bottom that looks its inputs up, as an embedding table does."""
    try:
        return bottom(inputs[:2].detach().requires_grad_()).requires_grad
    except (RuntimeError, ValueError):
        return False


def _roughness(images: Tensor) -> Tensor:
    """The squared differences between neighbouring pixels, summed."""
    return images.diff(dim=2).square().sum() + images.diff(dim=3).square().sum()


class Inversion(FeatureAttack):
    """The likeliest input under a Gaussian prior, smooth for images (He et al. 2019)."""

    knows = ("bottom", "statistics")

    def __init__(self, steps: int = 600, smoothness: float = 3.0) -> None:
        self.steps = require_int("feature_attack.inversion.steps", steps, 1, 10**6)
        self.smoothness = require_number("feature_attack.inversion.smoothness", smoothness)

    @torch.enable_grad()
    def rebuild(self, view: ServerView, side: SideKnowledge) -> Tensor | None:
        assert side.bottom is not None
        assert side.statistics is not None
        bottom = _searchable(side.bottom)
        centre, spread = side.statistics
        target = view.embeddings[-1]

        def inputs(scores: Tensor) -> Tensor:
            return (centre + spread * scores).unflatten(1, view.shape)

        scores = target.new_zeros(len(target), len(centre))
        if not _has_slopes(bottom, inputs(scores)):
            return None
        exact = _least_squares(lambda some: bottom(inputs(some)), target, len(centre))
        if exact is not None:
            return inputs(exact).flatten(1)
        optimizer = torch.optim.Adam([scores.requires_grad_()], 0.3, betas=(0.9, 0.99), fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        least_noise = 1e-4 * float(target.var(0).mean()) + 1e-20
        with progress("Inversion", self.steps) as advance:
            for _ in range(self.steps):
                errors = (bottom(inputs(scores)) - target).square()
                # What cannot be fitted is taken for noise, which sets the prior's weight.
                noise = errors.detach().mean(1).median() + least_noise
                prior = scores.square().sum()
                if view.pixel_range:
                    prior = 0.1 * prior + self.smoothness * _roughness(
                        scores.unflatten(1, view.shape)
                    )
                optimizer.zero_grad()
                (errors.sum() / noise + prior).backward()
                optimizer.step()
                schedule.step()
                advance()
        return inputs(scores.detach()).flatten(1)


@torch.no_grad()
def _least_squares(
    send: Callable[[Tensor], Tensor], target: Tensor, features: int
) -> Tensor | None:
    """The inputs, if `send` is affine and explains the embeddings in full."""
    if features > min(target.shape[1], MAX_LINEAR_FEATURES):
        return None
    probes = send(torch.cat([target.new_zeros(1, features), torch.eye(features).to(target)]))
    offset = probes[0]
    slopes = (probes[1:] - probes[0]).cpu().double()
    solved = ((target - offset).cpu().double() @ torch.linalg.pinv(slopes)).to(target)
    error = (send(solved) - target).square().mean()
    return solved if error <= 1e-8 * target.square().mean() else None


class UnSplit(FeatureAttack):
    """Fit a clone of the bottom and the inputs in turn (Erdoğan et al. 2022).

    One clone serves all rows. Only images have a prior that could single out the true inputs.
    """

    knows = ("architecture",)

    def __init__(self, turns: int = 20, steps: int = 15, smoothness: float = 0.1) -> None:
        self.turns = require_int("feature_attack.unsplit.turns", turns, 1, 10**5)
        self.steps = require_int("feature_attack.unsplit.steps", steps, 1, 10**5)
        self.smoothness = require_number("feature_attack.unsplit.smoothness", smoothness)

    @torch.enable_grad()
    def rebuild(self, view: ServerView, side: SideKnowledge) -> Tensor | None:
        assert side.architecture is not None
        clone = _searchable(side.architecture)
        target = view.embeddings[-1]
        start = sum(view.pixel_range) / 2 if view.pixel_range else 0.0
        inputs = target.new_full((len(target), *view.shape), start)
        if not _has_slopes(clone, inputs):
            return None
        weights: list[Tensor] = [*clone.requires_grad_().parameters()]
        parts = [([inputs.requires_grad_()], 0.05), (weights, 1e-3)]
        optimizers = [(own, torch.optim.Adam(own, rate, fused=True)) for own, rate in parts if own]
        scale = target.var(0).mean() + 1e-20
        with progress("UnSplit", self.turns) as advance:
            for _ in range(self.turns):
                for own, optimizer in optimizers:
                    for _ in range(self.steps):
                        loss = (clone(inputs) - target).square().mean() / scale
                        prior = _roughness(inputs) if view.pixel_range else inputs.square().sum()
                        optimizer.zero_grad()
                        (loss + self.smoothness * prior / inputs.numel()).backward(inputs=own)
                        optimizer.step()
                        if view.pixel_range:
                            inputs.detach().clamp_(*view.pixel_range)
                advance()
        return inputs.detach().flatten(1)
