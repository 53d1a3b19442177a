"""Lower bounds on linear functions of a graph's outputs, over a box of inputs.

Intervals, CROWN and α-CROWN (Xu et al. 2021). Each takes (samples, inputs) ends and
(samples, rows, outputs) weights, and returns (samples, rows). NaN means that there is no bound.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.curves import Bend
from vfl_repro.evasion.certificates.graph import Graph
from vfl_repro.evasion.certificates.layers import ENDLESS, Ends
from vfl_repro.evasion.certificates.propagation import (
    CHUNK_WEIGHTS,
    TILTS,
    Propagation,
    Tuning,
    dot,
    row_width,
)
from vfl_repro.support.progress import check_time

# For one sample's hidden ends. Where they would need more, α-CROWN tunes only the loosest.
TUNED_WEIGHTS = 2**23
# The tuning of α-CROWN's slopes. It gives up where the pace of its last steps would not be enough.
STEPS = 20
PACE_STEPS = 4
FIRST_STEP = 0.5
STEP_DECAY = 0.85
MOMENTUM = 0.5


def interval(graph: Graph, low: Tensor, high: Tensor, weights: Tensor) -> Tensor:
    found = []
    for part, box in _batches(graph, Ends(low, high), weights.shape[1]):
        found.append(Propagation(graph, box).by_intervals(weights[part]))
    return torch.cat(found)


def crown(graph: Graph, low: Tensor, high: Tensor, weights: Tensor) -> Tensor:
    """CROWN's bound, or that of intervals where it is tighter."""
    found = []
    for part, box in _batches(graph, Ends(low, high), max(weights.shape[1], _hidden_rows(graph))):
        passed = Propagation(graph, box, tighten=True)
        found.append(passed.by_lines(weights[part]).maximum(passed.by_intervals(weights[part])))
    return torch.cat(found)


def for_training(graph: Graph, low: Tensor, high: Tensor, weights: Tensor, share: float) -> Tensor:
    """Intervals, with a `share` of CROWN's bound on them (Zhang et al. 2020). Not a proof."""
    passed = Propagation(graph, Ends(low, high), rounding=False)
    bound = passed.by_intervals(weights)
    return bound.lerp(passed.by_lines(weights), share) if share else bound


def alpha_crown(
    graph: Graph, low: Tensor, high: Tensor, weights: Tensor, enough: Tensor | None = None
) -> Tensor:
    """Tunes the slopes of the lines. A sample stops once all its rows exceed `enough`."""
    if enough is None:
        enough = torch.full_like(weights[..., 0], torch.inf)
    found = []
    for part, box in _batches(graph, Ends(low, high), max(weights.shape[1], _hidden_rows(graph))):
        steps = [best for best, _ in _tune(graph, box, weights[part], enough[part])]
        found.append(steps[-1])
    return torch.cat(found)


def tightest(
    graph: Graph, box: Ends, weights: Tensor, enough: Tensor
) -> tuple[Tensor, Propagation]:
    """α-CROWN for one sample, and a pass with the tightest ends that it found."""
    known: dict[int, Ends] = {}
    for bound, passed in _tune(graph, box, weights, enough):
        assert passed.tuning is not None
        for place in passed.tuning.known:
            ends = Ends(*(end.detach() for end in passed.ends[place]))
            known[place] = known.get(place, ends).within(ends)
        settings = passed.tuning.settings
        tilts = {key: tilt.detach() for key, tilt in settings.items() if key[0] == TILTS}
        best = bound
    return best, Propagation(graph, box, tuning=Tuning(known, settings=tilts))


