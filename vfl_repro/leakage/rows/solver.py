"""`solve` on any federation: rows that fit each round's row spaces, or else its gradient.

It watches 24 epochs, or as many rounds as give each sample's own gradient, and at least 96 rounds.
It keeps 512 MB of gradients: of a large top only some tensors', and if the bottoms' alone exceed
that, fewer rounds, down to two epochs. A model past 2 GFLOP a step takes fewer steps in proportion.
A column that indexes an embedding table takes each of its 64 commonest values in turn.
"""

import math
from collections.abc import Collection
from enum import IntEnum
from functools import cached_property

import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion, Recovery, State
from vfl_repro.leakage.regression import rounds_for_full_rank
from vfl_repro.leakage.rows.inputs import layer_inputs
from vfl_repro.leakage.rows.offsets import EXACT_NOISE, MATCHED_NOISE, aligned
from vfl_repro.leakage.rows.prior import replayed
from vfl_repro.leakage.rows.replay import gathered, keep
from vfl_repro.leakage.rows.search import NEAR, Search
from vfl_repro.leakage.rows.spans import Layer
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.randomness import torch_stream

EPOCHS = 24  # that are watched by default
FEWEST_ROUNDS = 96
KEPT_VALUES = 2**27  # of gradients
CYCLES = 12  # of solving, and of searching
DISTORTED_CYCLES = 7
MIRRORED_CYCLES = 2
MATCHING_CYCLES = 6
STEPS_A_CYCLE = 1 / 12  # of `steps`
LOST = 0.1  # the squared sine of a row that has not found its spaces
SMOOTHNESS = 0.03  # its weight for images, in the first cycle of solving
FADE = 0.2  # of that weight, from cycle to cycle
EXPLAINED = 0.01  # the misfit of the gradients that confirms the rows
MATCHED = 1e-6  # and that at which matching ends


class Phase(IntEnum):
    SOLVING = 0  # rows are fitted to the layers' inputs, where algebra gives those
    SEARCHING = 1  # rows are moved into the spaces of their rounds
    MATCHING = 2  # rows are fitted to the gradients themselves
    DONE = 3


