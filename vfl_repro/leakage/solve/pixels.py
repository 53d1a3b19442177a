"""Inverting the convolutions: from the features of each worker's part of an image to its pixels.

Heavy-ball descent with a step size per part, and a denoiser after each step. The denoiser's
threshold follows the misfit down to zero, so it steers clear of local minima (which look like
coloured speckle) and leaves no bias.

A part whose exact features are still far off after 96 steps is in such a minimum. It starts again
with a weaker prior on colour, and its best start counts. The constants were tuned on seeds from
100 up.

Nearly all the time goes to the convolutions, at close to the speed of a bare matrix product, so
only fewer steps help. The denoiser takes 12 to reach 40 dB, where total variation with Nesterov's
momentum takes 30. A full preconditioner gains no more than one scale for each pixel, because the
Jacobian's spectrum is that of a random matrix. Even a true thumbnail saves less than two steps.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor

from vfl_repro.leakage.inversion import State, require_finite
from vfl_repro.leakage.layouts import Shape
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
SHORTEN = 1.07  # by which they are then divided
BLOCK = 4  # the side of the denoiser's blocks
THRESHOLD = 2.9  # the denoiser's, relative to the misfit
NOISE_THRESHOLD = 0.42  # of the features' noise, below which the prior does not fade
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
RESTART_PASSES = (8, 16, 24)
TRAPPED = 7e-4  # a misfit that exact features have left behind by then
NEARLY_EXACT = 2e-3
EXACT_ERROR = 9e-4  # norm over a part; one pixel that is one level off gives about 5e-3
CHUNK_PIXELS = 12_800  # that descend together
CHUNKS_PER_CALL = 24

# From a worker, the version of its encoder, and some images.
Problem = Callable[[int, int, Tensor], tuple[Encoder, Targets]]


class Parts:
    """Every worker's part of every image, and whose turn it is to descend."""

    def __init__(
        self, setting: Setting, steps: int, device: torch.device, problem: Problem
    ) -> None:
        self.setting = setting
        self.problem = problem
        self.passes = math.ceil(steps / STEPS_PER_PASS)
        count = setting.layout.parts * setting.images
        fresh = initial_progress(count, setting.part_shape, torch_stream(setting.seed, "start"))
        self.progress = {name: value.to(device) for name, value in fresh.items()}
        self.state = {"descents": torch.tensor(0)}

    def states(self) -> dict[str, State]:
        return {"parts": self.state, "progress": self.progress}

    def refine(self, versions: Tensor) -> bool:
        """False if nothing was left. `versions` has each part's encoder, as (workers, images)."""
        progress = self.progress
        waiting = ~progress["done"] & (progress["passes"] < self.passes)
        if not waiting.any():
            return False
        # All parts take a pass before any takes its next, so rough images of everyone come first.
        due = waiting & (progress["passes"] == progress["passes"][waiting].min())
        chunks = self._chunks(due.view_as(versions), versions)
        for part, version, images in chunks[:CHUNKS_PER_CALL]:
            self._descend(part, version, images)
        return True

    def share_done(self) -> float:
        progress = self.progress
        return float(torch.where(progress["done"], 1.0, progress["passes"] / self.passes).mean())

    def images(self) -> Tensor:
        """Whole images, from the best of each part's starts."""
        progress = self.progress
        earlier = (progress["abandoned_misfit"] < progress["misfit"]) & ~progress["confirmed"]
        pixels = torch.where(_per_part(earlier), progress["abandoned"], progress["pixels"])
        return self.setting.layout.join(pixels.unflatten(0, (-1, self.setting.images)))

    def _chunks(self, due: Tensor, versions: Tensor) -> list[tuple[int, int, Tensor]]:
        """Runs of images that share a worker and an encoder."""
        size = max(1, CHUNK_PIXELS // math.prod(self.setting.part_shape[1:]))
        chunks = []
        for part, (own_due, own_versions) in enumerate(zip(due, versions, strict=True)):
            for version in own_versions[own_due].unique().tolist():
                images = (own_due & (own_versions == version)).nonzero()[:, 0]
                runs = images.chunk(math.ceil(len(images) / size))
                chunks += [(part, version, run) for run in runs]
        return chunks

    def _descend(self, part: int, version: int, images: Tensor) -> None:
        places = part * self.setting.images + images
        before = {name: value[places] for name, value in self.progress.items()}
        generator = torch_stream(self.setting.seed, "descend", int(self.state["descents"]))
        encoder, targets = self.problem(part, version, images)
        after = descend(encoder, targets, before, generator)
        require_finite(after["pixels"], "Lower learning_rate, or the defence's noise.")
        for name, value in after.items():
            self.progress[name][places] = value
        self.state["descents"] += 1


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
    curvature = progress["curvature"]
    if not curvature.all():
        typical = _typical_curvature(encoder, targets, progress["pixels"], generator)
        progress = progress | {"curvature": torch.where(curvature > 0, curvature, typical)}
    moved = _take_steps(fit, progress)
    misfit = moved["misfit"]

    rounded = (moved["pixels"] * 255).round() / 255
    tolerance = EXACT_ERROR / targets.values.shape[1] ** 0.5
    confirmed = torch.zeros_like(progress["confirmed"])
    if (misfit < NEARLY_EXACT).any():
        confirmed = fit.misfit(rounded) < tolerance

    left = misfit / progress["misfit"]
    prior = progress["prior"] * torch.where(left > SLOW, WEAKEN, FADE)
    at_noise = prior * misfit < NOISE_THRESHOLD * fit.noise
    faster = (1 - RAISE * (1 - progress["momentum"])).clamp(max=MOST_MOMENTUM)
    hopeless = ((prior < WEAKEST) | at_noise) & (left > STALLED)
    judged = {
        "pixels": torch.where(_per_part(confirmed), rounded, moved["pixels"]),
        "momentum": torch.where((left > SLOW) & ~at_noise, faster, progress["momentum"]),
        "prior": prior,
        "passes": progress["passes"] + 1,
        "done": confirmed | hopeless | (misfit < tolerance / 100),
        "confirmed": confirmed,
    }
    return progress | moved | judged


def _typical_curvature(
    encoder: Encoder, targets: Targets, pixels: Tensor, generator: torch.Generator
) -> Tensor:
    """The mean over a few parts, for those that have no curvature of their own yet."""
    few = slice(CURVATURE_SAMPLE)
    fit = FeatureFit(encoder, Targets(targets.values[few], targets.known[few]))
    texture, direction = torch.randn(2, *pixels[few].shape, generator=generator).to(pixels)
    return fit.curvature(pixels[few] + 0.1 * texture, direction).mean()


def _take_steps(fit: FeatureFit, progress: State) -> State:
    """The steps of one pass. Returns the entries of `progress` that they change."""
    encoder = fit.encoder
    pixels = progress["pixels"]
    velocity = progress["velocity"]
    curvature = progress["curvature"]
    denoise = _denoiser(pixels.shape[1:], pixels.device)
    opening = progress["misfit"].isinf()
    momentum = _per_part(torch.where(opening, OPENING_MOMENTUM, progress["momentum"]))
    memory = torch.where(opening, OPENING_MEMORY, 0.0)[:, None, None]
    previous = None
    push = None
    for _ in range(STEPS_PER_PASS):
        outputs = encoder(pixels.requires_grad_())
        residual = fit.residual(outputs.detach())
        weighted = fit.weigh(residual)
        push = weighted if push is None else torch.addcmul(weighted, memory, push)
        (slope,) = torch.autograd.grad(outputs, pixels, push)
        pixels = pixels.detach()
        misfit = (residual * weighted).mean((1, 2)).clamp(min=0).sqrt()

        if previous is not None:
            # The curvature changes with the pooling pattern. Raise it before a step overshoots.
            previous_residual, previous_weighted = previous
            bend = ((residual - previous_residual) * (weighted - previous_weighted)).sum((1, 2))
            distance = (velocity.square() * encoder.reach).sum((1, 2, 3))
            curvature = torch.maximum(curvature, BEND * bend / (distance + 1e-8))
        previous = (residual, weighted)

        step = STEP_SIZE / curvature
        ahead = pixels + momentum * velocity - _per_part(step) * slope / encoder.reach
        least_strength = torch.minimum(NOISE_THRESHOLD * fit.noise, misfit)
        strength = torch.maximum(progress["prior"] * misfit, least_strength)
        denoised = denoise(ahead, THRESHOLD * step.sqrt() * strength, progress["colour"])
        arrived = denoised.clamp(0, 1)

        move = arrived - pixels
        turn = torch.cosine_similarity(move.flatten(1), velocity.flatten(1))
        curvature = torch.where(turn < BOUNCING, SHORTEN * curvature, curvature)
        pixels = arrived
        velocity = move
    return {"pixels": pixels, "velocity": velocity, "curvature": curvature, "misfit": misfit}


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


def _per_part(values: Tensor) -> Tensor:
    return values[:, None, None, None]


class Denoiser:
    """The prior on images: few of a small block's cosine coefficients are large, fewest in colour.

    It shrinks the coefficients of overlapping blocks, each by its own Wiener factor.
    """

    def __init__(self, shape: Shape, device: torch.device) -> None:
        channels, height, width = shape
        self.mix = torch.from_numpy(_cosines(channels)).float().to(device)
        self.block_height = min(BLOCK, height)
        self.block_width = min(BLOCK, width)
        self.down, self.up = _block_transforms(height, self.block_height, device)
        self.across, self.back = _block_transforms(width, self.block_width, device)

    def __call__(self, parts: Tensor, threshold: Tensor, colour: Tensor) -> Tensor:
        """Removes detail below each part's `threshold`, and in colour below `colour` times that."""
        unit = torch.outer(threshold * colour, threshold.new_ones(parts.shape[1]))
        unit[:, 0] = threshold
        unit = unit.clamp(min=1e-9)[..., None]
        mixed = (self.mix @ parts.flatten(2) / unit).view(parts.shape)
        terms = self.down @ mixed @ self.across.T
        # What is removed, rather than what is kept, so that a faint prior adds no rounding.
        terms /= torch.addcmul(terms.new_ones(()), terms, terms)
        terms[..., :: self.block_height, :: self.block_width] = 0  # each block keeps its mean
        removed = (self.up @ (terms @ self.back.T)).flatten(2)
        return parts - (self.mix.T @ (removed * unit)).view(parts.shape)


_denoiser = lru_cache(maxsize=1)(Denoiser)


def _cosines(size: int) -> np.ndarray:
    return dct(np.eye(size), norm="ortho", axis=0)


def _block_transforms(size: int, block: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Along one axis: from pixels to every block's coefficients, and back."""
    padded = np.pad(np.eye(size), ((block // 2, block // 2), (0, 0)), mode="symmetric")
    starts = range(len(padded) - block + 1)
    forward = np.vstack([_cosines(block) @ padded[start : start + block] for start in starts])
    back = np.linalg.pinv(forward)
    return torch.from_numpy(forward).float().to(device), torch.from_numpy(back).float().to(device)
