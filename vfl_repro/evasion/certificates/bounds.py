"""Lower bounds on linear functions of a chain's outputs, over a box of inputs.

Intervals (Gowal et al. 2018), CROWN (Zhang et al. 2018) and α-CROWN (Xu et al. 2021). Each takes
(samples, inputs) ends and (samples, rows, outputs) weights, and returns (samples, rows).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.layers import Affine, Dense, Lines, Scale
from vfl_repro.evasion.certificates.tracing import Chain
from vfl_repro.support.progress import check_time

# A hidden layer keeps its intervals if CROWN would hold more weights than this for one sample.
MAX_WEIGHTS = 2**20
BATCH_WEIGHTS = 2**19  # keeps a CPU's caches warm
# The tuning of α-CROWN's slopes. It gives up where the pace of its last steps would not be enough.
STEPS = 20
PACE_STEPS = 4
FIRST_STEP = 0.5
STEP_DECAY = 0.85
MOMENTUM = 0.5

# By the layer that is bounded and the ReLU that is relaxed: (samples, rows, values).
Slopes = dict[tuple[int, int], Tensor]


class Stage(NamedTuple):
    """A layer's inputs, and either how far its rounding can stray or the lines around it."""

    low: Tensor
    high: Tensor
    error: Tensor | None = None
    lines: Lines | None = None