class RowSolver(Inversion):
    """Keeps the rounds, and then goes through the phases in cycles of a few seconds each.

    A cycle's method returns the phase of the next. All that lasts from cycle to cycle is in
    `state`, so that a killed run ends as an unbroken one.
    """

    def __init__(self, steps: int = 600) -> None:
        self.steps = math.ceil(steps * STEPS_A_CYCLE)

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
        sizes: dict[str, int] = {}
        for name, weight in model.named_parameters():
            fits = not sizes or sum(sizes.values()) + weight.numel() <= room
            if weight.requires_grad and (fits or name.startswith("bottoms.")):
                sizes[name] = weight.numel()
        most = max(2 * setting.epoch_rounds, KEPT_VALUES // sum(sizes.values()))
        return sizes, min(rounds, most)

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        sizes, kept = self._plan(setting, model, rounds)
        super().start(setting, model, kept)
        self.replay, self.prior = replayed(model, setting, sizes)
        self.watch: State = {}
        self.__dict__.pop("search", None)  # cached by an earlier run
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
        needed = self.rounds if self._is_ordered() else self.setting.epoch_rounds
        return int(self.state["seen"]) >= needed

    def _is_ordered(self) -> bool:
        """Whether batches overlap in known ways. If not, each of one epoch stands alone."""
        return "hidden" not in self.state and self.rounds > self.setting.epoch_rounds > 1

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
        if phase == Phase.DONE:
            return False
        work = (self._solve, self._search, self._match)[phase]
        following = work(cycle, torch_stream(self.setting.seed, "cycle", phase, cycle))
        if following == Phase.MATCHING and phase != Phase.MATCHING:
            self._conclude()
            following = Phase.DONE if self._is_explained() else Phase.MATCHING
        state["phase"] = torch.tensor(int(following))
        state["cycle"] = torch.tensor(cycle + 1 if following == phase else 0)
        return True

    def share_refined(self) -> float:
        return min(1.0, (int(self.state["phase"]) + int(self.state["cycle"]) / CYCLES) / Phase.DONE)

    def _fresh(self, count: int, generator: torch.Generator) -> Tensor:
        """Rows to start from, near the columns' means."""
        prior = self.prior
        noise = torch.randn(count, len(prior.centre), generator=generator).to(prior.centre)
        codes = prior.nudged(prior.sorted[len(prior.sorted) // 2])
        return torch.where(
            prior.codes, codes, prior.centre + prior.balanced(0.3 * prior.spread * noise)
        )

    def _solve(self, cycle: int, generator: torch.Generator) -> Phase:
        state = self.state
        search = self.search
        if not cycle:
            state["rows"] = self._fresh(int(search.seen.indices.max()) + 1, generator)
            found = layer_inputs(
                search.spans,
                replay=self.replay,
                prior=self.prior,
                seen=search.seen,
                generator=generator,
            )
            state |= {f"inputs/{layer.name}": inputs for layer, inputs in found.items()}
        keys = {layer: f"inputs/{layer.name}" for layer in self.layers}
        known = {layer: state[key] for layer, key in keys.items() if key in state}
        then = Phase.SEARCHING if self.layers and search.seen.is_ordered else Phase.MATCHING
        if not known:
            return then
        before = float(state.get("input_misfit", math.inf))
        smoothness = SMOOTHNESS * FADE**cycle
        state["rows"], misfit = search.fit_inputs(state["rows"], known, 2 * self.steps, smoothness)
        if self.prior.codes.any():
            state["rows"] = search.choose_codes(state["rows"])
        state["input_misfit"] = torch.tensor(misfit)
        if 1e-8 < misfit < 0.8 * before and cycle + 1 < CYCLES:
            return Phase.SOLVING
        if any(layer.centred for layer in known):
            state["rows"] = search.mirror_clients(
                search.calibrated(state["rows"], either_sign=True)
            )
        solved_bottoms = sum(layer.owner != "top" for layer in known)
        settled = solved_bottoms == len(self.prior.clients) and search.holds(known)
        return Phase.MATCHING if settled or search.misfits(state["rows"]).mean() < NEAR else then

    def _search(self, cycle: int, generator: torch.Generator) -> Phase:
        search = self.search
        rows = self.state["rows"]
        steps = math.ceil(self.steps * search.affordable.descent)
        if not cycle:
            rows = search.descend(rows, 2 * steps, contrast=True)
        elif cycle <= MIRRORED_CYCLES:
            onward = search.descend(rows, steps, contrast=True)
            mirrored = search.descend(search.mirrored(rows), steps, contrast=True)
            rows = search.better(onward, mirrored)
        else:
            rows = search.mirror_shares(rows)
            misfits = search.misfits(rows)
            lost = ((misfits > 3 * misfits.median()) & (misfits > LOST))[:, None]
            if lost.any() or cycle == MIRRORED_CYCLES + 1:
                fresh = torch.where(lost, self._fresh(len(rows), generator), rows)
                tried = search.descend(fresh, steps, contrast=False, first=cycle * steps)
                rows = search.better(tried, torch.where(lost, rows, tried))
            rows = search.calibrated(search.polish(rows, steps, cycle))
            if self.prior.categories:
                rows = search.better(rows, self.prior.decoded(rows))
        if self.prior.codes.any() and cycle % 2 == 0:
            rows = search.choose_codes(rows)
        self.state["rows"] = rows
        near = search.misfits(rows).mean() < NEAR
        if not near and cycle + 1 < (DISTORTED_CYCLES if search.seen.is_distorted else CYCLES):
            return Phase.SEARCHING
        either_sign = all(layer.centred for layer in self.layers)
        self.state["rows"] = search.calibrated(search.polish(rows, 2 * steps), either_sign)
        return Phase.MATCHING

    def _conclude(self) -> None:
        """Settle what batch norm hides, find the labels, and check both against the gradients."""
        state = self.state
        search = self.search
        prior = self.prior
        rows = search.calibrated(state["rows"])
        fits = bool(self.layers and search.misfits(rows).mean() < NEAR)
        if fits and prior.hides and prior.is_table:
            scaled: list[int] = []
            if search.seen.is_ordered:
                for turn in (1, 2):
                    rows, scaled = search.rescaled(search.polish(rows, 2 * self.steps, turn))
            rows = self._aligned(rows, EXACT_NOISE, scaled)
        steps = 2 + math.ceil(self.steps * search.affordable.matching / 2)
        # Rows that are only near need more rounds, over which their errors average out.
        epochs = 1 if fits or search.affordable.matching < 1 else 4
        state["labels"] = search.fit_labels(rows, steps, epochs)
        state |= {"rows": rows, "best_rows": rows, "best_labels": state["labels"]}
        state["misfit"] = torch.tensor(search.gradient_misfit(rows, state["labels"]))
        state["fits"] = torch.tensor(fits)

    def _aligned(self, rows: Tensor, noise: float, scaled: Collection[int] = ()) -> Tensor:
        groups = self.search.apart(rows)
        return torch.cat([aligned(group, self.prior, noise, scaled) for group in groups])

    def _match(self, cycle: int, generator: torch.Generator) -> Phase:
        state = self.state
        search = self.search
        steps = math.ceil(2 * self.steps * search.affordable.matching)
        rows, labels = search.match(state["rows"], state["labels"], steps, cycle * steps)
        state["rows"] = rows
        state["labels"] = labels
        if self._has_found_the_spaces(cycle):
            self._conclude()
            if self._is_explained():
                return Phase.DONE
        # A defence or a wrong label spoils the gradient's fit, and not that of the spaces. But
        # without a bias a space does not show a row's length.
        settled = bool(state["fits"]) and any(
            layer.biased or layer.centred for layer in self.layers
        )
        candidates = [state["best_rows"]] if settled else [state["best_rows"], rows]
        for tried in candidates:
            if (misfit := search.gradient_misfit(tried, labels)) < state["misfit"]:
                state |= {"best_rows": tried, "best_labels": labels, "misfit": torch.tensor(misfit)}
        if not settled and state["misfit"] >= MATCHED and cycle + 1 < MATCHING_CYCLES:
            return Phase.MATCHING
        if not settled and state["misfit"] < EXPLAINED and self.prior.is_table:
            state["best_rows"] = self._aligned(state["best_rows"], MATCHED_NOISE)
        return Phase.DONE

    def _has_found_the_spaces(self, cycle: int) -> bool:
        """Whether matching has led the rows out of the trap that held the search.

        With few columns, wrong rows fit the spaces nearly as well as the true ones. Matching gets
        near those but is never exact, so the spaces get another turn. Rows that fit are kept.
        """
        search = self.search
        seen = search.seen
        if self.state["fits"] or not self.layers or not seen.is_ordered or seen.is_distorted:
            return False
        steps = math.ceil(self.steps * search.affordable.descent)
        rows = search.polish(search.mirror_shares(self.state["rows"]), steps, cycle)
        if search.misfits(rows).mean() >= NEAR:
            return False
        self.state["rows"] = rows
        return True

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
        metrics = {
            "gradient_misfit": float(state["misfit"]),
            "usable_layers": len(self.layers),
            "explained": int(self._is_explained()),
            "hidden_offsets": sum(client.hides_offset for client in self.prior.clients),
        }
        return Recovery(images, ordered, labels, findings=tuple(self._findings()), metrics=metrics)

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
            elif (share := self.search.affordable.matching) < 1:
                cause = f"The model is large, so matching took only {share:.1%} of inversion.steps"
            elif self.search.seen.is_distorted:
                cause = "The gradients are noisy or distorted, and more rounds may do better"
            found.append(
                "The recovered samples are not confirmed (the gradients' misfit is "
                f"{float(state['misfit']):.2g}), so the score is only a lower bound. {cause}."
            )
        return found
