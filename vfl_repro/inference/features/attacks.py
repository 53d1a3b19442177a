"""The feature attacks: learn a decoder from known rows, or search for the input of an embedding."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vfl_repro.inference.features.search import (
    Lookups,
    Send,
    affordable,
    features_with_slope,
    searchable,
    taking_flat_rows,
    with_best_codes,
)
from vfl_repro.inference.features.view import FeatureAttack, ServerView, SideKnowledge
from vfl_repro.inference.settings import DecoderSettings, InversionSettings, UnSplitSettings
from vfl_repro.support.progress import check_time, progress
from vfl_repro.support.runtime import seeded

HELD_OUT = 0.2  # of the known rows, which choose the inputs, the penalty and when to stop
PENALTIES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 1e3)
BATCH_SIZE = 128
STEPS_BETWEEN_CHECKS = 25
PATIENCE = 12  # checks without a gain
MAX_LINEAR_FEATURES = 4096
SWEEPS = 3  # through all codes


class _LinearFit(NamedTuple):
    """`known` and `wanted` are the standardised inputs of the known and the attacked rows."""

    error: float
    weights: Tensor
    known: Tensor
    wanted: Tensor


class Decoder(DecoderSettings, FeatureAttack):
    """A decoder from embeddings to features, trained on known rows (ResSFL, Li et al. 2022).

    It is a ridge regression, and a network that learns what that leaves.

    Args:
        steps: The most that the network is trained for. 0 leaves a linear decoder.
        width: Of the network's two hidden layers.
    """

    knows = ("rows",)

    def rebuild(self, view: ServerView, side: SideKnowledge) -> Tensor:
        assert side.rows is not None
        known_view, features = side.rows
        held = max(1, round(HELD_OUT * len(features)))
        centre, spread = _moments(features)
        if view.pixel_range:
            spread = torch.ones_like(spread)  # every pixel counts alike
        targets = (features - centre) / spread
        choices = zip(_decoder_inputs(known_view), _decoder_inputs(view), strict=True)
        fits = (_linear_fit(known, wanted, targets, held) for known, wanted in choices)
        best = min(fits, key=lambda fit: fit.error)
        guess = best.wanted @ best.weights
        if self.steps:
            residuals = targets - best.known @ best.weights
            with seeded(view.seed):
                network = self._trained_network(best.known, residuals, held)
            guess += network(best.wanted)
        # One outlying row, carried far past the known ones, would spoil a whole column's score.
        return (guess * spread + centre).clamp(features.amin(0), features.amax(0))

    @torch.enable_grad()
    def _trained_network(self, inputs: Tensor, targets: Tensor, held: int) -> nn.Module:
        """As it was when its error on the first `held` rows was lowest."""
        last = nn.Linear(self.width, targets.shape[1])
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        network = nn.Sequential(
            nn.Linear(inputs.shape[1], self.width),
            nn.GELU(),
            nn.Linear(self.width, self.width),
            nn.GELU(),
            last,
        ).to(inputs.device)
        optimizer = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=0.05, fused=True)
        best = network
        lowest_error = torch.inf
        checks_since_best = 0
        for step in range(self.steps + 1):
            if step % STEPS_BETWEEN_CHECKS == 0:
                check_time()
                with torch.no_grad():
                    error = float((network(inputs[:held]) - targets[:held]).square().mean())
                checks_since_best += 1
                if error < lowest_error:
                    best = copy.deepcopy(network)
                    lowest_error = error
                    checks_since_best = 0
                elif checks_since_best == PATIENCE:
                    break
            rows = torch.randint(held, len(inputs), (BATCH_SIZE,))
            optimizer.zero_grad()
            nn.functional.mse_loss(network(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        return best.requires_grad_(False)


def _decoder_inputs(view: ServerView) -> list[Tensor]:
    """The choices of what to decode. Means over the epochs average fresh noise out."""
    sent = view.embeddings
    embeddings: list[list[Tensor]] = [[]]
    if sent.shape[2]:
        early = sent[: len(sent) // 2 + 1].mean(0)
        late = sent[len(sent) // 2 :].mean(0)
        embeddings = [[sent[-1]], [sent.mean(0)], [sent[-1], sent[0], early, late]]
    contexts = [[view.labels], [view.labels, view.others]]
    return [torch.cat(own + context, dim=1) for own in embeddings for context in contexts]


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean, and a spread to divide it by."""
    spread, mean = torch.std_mean(values, dim=0, correction=0)
    # A value that hardly moves among the known rows may move a lot in another.
    floor = float(0.1 * spread.median())
    return mean, spread.clamp(min=floor).where(spread > 0, 1.0)


