"""Every worker's part of every image, and whose turn it is to descend.

Inverting the convolutions: from each part's features to its pixels.

Heavy-ball descent with a step size per part, and a denoiser after each step. The denoiser's
threshold follows the misfit down to zero, so it steers clear of local minima (which look like
coloured speckle) and leaves no bias.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State, require_finite
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.solve.feature_fit import Encoder, FeatureFit, Targets
from vfl_repro.support.randomness import torch_stream

STEPS_PER_PASS = 12
CURVATURE_SAMPLE = 4  # parts
STEP_SIZE = 3.0  # of the inverse curvature
MOMENTUM = 0.55
MOST_MOMENTUM = 0.95
# In the first pass, part of the momentum is a memory of residuals, as in message passing.
OPENING_MOMENTUM = 0.38
OPENING_MEMORY = 0.17
BEND = 1.2  # margin on the curvature that the last step met
BOUNCING = -0.3  # the cosine between two steps that shows them to be too long
THRESHOLD = 2.9
NOISE_THRESHOLD = 0.42
# The threshold on colour, relative to that on brightness. It traps a part with much detail in
# colour, so every other new start has the second, under a stronger prior.
COLOUR = 2.0
COLOURFUL = 0.7
COLOURFUL_PRIOR = 2.0
# Shares of the misfit that a pass may leave. A SLOW pass raises the momentum and weakens the prior.
SLOW = 0.5
STALLED = 0.98
WEAKEN = 0.85
FADE = 0.8
WEAKEST = 0.02
RAISE = 0.8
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
    pixels = progress["pixels"]
    velocity = progress["velocity"]
    curvature = progress["curvature"]
    momentum = progress["momentum"]
    prior = progress["prior"]
    if not curvature.all():
        few = FeatureFit(encoder, Targets(*(one[:CURVATURE_SAMPLE] for one in targets)))
        start = pixels[:CURVATURE_SAMPLE]
        texture, direction = torch.randn(2, *start.shape, generator=generator).to(start)
        typical = few.curvature(start + 0.1 * texture, direction).mean()
        curvature = torch.where(curvature > 0, curvature, typical)

    opening = progress["misfit"].isinf()
    carried = _each(torch.where(opening, OPENING_MOMENTUM, momentum))
    memory = (OPENING_MEMORY * opening)[:, None, None]
    last = None
    push = None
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
    pixels = progress["pixels"]
    passes = progress["passes"]
    misfit = progress["misfit"]
    trapped = torch.isin(passes, passes.new_tensor(RESTART_PASSES)) & (misfit > TRAPPED)
    trapped &= (fit.active.sum((1, 2)) > pixels[0].numel()) & (fit.noise < TRAPPED / 10)
    if not trapped.any():
        return progress
    fresh = initial_progress(len(pixels), pixels.shape[1:], generator)
    colourful = (passes != RESTART_PASSES[1]).cpu()
    fresh["colour"][colourful] = COLOURFUL
    fresh["prior"][colourful] = COLOURFUL_PRIOR
    renewed = {name: value.clone() for name, value in progress.items()}
    for name in fresh.keys() - {"passes", "abandoned", "abandoned_misfit"}:
        renewed[name][trapped] = fresh[name].to(pixels.device)[trapped]
    best = trapped & (misfit < progress["abandoned_misfit"])
    renewed["abandoned"][best] = pixels[best]
    renewed["abandoned_misfit"][best] = misfit[best]
    return renewed


def best_pixels(progress: State) -> Tensor:
    """Of all a part's starts."""
    earlier = (progress["abandoned_misfit"] < progress["misfit"]) & ~progress["confirmed"]
    return torch.where(_each(earlier), progress["abandoned"], progress["pixels"])


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]


CHUNK_PIXELS = 12_800
CHUNKS_PER_CALL = 24

# From a worker, the number of its encoder, and some images.
Problem = Callable[[int, int, Tensor], tuple[Encoder, Targets]]


class Parts:
    def __init__(
        self, setting: Setting, steps: int, device: torch.device, problem: Problem
    ) -> None:
        self.setting = setting
        self.problem = problem
        self.passes = math.ceil(steps / STEPS_PER_PASS)
        self.device = device
        self.progress = self._fresh()

    def refine(self, encoders: Tensor, calls: Tensor) -> bool:
        """False if nothing was left. `encoders` is (workers, images), and `calls` counts up."""
        progress = self._complete()
        waiting = ~progress["done"] & (progress["passes"] < self.passes)
        if not waiting.any():
            return False
        # All parts take a pass before any takes its next, so rough images of everyone come first.
        due = waiting & (progress["passes"] == progress["passes"][waiting].min())
        for part, encoder, images in self._chunks(due.view_as(encoders), encoders)[
            :CHUNKS_PER_CALL
        ]:
            chunk = part * self.setting.images + images
            before = {name: value[chunk] for name, value in progress.items()}
            generator = torch_stream(self.setting.seed, "descend", int(calls))
            after = descend(*self.problem(part, encoder, images), before, generator)
            require_finite(after["pixels"], "Lower learning_rate, or the defence's noise.")
            for name, value in after.items():
                progress[name][chunk] = value
            calls += 1
        return True

    def share_done(self) -> float:
        progress = self.progress
        return float(torch.where(progress["done"], 1.0, progress["passes"] / self.passes).mean())

    def images(self) -> Tensor:
        pixels = best_pixels(self._complete())
        return self.setting.layout.join(pixels.unflatten(0, (-1, self.setting.images)))

    def _fresh(self) -> State:
        setting = self.setting
        count = setting.layout.parts * setting.images
        fresh = initial_progress(count, setting.part_shape, torch_stream(setting.seed, "start"))
        return {name: value.to(self.device) for name, value in fresh.items()}

    def _complete(self) -> State:
        """The progress, with what a checkpoint of release 0.1.0 lacks."""
        if "abandoned" not in self.progress:
            self.progress.update(self._fresh() | self.progress)
        return self.progress

    def _chunks(self, due: Tensor, encoders: Tensor) -> list[tuple[int, int, Tensor]]:
        """Runs of images that share a worker and an encoder."""
        size = max(1, CHUNK_PIXELS // math.prod(self.setting.part_shape[1:]))
        chunks = []
        for part, (own_due, own) in enumerate(zip(due, encoders, strict=True)):
            for encoder in own[own_due].unique().tolist():
                images = (own_due & (own == encoder)).nonzero()[:, 0]
                chunks += [(part, encoder, run) for run in images.chunk(-(-len(images) // size))]
        return chunks
