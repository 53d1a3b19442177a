"""`solve` on any federation: rows that fit each round's row spaces, or else its gradient.

What entered a linear layer, by linear algebra alone. It then only remains to fit rows to it.
"""

import math
from collections.abc import Collection
from functools import cached_property

import numpy as np
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor

from vfl_repro.errors import UserError, require_int
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion, Recovery, State
from vfl_repro.leakage.regression import rounds_for_full_rank
from vfl_repro.leakage.rows.prior import replayed
from vfl_repro.leakage.rows.replay import gathered, keep
from vfl_repro.leakage.rows.search import Search
from vfl_repro.leakage.rows.spans import Layer, Spans
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.leakage.solve.unmixing import Anchor, unmix
from vfl_repro.support.randomness import torch_stream
from vfl_repro.support.runtime import seeded

WIDE = 4  # inputs of a layer for each sample of a batch
RIDGE = 1e-5  # of the largest variance
POWER_STEPS = 40
LANCZOS_RESTARTS = 40


def layer_inputs(search: Search, generator: torch.Generator) -> dict[Layer, Tensor]:
    """(samples, width) for each layer at which they can be had."""
    replay = search.replay
    size = search.size
    found: dict[Layer, Tensor] = {}
    fakes = search.prior.draw(-(-64 // size), size, generator)[0]
    for spans in search.spans:
        layer = spans.layer
        inputs = None
        (typical,) = replay.inputs([layer.name], fakes, None)
        typical = typical.flatten(0, 1)
        if not search.seen.is_ordered:
            if layer.biased and typical.min() >= 0:
                inputs = _unmixed(search, layer, typical, generator)
        elif size == 1:
            if layer.biased and (layer.owner != "top" or len(found) < len(search.prior.clients)):
                first = search.seen.indices[: search.epoch, 0].argsort()
                inputs = _without_ones(spans.sized[first, 0])
        elif layer.owner != "top" and (layer.biased or layer.centred):
            # One-hot columns leave most directions out of a batch, and the others in every batch.
            wide = typical.shape[1] >= WIDE * size and not search.prior.categories
            inputs = _intersected(spans, search.seen.indices, generator) if wide else None
        if inputs is not None:
            mirrored = layer.centred and _skew(inputs) @ _skew(typical) < 0
            found[layer] = -inputs if mirrored else inputs
    if search.seen.is_ordered or len(found) <= 1:
        return found
    return dict([found.popitem()])  # each layer's come in an order of their own


def _without_ones(rows: Tensor) -> Tensor:
    """H from multiples of [H | 1]."""
    return (rows[:, :-1] / rows[:, -1:]).nan_to_num(0, 0, 0)


def _skew(rows: Tensor) -> Tensor:
    return (rows - rows.mean(0)).pow(3).mean(0)


def _intersected(spans: Spans, indices: Tensor, generator: torch.Generator) -> Tensor | None:
    """(samples, width): the inputs that lie in the spaces of all their rounds.

    It takes a wide layer whose inputs do not depend on the batch. Centred ones come back up to
    one factor and one offset.
    """
    count = int(indices.max()) + 1
    sized = spans.sized.flatten(0, 1)
    with seeded(0):
        _, values, axes = torch.svd_lowrank(sized, min(count, *sized.shape))
    spread = (values.square() + RIDGE * values[0] ** 2).sqrt().clamp(min=1e-30)
    live = spans.sized.norm(dim=2, keepdim=True) > 0
    bases = torch.linalg.qr((spans.sized @ (axes / spread)).mT).Q.mT
    bases = bases * live[:, : bases.shape[1]]

    def summed(batches: Tensor) -> Tensor:
        sums = batches.new_zeros(count, len(spread))
        return sums.index_add_(0, indices.flatten(), batches.flatten(0, 1))

    def outside(flat: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(flat).to(bases).view(count, -1)
        batches = rows[indices] - rows[indices].mean(1, keepdim=True)
        # The last term takes the offset, which every space allows, out of the null space.
        sums = summed(batches - batches @ bases.mT @ bases) + indices.numel() / count * rows.mean(0)
        return sums.flatten().cpu().numpy()

    found = torch.randn(count, len(spread), generator=generator).to(bases)
    if not spans.layer.centred:
        for _ in range(POWER_STEPS):
            found = torch.nn.functional.normalize(summed(found[indices] @ bases.mT @ bases), dim=1)
        return _without_ones((found * spread) @ axes.T)
    # Shifted by 1, since the tolerance is relative to an eigenvalue that would be 0.
    shifted = LinearOperator((found.numel(),) * 2, lambda x: outside(x) + x, dtype=np.float32)
    try:
        start = found.flatten().cpu().numpy()
        vector = eigsh(shifted, 1, which="SA", v0=start, maxiter=LANCZOS_RESTARTS, tol=1e-5)[1]
    except ArpackNoConvergence:
        return None
    return (torch.from_numpy(vector).to(found).view_as(found) * spread) @ axes.T


def _unmixed(
    search: Search, layer: Layer, typical: Tensor, generator: torch.Generator
) -> Tensor | None:
    """Each batch's inputs in no order, from its gradient alone. They must come from a ReLU."""
    replay = search.replay
    seen = search.seen
    rounds = search.rounds[: search.epoch]
    gradients = layer.joined(replay.named(seen.gradients[rounds])).double()
    now = replay.flat(replay.trained).expand(len(rounds), -1)
    weights = layer.joined(replay.named(now if seen.weights is None else seen.weights)).double()
    inputs = typical.mean(0).repeat(int(seen.indices.max()) + 1, 1)
    bases = layer.bases(gradients, replay.setting.batch_size)
    for held, gradient, weight, padded in zip(
        seen.indices, gradients, weights, bases, strict=False
    ):
        basis = padded[padded.norm(dim=1) > 0]
        anchor = Anchor(basis, gradient @ basis.T, weight @ basis.T)
        none = basis[:0, : len(basis)]
        if not len(basis) or (found := unmix(anchor, none, none, generator)) is None:
            return None
        rows = (found[0] @ basis)[:, :-1].float()
        # A row that is only a guess may be anything.
        rows = rows[rows.abs().amax(1) < 100 * typical.max()].clamp(min=0)
        inputs[held[: len(rows)]] = rows
    return inputs


EPOCHS = 24
FEWEST_ROUNDS = 96
KEPT_VALUES = 2**27  # of gradients
CYCLES = 12
DISTORTED_CYCLES = 7
MIRRORED_CYCLES = 2
MATCHES = 6
STEPS_A_CYCLE = 1 / 12  # of `steps`
NEAR, LOST = 1e-3, 0.1  # squared sines: the mean of rows that fit, and one row's that does not
SMOOTHNESS, FADE = 0.03, 0.2  # at first, and from cycle to cycle
EXPLAINED, MATCHED = 0.01, 1e-6  # misfits of the gradients
SOLVING, SEARCHING, MATCHING, DONE = range(4)


class RowSolver(Inversion):
    """Keeps the rounds, and then searches in cycles of a few seconds each."""

    def __init__(self, steps: int = 600) -> None:
        self.steps = math.ceil(require_int("inversion.steps", steps, 1, 10**6) * STEPS_A_CYCLE)

    def default_rounds(self, setting: Setting) -> int:
        epoch = setting.epoch_rounds
        separating = rounds_for_full_rank(setting) + 4 * epoch
        return max(EPOCHS * epoch, FEWEST_ROUNDS, separating) if epoch > 1 else 1

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        if rounds < setting.epoch_rounds:
            raise UserError(
                f"Too few rounds: rounds={rounds} does not show every sample once, which takes "
                f"{setting.epoch_rounds}. Use rounds={self.default_rounds(setting)}."
            )
        sizes, kept = self._plan(setting, model, rounds)
        gradients = sum(sizes.values()) * (4 * kept + 12 * setting.epoch_rounds)
        return 4 * (gradients + 60 * setting.images * math.prod(setting.shape))

    def _plan(self, setting: Setting, model: Federation, rounds: int) -> tuple[dict[str, int], int]:
        """The parameters to watch, with their sizes, and for how many rounds.

        Rounds matter more than parameters, so a large top is watched only in part.
        """
        room = KEPT_VALUES // self.default_rounds(setting)
        sizes = dict[str, int]()
        for name, one in model.named_parameters():
            fits = not sizes or sum(sizes.values()) + one.numel() <= room
            if one.requires_grad and (fits or name.startswith("bottoms.")):
                sizes[name] = one.numel()
        most = max(2 * setting.epoch_rounds, KEPT_VALUES // sum(sizes.values()))
        return sizes, min(rounds, most)

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        sizes, kept = self._plan(setting, model, rounds)
        super().start(setting, model, kept)
        self.replay, self.prior = replayed(model, setting, sizes)
        self.watch: State = {}
        self.__dict__.pop("search", None)
        self.state |= {name: torch.tensor(0) for name in ("seen", "phase", "cycle")}

    def states(self) -> dict[str, State]:
        return super().states() | {"watch": self.watch}

    def watched(self) -> Collection[str]:
        return self.replay.trained.keys()

    def observe(self, observation: Observation) -> None:
        keep(self.watch, observation, self.replay)
        if observation.indices is None:
            self.state["hidden"] = torch.tensor(True)
        self.state["seen"] += 1

    def has_seen_enough(self) -> bool:
        return int(self.state["seen"]) >= (self.rounds if self._is_ordered() else self._epoch)

    @property
    def _epoch(self) -> int:
        return self.setting.epoch_rounds

    def _is_ordered(self) -> bool:
        """Whether batches overlap in known ways. If not, each of one epoch stands alone."""
        return "hidden" not in self.state and self.rounds > self._epoch > 1

    @cached_property
    def search(self) -> Search:
        seen = gathered(self.watch, self.replay, self._is_ordered())
        # Taking the samples apart would amplify a defence's noise.
        alone = None if self.prior.couples or seen.is_distorted else seen.by_sample()
        return Search(self.replay, self.prior, alone or seen)

    @property
    def layers(self) -> list[Layer]:
        return self.search.layers

    @torch.enable_grad()
    def refine(self) -> bool:
        state = self.state
        phase = int(state["phase"])
        cycle = int(state["cycle"])
        if phase == DONE:
            return False
        work = (self._solve, self._search, self._match)[phase]
        following = work(cycle, torch_stream(self.setting.seed, "cycle", phase, cycle))
        if following == MATCHING != phase:
            self._conclude()
            following = DONE if self._is_explained() else MATCHING
        state["phase"] = torch.tensor(following)
        state["cycle"] = torch.tensor(cycle + 1 if following == phase else 0)
        return True

    def share_refined(self) -> float:
        return min(1.0, (int(self.state["phase"]) + int(self.state["cycle"]) / CYCLES) / DONE)

    def _fresh(self, count: int, generator: torch.Generator) -> Tensor:
        prior = self.prior
        noise = torch.randn(count, len(prior.centre), generator=generator).to(prior.centre)
        codes = prior.nudged(prior.sorted[len(prior.sorted) // 2])
        return torch.where(prior.codes, codes, prior.centre + 0.3 * prior.spread * noise)

    def _solve(self, cycle: int, generator: torch.Generator) -> int:
        """Fit the rows to the layers' inputs, where algebra gives those. Returns the next phase."""
        state = self.state
        search = self.search
        if not cycle:
            state["rows"] = self._fresh(int(search.seen.indices.max()) + 1, generator)
            found = layer_inputs(search, generator)
            state |= {f"inputs/{layer.name}": inputs for layer, inputs in found.items()}
        known = {one: state[key] for one in self.layers if (key := f"inputs/{one.name}") in state}
        then = SEARCHING if self.layers and search.seen.is_ordered else MATCHING
        if not known:
            return then
        before = float(state.get("input_misfit", math.inf))
        smoothness = SMOOTHNESS * FADE**cycle
        state["rows"], misfit = search.fit_inputs(state["rows"], known, 2 * self.steps, smoothness)
        if self.prior.codes.any():
            state["rows"] = search.choose_codes(state["rows"])
        state["input_misfit"] = torch.tensor(misfit)
        if 1e-8 < misfit < 0.8 * before and cycle + 1 < CYCLES:
            return SOLVING
        if any(layer.centred for layer in known):
            state["rows"] = search.mirror_clients(search.calibrated(state["rows"], True))
        settled = sum(x.owner != "top" for x in known) == len(self.prior.clients)
        settled = settled and search.holds(known)
        return MATCHING if settled or search.misfits(state["rows"]).mean() < NEAR else then

    def _search(self, cycle: int, generator: torch.Generator) -> int:
        search = self.search
        rows = self.state["rows"]
        steps = math.ceil(self.steps * search.affordable[0])
        if not cycle:
            rows = search.descend(rows, 2 * steps, True)
        elif cycle <= MIRRORED_CYCLES:
            ways = (search.descend(x, steps, True) for x in (rows, search.mirrored(rows)))
            rows = search.better(*ways)
        else:
            rows = search.mirror_shares(rows)
            misfits = search.misfits(rows)
            lost = ((misfits > 3 * misfits.median()) & (misfits > LOST))[:, None]
            if lost.any() or cycle == MIRRORED_CYCLES + 1:
                fresh = torch.where(lost, self._fresh(len(rows), generator), rows)
                tried = search.descend(fresh, steps, False, cycle * steps)
                rows = search.better(tried, torch.where(lost, rows, tried))
            rows = search.calibrated(search.polish(rows, steps, cycle))
            if self.prior.categories:
                rows = search.better(rows, self.prior.decoded(rows))
        if self.prior.codes.any() and cycle % 2 == 0:
            rows = search.choose_codes(rows)
        self.state["rows"] = rows
        near = search.misfits(rows).mean() < NEAR
        if not near and cycle + 1 < (DISTORTED_CYCLES if search.seen.is_distorted else CYCLES):
            return SEARCHING
        either_sign = all(layer.centred for layer in self.layers)
        self.state["rows"] = search.calibrated(search.polish(rows, 2 * steps), either_sign)
        return MATCHING

    def _conclude(self) -> None:
        """Settle what batch norm hides, find the labels, and check both against the gradients."""
        state = self.state
        search = self.search
        prior = self.prior
        rows = search.calibrated(state["rows"])
        fits = bool(self.layers and search.misfits(rows).mean() < NEAR)
        if fits and prior.hides and prior.is_table:
            for turn in (1, 2) * search.seen.is_ordered:
                rows = search.rescaled(search.polish(rows, 2 * self.steps, turn))
            rows = torch.cat([prior.aligned(x, prior.calibrated(x)) for x in search.apart(rows)])
        steps = 2 + math.ceil(self.steps * search.affordable[1] / 2)
        # Rows that are only near need more rounds, over which their errors average out.
        state["labels"] = search.fit_labels(
            rows, steps, 1 if fits or search.affordable[1] < 1 else 4
        )
        state |= {"rows": rows, "best_rows": rows, "best_labels": state["labels"]}
        state["misfit"] = torch.tensor(search.gradient_misfit(rows, state["labels"]))
        state["fits"] = torch.tensor(fits)

    def _match(self, cycle: int, generator: torch.Generator) -> int:
        state = self.state
        search = self.search
        steps = math.ceil(2 * self.steps * search.affordable[1])
        rows, labels = search.match(state["rows"], state["labels"], steps, cycle * steps)
        state["rows"] = rows
        state["labels"] = labels
        # A defence or a wrong label spoils the gradient's fit, and not that of the spaces. But
        # without a bias a space does not show a row's length.
        settled = bool(state["fits"]) and any(x.biased or x.centred for x in self.layers)
        for tried in [state["best_rows"]] + [rows] * (not settled):
            if (misfit := search.gradient_misfit(tried, labels)) < state["misfit"]:
                state |= {"best_rows": tried, "best_labels": labels, "misfit": torch.tensor(misfit)}
        finished = settled or state["misfit"] < MATCHED or cycle + 1 == MATCHES
        return DONE if finished else MATCHING

    def _is_explained(self) -> bool:
        """The gradient alone is no proof: that of a smooth model may hardly depend on the rows."""
        return bool(self.state["fits"] and self.state["misfit"] < EXPLAINED)

    def recovery(self) -> Recovery:
        state = self.state
        setting = self.setting
        rows = state.get("best_rows", state.get("rows"))
        if rows is None:
            rows = self.prior.centre.expand(setting.images, -1)
        images = self.prior.decoded(rows[: setting.images]).view(-1, *setting.shape)
        ordered = self._is_ordered()
        if "misfit" not in state:
            return Recovery(images, ordered)
        labels = None if setting.labels_given else state["best_labels"][: setting.images].argmax(1)
        metrics = {"gradient_misfit": float(state["misfit"]), "usable_layers": len(self.layers)}
        metrics["explained"] = int(self._is_explained())
        metrics["hidden_offsets"] = sum(client.hides_offset for client in self.prior.clients)
        return Recovery(images, ordered, labels, tuple(self._findings()), metrics)

    def _findings(self) -> list[str]:
        state = self.state
        found = []
        if not self.layers:
            found.append(
                f"The algebra of solve does not apply: {self.search.obstacle}. It fell back on "
                "gradient matching, which is far weaker, so a low score is no sign of safety."
            )
        if self.rounds < self.default_rounds(self.setting):
            found.append(
                f"It kept only {self.rounds:,} rounds, for the limit on rounds or on memory, "
                f"where it does best with {self.default_rounds(self.setting):,}."
            )
        if self.prior.hides:
            apart = "" if self._is_ordered() else ", a batch at a time, which limits the score"
            found.append(
                "Batch norm hides the offsets of the columns, and their common scale. They are "
                f"taken from the side knowledge{apart}."
            )
        if not self._is_explained():
            cause = "More inversion.steps or rounds, or a smaller batch, may do better"
            if not self._is_ordered():
                cause = "No batches overlap in known ways, so each was attacked by itself"
            elif (share := self.search.affordable[1]) < 1:
                cause = f"The model is large, so matching took only {share:.1%} of inversion.steps"
            elif self.search.seen.is_distorted:
                cause = "The gradients are noisy or distorted, and more rounds may do better"
            found.append(
                "The recovered samples are not confirmed (the gradients' misfit is "
                f"{float(state['misfit']):.2g}), so the score is only a lower bound. {cause}."
            )
        return found
