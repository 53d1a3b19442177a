"""Inverting the convolutions: from each part's features to its pixels.

Heavy-ball descent with a step size per part, and a denoiser after each step. The denoiser's
threshold follows the misfit down to zero, so it steers clear of local minima (which look like
coloured speckle) and leaves no bias.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.inversions.solve.pixels.feature_fit import Encoder, FeatureFit, Targets

STEPS_PER_PASS = 12
CURVATURE_SAMPLE = 4  # parts
STEP_SIZE = 3.0  # of the inverse curvature
MOMENTUM, MOST_MOMENTUM = 0.55, 0.95
# In the first pass, part of the momentum is a memory of residuals, as in message passing.
OPENING_MOMENTUM, OPENING_MEMORY = 0.38, 0.17
BEND = 1.2  # margin on the curvature that the last step met
BOUNCING = -0.3  # the cosine between two steps that shows them to be too long
THRESHOLD, NOISE_THRESHOLD = 2.9, 0.42
# The threshold on colour, relative to that on brightness. It traps a part with much detail in
# colour, so every other new start has the second, under a stronger prior.
COLOUR, COLOURFUL, COLOURFUL_PRIOR = 2.0, 0.7, 2.0
# Shares of the misfit that a pass may leave. A SLOW pass raises the momentum and weakens the prior.
SLOW, STALLED = 0.5, 0.98
WEAKEN, FADE, WEAKEST, RAISE = 0.85, 0.8, 0.02, 0.8
RESTART_PASSES, TRAPPED = (8, 16, 24), 7e-4  # a misfit that exact features have left behind by then
NEARLY_EXACT = 2e-3
EXACT_ERROR = 9e-4  # norm over a part; one pixel that is one level off gives about 5e-3


def initial_progress(count: int, shape: Sequence[int], generator: torch.Generator) -> State:
    """What `descend` keeps for each of `count` parts."""
    return {
        "pixels": 0.5 + 0.02 * torch.randn(count, *shape, generator=generator),
        "velocity": torch.zeros(count, *shape),
        "curvature": torch.zeros(count),
        "momentum": torch.full((count,), MOMENTUM),
        "prior": torch.ones(count),
        "colour": torch.full((count,), COLOUR),
        "misfit": torch.full((count,), torch.inf),
        "abandoned": torch.zeros(count, *shape),  # the best of the earlier starts
        "abandoned_misfit": torch.full((count,), torch.inf),
        "passes": torch.zeros(count, dtype=torch.long),
        "done": torch.zeros(count, dtype=torch.bool),
        "confirmed": torch.zeros(count, dtype=torch.bool),
    }


def descend(
    encoder: Encoder, targets: Targets, progress: State, generator: torch.Generator
) -> State:
    """One pass. A part is `confirmed` once its 8-bit rounding gives the target features."""
    fit = FeatureFit(encoder, targets)
    progress = _restarted(fit, progress, generator)
    pixels, velocity, curvature = progress["pixels"], progress["velocity"], progress["curvature"]
    momentum, prior = progress["momentum"], progress["prior"]
    if not curvature.all():
        few = FeatureFit(encoder, Targets(*(one[:CURVATURE_SAMPLE] for one in targets)))
        start = pixels[:CURVATURE_SAMPLE]
        texture, direction = torch.randn(2, *start.shape, generator=generator).to(start)
        typical = few.curvature(start + 0.1 * texture, direction).mean()
        curvature = torch.where(curvature > 0, curvature, typical)

    opening = progress["misfit"].isinf()
    carried = _each(torch.where(opening, OPENING_MOMENTUM, momentum))
    memory = (OPENING_MEMORY * opening)[:, None, None]
    last, push = None, None
    for _ in range(STEPS_PER_PASS):
        outputs = encoder(pixels.requires_grad_())
        residual = fit.residual(outputs.detach())
        weighted = fit.weigh(residual)
        push = weighted if push is None else torch.addcmul(weighted, memory, push)
        (slope,) = torch.autograd.grad(outputs, pixels, push)
        pixels = pixels.detach()
        misfit = (residual * weighted).mean((1, 2)).clamp(min=0).sqrt()
        if last is not None:
            # The curvature changes with the pooling pattern. Raise it before a step overshoots.
            bend = ((residual - last[0]) * (weighted - last[1])).sum((1, 2))
            moved = (velocity.square() * encoder.reach).sum((1, 2, 3))
            curvature = torch.maximum(curvature, BEND * bend / (moved + 1e-8))
        last = residual, weighted
        step = STEP_SIZE / curvature
        ahead = pixels + carried * velocity - _each(step) * slope / encoder.reach
        strength = torch.maximum(prior * misfit, torch.minimum(NOISE_THRESHOLD * fit.noise, misfit))
        moved_to = encoder.denoiser(
            ahead, THRESHOLD * step.sqrt() * strength, progress["colour"]
        ).clamp(0, 1)
        turn = torch.cosine_similarity((moved_to - pixels).flatten(1), velocity.flatten(1))
        curvature = torch.where(turn < BOUNCING, 1.07 * curvature, curvature)
        pixels, velocity = moved_to, moved_to - pixels

    rounded = (pixels * 255).round() / 255
    tolerance = EXACT_ERROR / targets.values.shape[1] ** 0.5
    confirmed = torch.zeros_like(progress["confirmed"])
    if (misfit < NEARLY_EXACT).any():
        confirmed = fit.misfit(rounded) < tolerance
    left = misfit / progress["misfit"]
    prior = prior * torch.where(left > SLOW, WEAKEN, FADE)
    at_noise = prior * misfit < NOISE_THRESHOLD * fit.noise
    faster = (1 - RAISE * (1 - momentum)).clamp(max=MOST_MOMENTUM)
    hopeless = ((prior < WEAKEST) | at_noise) & (left > STALLED)
    return progress | {
        "pixels": torch.where(_each(confirmed), rounded, pixels),
        "velocity": velocity,
        "curvature": curvature,
        "momentum": torch.where((left > SLOW) & ~at_noise, faster, momentum),
        "prior": prior,
        "misfit": misfit,
        "passes": progress["passes"] + 1,
        "done": confirmed | hopeless | (misfit < tolerance / 100),
        "confirmed": confirmed,
    }


def _restarted(fit: FeatureFit, progress: State, generator: torch.Generator) -> State:
    """A new start for parts in a local minimum, if their features are exact and fix the pixels."""
    pixels, passes, misfit = progress["pixels"], progress["passes"], progress["misfit"]
    trapped = torch.isin(passes, passes.new_tensor(RESTART_PASSES)) & (misfit > TRAPPED)
    trapped &= (fit.active.sum((1, 2)) > pixels[0].numel()) & (fit.noise < TRAPPED / 10)
    if not trapped.any():
        return progress
    fresh = initial_progress(len(pixels), pixels.shape[1:], generator)
    colourful = (passes != RESTART_PASSES[1]).cpu()
    fresh["colour"][colourful], fresh["prior"][colourful] = COLOURFUL, COLOURFUL_PRIOR
    renewed = {name: value.clone() for name, value in progress.items()}
    for name in fresh.keys() - {"passes", "abandoned", "abandoned_misfit"}:
        renewed[name][trapped] = fresh[name].to(pixels.device)[trapped]
    best = trapped & (misfit < progress["abandoned_misfit"])
    renewed["abandoned"][best], renewed["abandoned_misfit"][best] = pixels[best], misfit[best]
    return renewed


def best_pixels(progress: State) -> Tensor:
    """Of all a part's starts."""
    earlier = (progress["abandoned_misfit"] < progress["misfit"]) & ~progress["confirmed"]
    return torch.where(_each(earlier), progress["abandoned"], progress["pixels"])


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]
