"""Inverting the convolutions: from each part's features to its pixels.

Nesterov descent with a step size per part. The prior's weight follows the misfit down to zero, so
it steers clear of local minima (which look like coloured speckle) and leaves no bias.
"""

import torch
from torch import Tensor

from vfl_repro.federation.layouts import Shape
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.inversions.priors import colour_variation, total_variation
from vfl_repro.leakage.inversions.solve.feature_fit import FeatureFit

STEPS_PER_PASS = 30
STEP_SIZE = 0.8  # of the inverse curvature
BRIGHTNESS_WEIGHT, COLOUR_WEIGHT = 0.15, 0.5
BOUNCING = -0.5  # the cosine between two steps that shows them to be too long
NOISE_WEIGHT = 2.0
STRONGEST = 0.05  # a stronger prior overshoots, which raises the misfit and so the prior again
# Shares of the misfit that a pass may leave. A SLOW pass raises the momentum. It also weakens the
# prior if there are more active features than pixels; otherwise only a STALLED pass does.
SLOW, STALLED = 0.4, 0.9
WEAKEN, WEAKEST = 0.65, 0.1
EXACT_ERROR = 9e-4  # norm over a part; one pixel that is one level off gives about 5e-3


def initial_progress(count: int, shape: Shape, generator: torch.Generator) -> State:
    """What `descend` keeps for each of `count` parts."""
    return {
        "pixels": 0.5 + 0.02 * torch.randn(count, *shape, generator=generator),
        "velocity": torch.zeros(count, *shape),
        "curvature": torch.zeros(count),
        "momentum": torch.full((count,), 0.85),
        "prior": torch.ones(count),
        "misfit": torch.full((count,), torch.inf),
        "passes": torch.zeros(count, dtype=torch.long),
        "done": torch.zeros(count, dtype=torch.bool),
        "confirmed": torch.zeros(count, dtype=torch.bool),
    }


def descend(fit: FeatureFit, progress: State, generator: torch.Generator) -> State:
    """One pass. A part is `confirmed` once its 8-bit rounding gives the target features."""
    pixels, velocity, curvature = progress["pixels"], progress["velocity"], progress["curvature"]
    momentum, prior = _each(progress["momentum"]), progress["prior"]
    if not curvature.all():
        texture, direction = torch.randn(2, *pixels.shape, generator=generator).to(pixels)
        curvature = fit.curvature(pixels + 0.1 * texture, direction)

    last = None
    for _ in range(STEPS_PER_PASS):
        ahead = (pixels + momentum * velocity).requires_grad_()
        outputs = fit.encoder(ahead)
        with torch.no_grad():
            residual = fit.residual(outputs)
            weighted = fit.weigh(residual)
            misfit = (residual * weighted).mean((1, 2)).clamp(min=0).sqrt()
            if last is not None:
                # The curvature changes with the pooling pattern. Raise it before a step overshoots.
                bend = ((residual - last[1]) * (weighted - last[2])).sum((1, 2))
                moved = (ahead - last[0]).square().sum((1, 2, 3))
                curvature = torch.maximum(curvature, 1.2 * bend / (moved + 1e-8))
            last = ahead.detach(), residual, weighted
        roughness = BRIGHTNESS_WEIGHT * total_variation(ahead)
        roughness = roughness + COLOUR_WEIGHT * colour_variation(ahead)
        strength = torch.maximum(prior * misfit, torch.minimum(NOISE_WEIGHT * fit.noise, misfit))
        strength = strength.clamp(max=STRONGEST)
        (slope,) = torch.autograd.grad([outputs, roughness], ahead, [weighted, strength])
        moved_to = (ahead.detach() - STEP_SIZE / _each(curvature) * slope).clamp(0, 1)
        turn = torch.cosine_similarity((moved_to - pixels).flatten(1), velocity.flatten(1))
        curvature = torch.where(turn < BOUNCING, 1.2 * curvature, curvature)
        pixels, velocity = moved_to, moved_to - pixels

    rounded = (pixels * 255).round() / 255
    tolerance = EXACT_ERROR / fit.targets[0].numel() ** 0.5
    confirmed = fit.misfit(rounded) < tolerance
    left = misfit / progress["misfit"]
    determined = fit.active.sum((1, 2)) > pixels[0].numel()
    prior = torch.where(left > torch.where(determined, SLOW, STALLED), WEAKEN * prior, prior)
    hopeless = (prior < WEAKEST) & (left > STALLED)
    return {
        "pixels": torch.where(_each(confirmed), rounded, pixels),
        "velocity": velocity,
        "curvature": curvature,
        "momentum": torch.where(left > SLOW, 0.95, progress["momentum"]),
        "prior": prior,
        "misfit": misfit,
        "passes": progress["passes"] + 1,
        "done": confirmed | hopeless | (misfit < tolerance / 100),
        "confirmed": confirmed,
    }


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]