def _tune(
    graph: Graph, box: Ends, weights: Tensor, enough: Tensor
) -> Iterator[tuple[Tensor, Propagation]]:
    """After each step, the best bound so far, and the step's pass over the samples still open."""
    tuning = _start(graph, box)
    velocities: dict[tuple[int, int], Tensor] = {}
    best = torch.full_like(enough, -torch.inf)
    rows = torch.arange(len(enough), device=enough.device)
    gaps = []
    for step in range(STEPS):
        check_time()
        with torch.enable_grad():
            passed = Propagation(graph, Ends(box.low[rows], box.high[rows]), tuning=tuning)
            bound = passed.by_lines(weights[rows])
            gain = (bound * (best[rows] <= enough[rows])).sum()
        # Every choice of slopes gives a true bound, so the best of all steps is one too.
        by_intervals = passed.by_intervals(weights[rows]).detach()
        best[rows] = best[rows].fmax(bound.detach().maximum(by_intervals))
        yield best, passed
        gaps.append((enough - best).amax(1))
        going = (gaps[-1][rows] >= 0) & bound.isfinite().all(1)
        if step >= PACE_STEPS:
            gained = gaps[-1 - PACE_STEPS] - gaps[-1]
            hopeless = gaps[-1] > gained * (STEPS - step) / PACE_STEPS
            going &= ~hopeless[rows]
        settings = tuning.settings
        if not gain.requires_grad or not settings or not going.any() or step == STEPS - 1:
            return
        gradients = torch.autograd.grad(gain, list(settings.values()), materialize_grads=True)
        tuning = Tuning(
            {place: Ends(low[going], high[going]) for place, (low, high) in tuning.known.items()},
            {place: units[going] for place, units in tuning.units.items()},
        )
        for key, gradient in zip(settings, gradients, strict=True):
            velocities[key] = (gradient.nan_to_num() + MOMENTUM * velocities.get(key, 0))[going]
            size = FIRST_STEP * STEP_DECAY**step
            moved = settings[key].detach()[going].add_(velocities[key].sign(), alpha=size)
            tuning.settings[key] = moved.clamp_(0, 1).requires_grad_()
        rows = rows[going]


@torch.no_grad()
def _start(graph: Graph, box: Ends) -> Tuning:
    """CROWN's ends, and the values that are worth tuning: those whose lines are loosest."""
    passed = Propagation(graph, box, tighten=True)
    loose: dict[int, Tensor] = {}
    for place in range(len(graph.nodes)):
        for source, looseness in passed.loose_nodes(place):
            if looseness is not None:
                loose[source] = looseness + loose.get(source, 0)
    tuning = Tuning({place: passed.ends[place] for place in loose})
    for place, looseness in loose.items():
        row = row_width(graph, box) + sum(graph.sizes[1:place])
        count = min(int((looseness > 0).sum(1).max()), TUNED_WEIGHTS // (2 * row * len(loose)))
        if count:
            tuning.units[place] = looseness.topk(count, dim=1).indices
    return tuning


def is_dear(graph: Graph) -> bool:
    """Whether CROWN takes several chunks for a single sample."""
    return _hidden_rows(graph) * graph.widest > 2 * CHUNK_WEIGHTS


def ceiling(graph: Graph, low: Tensor, high: Tensor, weights: Tensor, enough: Tensor) -> Tensor:
    """What no bound can hope to exceed: the value at one bad corner, less the rounding there."""
    found = []
    for part, box in _batches(graph, Ends(low, high), weights.shape[1]):
        floor, top = (end.clamp(-ENDLESS, ENDLESS) for end in box)
        with torch.enable_grad():
            centre = ((floor + top) / 2).requires_grad_()
            closest = (dot(weights[part], graph.run(centre)) - enough[part]).amin(1)
            # A table's row has no slope, and autograd must still find a path.
            (slope,) = torch.autograd.grad(closest.sum() + 0 * centre.sum(), centre)
        corner = torch.where(slope > 0, floor, top)
        passed = Propagation(graph, Ends(corner, corner), rounding=False)
        for place, node in enumerate(graph.nodes[1:], 1):
            if (error := node.layer.error(passed.inputs(place))) is not None:
                passed.errors[place] = error
        found.append(passed.by_lines(weights[part]))
    return torch.cat(found)


def _hidden_rows(graph: Graph) -> int:
    """The most rows that CROWN takes for the ends of one node."""
    bent = [inputs for layer, inputs in graph.nodes if isinstance(layer, Bend)]
    sizes = [graph.sizes[place] for inputs in bent for place in inputs if graph.mixed[place] > 1]
    return 2 * max(sizes, default=0)


def _batches(graph: Graph, box: Ends, rows: int) -> Iterator[tuple[slice, Ends]]:
    """The samples, in runs whose weights fit a CPU's caches."""
    per_sample = max(rows * row_width(graph, box), graph.sizes[0])
    count = max(1, CHUNK_WEIGHTS // per_sample)
    for start in range(0, len(box.low), count):
        part = slice(start, start + count)
        yield part, Ends(box.low[part], box.high[part])


def leads(classes: Tensor, outputs: int, like: Tensor) -> Tensor:
    """Weights whose row k is the lead of each sample's class over class k.

    One output is the second class's lead over the first.
    """
    identity = torch.eye(max(2, outputs), dtype=like.dtype, device=like.device)
    return (identity[classes].unsqueeze(1) - identity)[..., -outputs:]