class _Pass:
    """One pass of a box through the layers, which finds the ends of each one's inputs.

    With `tighten`, hidden layers get CROWN's ends in place of intervals. With `rounding`, the
    bounds also hold for the chain as float32 computes it. `slopes` are those that α-CROWN tunes.
    """

    def __init__(
        self,
        chain: Chain,
        low: Tensor,
        high: Tensor,
        tighten: bool = False,
        rounding: bool = True,
        slopes: Slopes | None = None,
    ) -> None:
        if chain.clip is not None:
            low = low.clamp(*chain.clip)
            high = high.clamp(*chain.clip)
        self.layers = chain.layers
        self.slopes = slopes
        self.stages: list[Stage] = []
        mixed = 0
        widest = low.shape[1]
        for place, layer in enumerate(self.layers):
            if isinstance(layer, Affine):
                centre = (high + low) / 2
                radius = (high - low) / 2
                error = layer.error((centre.abs() + radius).detach()) if rounding else None
                self.stages.append(Stage(low, high, error))
                centre = layer.apply(centre) + layer.bias
                radius = layer.spread(radius)
                if error is not None:
                    radius = radius + error
                low = centre - radius
                high = centre + radius
                if layer.terms > 0 and not isinstance(layer, Scale):
                    mixed += 1
            else:
                size = low.shape[1]
                # Intervals are exact after one layer that mixes values.
                if tighten and mixed > 1 and 2 * size * widest <= MAX_WEIGHTS:
                    identity = torch.eye(size, dtype=low.dtype, device=low.device)
                    found = self.backward(torch.cat([identity, -identity]).unsqueeze(0), place)
                    low = low.maximum(found[:, :size])
                    high = high.minimum(-found[:, size:])
                self.stages.append(Stage(low, high, lines=layer.lines(low, high)))
                low = layer.apply(low)
                high = layer.apply(high)
            widest = max(widest, layer.size)
        self.stages.append(Stage(low, high))

    def by_intervals(self, weights: Tensor) -> Tensor:
        """The last affine layers are merged with the weights, which is tighter."""
        bent = [place for place, stage in enumerate(self.stages) if stage.lines]
        return self.backward(weights, len(self.layers), bent[-1] + 1 if bent else 0)

    def by_lines(self, weights: Tensor) -> Tensor:
        """CROWN's bound, or that of intervals where it is tighter."""
        return self.backward(weights, len(self.layers)).maximum(self.by_intervals(weights))

    def backward(self, weights: Tensor, end: int, start: int = 0) -> Tensor:
        """Substitute the layers from `end` back to `start`, and take the worst corner there."""
        low, high = self.stages[start][:2]
        centre = (high + low) / 2
        radius = (high - low) / 2
        bound = low.new_zeros(())
        for place in reversed(range(start, end)):
            layer = self.layers[place]
            stage = self.stages[place]
            if not isinstance(layer, Affine):
                weights, shift = self._relax(weights, stage, (end, place))
                bound = bound + shift
                continue
            if stage.error is not None:
                bound = bound - _dot(weights.abs(), stage.error)
            if place == 0 and isinstance(layer, Dense):
                # The honest clients' share is a constant, so only the others' columns go on.
                moving = radius.any(0).nonzero().squeeze(1)
                swing = _dot((weights @ layer.weight[:, moving]).abs(), radius[:, moving])
                return bound + _dot(weights, layer.apply(centre) + layer.bias) - swing
            bound = bound + weights @ layer.bias
            weights = layer.pull(weights)
        return bound + _dot(weights, centre) - _dot(weights.abs(), radius)

    def _relax(self, weights: Tensor, stage: Stage, key: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The weights on a bent layer's inputs, and what its lines add to the bound."""
        lines = stage.lines
        assert lines is not None
        lower = lines.lower.unsqueeze(1)
        if self.slopes is not None and lines.free is not None:
            if key not in self.slopes:
                start = lower.detach().expand(-1, weights.shape[1], -1)
                self.slopes[key] = start.clone().requires_grad_()
            lower = torch.where(lines.free.unsqueeze(1), self.slopes[key], lower)
        negative = weights.clamp(max=0)
        pulled = torch.addcmul(weights.relu() * lower, negative, lines.upper.unsqueeze(1))
        if lines.sources is not None:
            spread = pulled.new_zeros(*pulled.shape[:2], stage.low.shape[1])
            pulled = spread.scatter_add(2, lines.sources.unsqueeze(1).expand_as(pulled), pulled)
        return pulled, _dot(negative, lines.shift)


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    """(samples or 1, rows, size) weights times (samples, size) values."""
    if len(weights) == 1:
        return values @ weights[0].T
    return (weights @ values.unsqueeze(2)).squeeze(2)


def output_box(chain: Chain, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of the chain's outputs, by intervals."""
    return _Pass(chain, low, high).stages[-1][:2]


def interval(chain: Chain, low: Tensor, high: Tensor, weights: Tensor) -> Tensor:
    found = []
    for part in _batches(chain, low, weights, tighten=False):
        found.append(_Pass(chain, low[part], high[part]).by_intervals(weights[part]))
    return torch.cat(found)


def crown(chain: Chain, low: Tensor, high: Tensor, weights: Tensor) -> Tensor:
    found = []
    for part in _batches(chain, low, weights):
        found.append(_Pass(chain, low[part], high[part], tighten=True).by_lines(weights[part]))
    return torch.cat(found)


def for_training(chain: Chain, low: Tensor, high: Tensor, weights: Tensor, share: float) -> Tensor:
    """Intervals, with a `share` of CROWN's bound on them (Zhang et al. 2020). Not a proof."""
    found = _Pass(chain, low, high, rounding=False)
    bound = found.by_intervals(weights)
    return bound.lerp(found.backward(weights, len(chain.layers)), share) if share else bound


def alpha_crown(
    chain: Chain, low: Tensor, high: Tensor, weights: Tensor, enough: Tensor | None = None
) -> Tensor:
    """Tunes the slopes under the ReLUs. A sample stops once all its rows exceed `enough`."""
    if enough is None:
        enough = torch.full_like(weights[..., 0], torch.inf)
    found = []
    for part in _batches(chain, low, weights):
        found.append(_tune(chain, low[part], high[part], weights[part], enough=enough[part]))
    return torch.cat(found)


def tuned_stages(
    chain: Chain, low: Tensor, high: Tensor, weights: Tensor, enough: Tensor
) -> tuple[Tensor, list[Stage]]:
    """α-CROWN for one sample, and the tightest ends that it found for each layer's inputs."""
    passes: list[list[Stage]] = []
    bound = _tune(chain, low, high, weights, enough=enough, passes=passes)
    stages = []
    for same in zip(*passes, strict=True):
        floor = torch.stack([stage.low.detach() for stage in same]).amax(0)
        ceiling = torch.stack([stage.high.detach() for stage in same]).amin(0)
        stages.append(Stage(floor, ceiling, same[-1].error))
    return bound, stages


def _tune(
    chain: Chain,
    low: Tensor,
    high: Tensor,
    weights: Tensor,
    enough: Tensor,
    passes: list[list[Stage]] | None = None,
) -> Tensor:
    """The best bound of all steps. Each step's stages are added to `passes`."""
    slopes: Slopes = {}
    velocities: Slopes = {}
    best = torch.full_like(enough, -torch.inf)
    rows = torch.arange(len(low), device=low.device)
    gaps = []
    for step in range(STEPS):
        check_time()
        with torch.enable_grad():
            found = _Pass(chain, low[rows], high[rows], tighten=True, slopes=slopes)
            bound = found.backward(weights[rows], len(chain.layers))
            gain = (bound * (best[rows] <= enough[rows])).sum()
        if passes is not None:
            passes.append(found.stages)
        # Every choice of slopes gives a true bound, so the best of all steps is one too.
        best[rows] = best[rows].maximum(bound.detach().maximum(found.by_intervals(weights[rows])))
        gaps.append((enough - best).amax(1))
        going = gaps[-1][rows] >= 0
        if step >= PACE_STEPS:
            gained = gaps[-1 - PACE_STEPS] - gaps[-1]
            hopeless = gaps[-1] > gained * (STEPS - step) / PACE_STEPS
            going &= ~hopeless[rows]
        if not slopes or not going.any() or step == STEPS - 1:
            break
        gradients = torch.autograd.grad(gain, list(slopes.values()), materialize_grads=True)
        for key, gradient in zip(list(slopes), gradients, strict=True):
            velocities[key] = (gradient + MOMENTUM * velocities.get(key, 0))[going]
            size = FIRST_STEP * STEP_DECAY**step
            moved = slopes[key].detach()[going].add_(velocities[key].sign(), alpha=size)
            slopes[key] = moved.clamp_(0, 1).requires_grad_()
        rows = rows[going]
    return best.detach()


def _batches(chain: Chain, low: Tensor, weights: Tensor, tighten: bool = True) -> list[slice]:
    """The samples, in runs whose weights fit a CPU's caches."""
    sizes = [low.shape[1], *(layer.size for layer in chain.layers)]
    per_sample = weights.shape[1] * max(sizes)
    if tighten:
        bent = [layer.size for layer in chain.layers if not isinstance(layer, Affine)]
        for size in bent[1:]:
            per_sample = max(per_sample, min(2 * size * max(sizes[1:]), MAX_WEIGHTS))
    count = max(1, BATCH_WEIGHTS // per_sample)
    return [slice(start, start + count) for start in range(0, len(low), count)]


def leads(classes: Tensor, outputs: int, like: Tensor) -> Tensor:
    """Weights whose row k is the lead of each sample's class over class k.

    One output is the second class's lead over the first.
    """
    identity = torch.eye(max(2, outputs), dtype=like.dtype, device=like.device)
    return (identity[classes].unsqueeze(1) - identity)[..., -outputs:]