def _linear_fit(known: Tensor, wanted: Tensor, targets: Tensor, held: int) -> _LinearFit:
    """Ridge regression, with the penalty that does best on the first `held` rows."""
    check_time()
    mean, spread = _moments(known)
    known = (known - mean) / spread
    wanted = (wanted - mean) / spread
    left, values, right = torch.linalg.svd(known[held:].cpu().double(), full_matrices=False)
    projected = left.T @ targets[held:].cpu().double()
    fits = []
    for penalty in PENALTIES:
        shrunk = values / (values**2 + penalty * len(left))
        weights = (right.T @ (shrunk[:, None] * projected)).to(known)
        error = float((known[:held] @ weights - targets[:held]).square().mean())
        fits.append(_LinearFit(error, weights, known, wanted))
    return min(fits, key=lambda fit: fit.error)


class Inversion(InversionSettings, FeatureAttack):
    """With the trained bottom: the likeliest input under a Gaussian prior (He et al. 2019).

    Numbers are found by descent. So are the vectors of codes that the bottom looks up, and each
    code is then tried in turn.

    Args:
        steps: Of the search. A linear bottom needs none, and is solved exactly.
        smoothness: For images, the weight of the prior that neighbouring pixels are alike.
    """

    knows = ("bottom", "statistics")

    @torch.enable_grad()
    def rebuild(self, view: ServerView, side: SideKnowledge) -> Tensor | None:
        assert side.bottom is not None
        assert side.statistics is not None
        send = taking_flat_rows(searchable(side.bottom), view)
        centre, spread = side.statistics
        target = view.embeddings[-1]
        has_slope = features_with_slope(send, centre, view)
        if has_slope is None:
            return None
        codes = {
            feature: values
            for feature, values in view.whole_numbers.items()
            if not has_slope[feature]
        }
        if codes:
            return self._with_codes(side.bottom, (centre, spread.where(has_slope, 0)), codes, view)
        if not has_slope.any():
            return None

        def send_scaled(z_scores: Tensor) -> Tensor:
            return send(centre + spread * z_scores)

        found = _least_squares(send_scaled, target, len(centre))
        if found is None:
            start = target.new_zeros(len(target), len(centre))
            found = self._descend(send_scaled, start, view, self.steps)
        return centre + spread * found

    def _with_codes(
        self,
        bottom: nn.Module,
        statistics: tuple[Tensor, Tensor],
        codes: dict[int, range],
        view: ServerView,
    ) -> Tensor | None:
        """Try the codes, and descend in the numbers, in turn. A code's spread is given as 0."""
        centre, spread = statistics
        tried = affordable(codes)
        if not tried and not spread.any():
            return None
        send = taking_flat_rows(bottom, view)
        target = view.embeddings[-1]
        columns = list(codes)
        offsets = centre.repeat(len(target), 1)
        offsets[:, columns] = offsets[:, columns].round()

        def send_scaled(z_scores: Tensor) -> Tensor:
            return send(offsets + spread * z_scores)

        # From a blind start, wrong codes and wrong numbers would make up for each other.
        lookups = Lookups(bottom, send)
        z_scores, vectors = self._descend_in_vectors(lookups, offsets, spread, view)
        offsets = with_best_codes(lookups.vectors, offsets, tried, vectors)
        for _ in range(SWEEPS):
            if spread.any():
                steps = math.ceil(self.steps / SWEEPS)
                z_scores = self._descend(send_scaled, z_scores, view, steps)
            before = offsets + spread * z_scores
            after = with_best_codes(send, before, tried, target)
            if after.equal(before):
                break
            offsets[:, columns] = after[:, columns]
        return offsets + spread * z_scores

    def _descend_in_vectors(
        self, lookups: Lookups, typical: Tensor, spread: Tensor, view: ServerView
    ) -> tuple[Tensor, Tensor]:
        """The numbers' z-scores, and the looked-up vectors, if a table could give any vector."""
        vectors = lookups.vectors(typical).detach()
        if not vectors.shape[1]:
            return torch.zeros_like(typical), vectors
        size = vectors.square().mean().sqrt().clamp(min=1e-3)
        widths = [typical.shape[1], vectors.shape[1]]

        def send_scaled(z_scores: Tensor) -> Tensor:
            of_numbers, of_vectors = z_scores.split(widths, dim=1)
            return lookups.send_with(typical + spread * of_numbers, size * of_vectors)

        start = typical.new_zeros(len(typical), sum(widths))
        found = self._descend(send_scaled, start, view, self.steps)
        of_numbers, of_vectors = found.split(widths, dim=1)
        return of_numbers, size * of_vectors

    def _descend(self, send: Send, start: Tensor, view: ServerView, steps: int) -> Tensor:
        target = view.embeddings[-1]
        z_scores = start.clone().requires_grad_()
        optimizer = torch.optim.Adam([z_scores], 0.3, betas=(0.9, 0.99), fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        least_noise = 1e-4 * float(target.var(0).mean()) + 1e-20
        with progress("Inversion", steps) as advance:
            for _ in range(steps):
                errors = (send(z_scores) - target).square()
                # What cannot be fitted is taken for noise, which sets the prior's weight.
                noise = errors.detach().mean(1).median() + least_noise
                prior = z_scores.square().sum()
                if view.pixel_range:
                    roughness = _roughness(z_scores.unflatten(1, view.shape))
                    prior = 0.1 * prior + self.smoothness * roughness
                optimizer.zero_grad()
                (errors.sum() / noise + prior).backward()
                optimizer.step()
                schedule.step()
                advance()
        return z_scores.detach()


@torch.no_grad()
def _least_squares(send: Send, target: Tensor, features: int) -> Tensor | None:
    """The inputs, if `send` is affine and explains the embeddings in full."""
    if features > min(target.shape[1], MAX_LINEAR_FEATURES):
        return None
    probes = send(torch.cat([target.new_zeros(1, features), torch.eye(features).to(target)]))
    offset = probes[0]
    slopes = (probes[1:] - offset).cpu().double()
    solved = ((target - offset).cpu().double() @ torch.linalg.pinv(slopes)).to(target)
    error = (send(solved) - target).square().mean()
    return solved if error <= 1e-8 * target.square().mean() else None


class UnSplit(UnSplitSettings, FeatureAttack):
    """With only the architecture: fit a clone and the inputs in turn (Erdoğan et al. 2022).

    One clone serves all rows. Only images have a prior that could single out the true inputs.

    Args:
        turns: How often the inputs, and then the clone, are fitted.
        steps: For each of the two in a turn.
        smoothness: The prior's weight.
    """

    knows = ("architecture",)

    @torch.enable_grad()
    def rebuild(self, view: ServerView, side: SideKnowledge) -> Tensor | None:
        assert side.architecture is not None
        clone = searchable(side.architecture)
        target = view.embeddings[-1]
        start = sum(view.pixel_range) / 2 if view.pixel_range else 0.0
        inputs = target.new_full((len(target), *view.shape), start)
        has_slope = features_with_slope(taking_flat_rows(clone, view), inputs[0].flatten(), view)
        if has_slope is None or not has_slope.any():
            return None
        if not has_slope[list(view.whole_numbers)].all():
            return None  # codes have no meaning without the true table
        optimizers = [torch.optim.Adam([inputs.requires_grad_()], 0.05, fused=True)]
        if weights := list(clone.requires_grad_().parameters()):
            optimizers.append(torch.optim.Adam(weights, 1e-3, fused=True))
        scale = target.var(0).mean() + 1e-20

        def step(optimizer: torch.optim.Optimizer) -> None:
            error = (clone(inputs) - target).square().mean() / scale
            prior = _roughness(inputs) if view.pixel_range else inputs.square().sum()
            loss = error + self.smoothness * prior / inputs.numel()
            optimizer.zero_grad()
            loss.backward(inputs=optimizer.param_groups[0]["params"])
            optimizer.step()
            if view.pixel_range:
                inputs.detach().clamp_(*view.pixel_range)

        with progress("UnSplit", self.turns * len(optimizers) * self.steps) as advance:
            for _ in range(self.turns):
                for optimizer in optimizers:
                    for _ in range(self.steps):
                        step(optimizer)
                        advance()
        return inputs.detach().reshape(len(inputs), -1)


def _roughness(images: Tensor) -> Tensor:
    """The squared differences between neighbouring pixels, summed."""
    return images.diff(dim=2).square().sum() + images.diff(dim=3).square().sum()
