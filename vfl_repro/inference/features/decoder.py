"""A decoder from embeddings to features, trained on known rows (ResSFL, Li et al. 2022)."""

import copy

import torch
from torch import Tensor, nn

from vfl_repro.errors import require_int
from vfl_repro.inference.features.view import FeatureAttack, ServerView, SideKnowledge
from vfl_repro.support.runtime import seeded

HELD_OUT = 0.2  # of the known rows, which choose the inputs, the penalty and when to stop
PENALTIES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 1e3)
BATCH_SIZE, STEPS_BETWEEN_CHECKS, PATIENCE = 128, 25, 12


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
            inputs, wanted = (inputs - mean) / scale, (wanted - mean) / scale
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
        best, lowest, since = net, torch.inf, 0
        for step in range(self.steps + 1):
            if step % STEPS_BETWEEN_CHECKS == 0:
                with torch.no_grad():
                    error = float((net(inputs[:held]) - targets[:held]).square().mean())
                since += 1
                if error < lowest:
                    best, lowest, since = copy.deepcopy(net), error, 0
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
    early, late = sent[: len(sent) // 2 + 1].mean(0), sent[len(sent) // 2 :].mean(0)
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
