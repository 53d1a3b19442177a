"""`solve` on any federation: rows that fit each round's row spaces, or else its gradient."""

import math
from functools import cached_property

import torch
from torch import Tensor

from vfl_repro.errors import UserError, require_int
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion, Recovery, State
from vfl_repro.leakage.inversions.rows.prior import replayed
from vfl_repro.leakage.inversions.rows.search import Rounds, Search
from vfl_repro.leakage.inversions.rows.spans import usable_layers
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.randomness import torch_stream

EPOCHS = 24
KEPT_BYTES = 2**29  # of gradients: past this, and two epochs, it stops watching
CYCLES, MIRRORED_CYCLES, MATCHES = 12, 2, 4
STEPS_A_CYCLE = 1 / 12  # of `steps`
EXACT = 1e-4  # a mean squared sine
LOST = 0.1
EXPLAINED = 0.01  # 1 − cosine
SEARCHING, MATCHING, DONE = range(3)


def kept_rounds(setting: Setting, model: Federation, rounds: int) -> int:
    size = sum(one.numel() for one in model.parameters() if one.requires_grad)
    return min(rounds, max(2 * setting.epoch_rounds, KEPT_BYTES // (4 * size)))


class RowSolver(Inversion):
    """Keeps the rounds, and then searches in cycles of a few seconds each."""

    def __init__(self, steps: int = 600) -> None:
        self.steps = math.ceil(require_int("inversion.steps", steps, 1, 10**6) * STEPS_A_CYCLE)

    def default_rounds(self, setting: Setting) -> int:
        return EPOCHS * setting.epoch_rounds

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        if rounds < setting.epoch_rounds:
            raise UserError(
                f"Too few rounds: rounds={rounds} does not show every sample once, which takes "
                f"{setting.epoch_rounds}. Use rounds={self.default_rounds(setting)}."
            )
        size = sum(one.numel() for one in model.parameters())
        copies = 4 * kept_rounds(setting, model, rounds) + 12 * setting.epoch_rounds
        return 4 * (size * copies + 60 * setting.images * math.prod(setting.shape))

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, kept_rounds(setting, model, rounds))
        self.replay, self.prior = replayed(model, setting)
        self.layers, self.obstacle = usable_layers(self.replay, self.prior)
        self.watch: State = {}
        self.__dict__.pop("search", None)
        self.state |= {name: torch.tensor(0) for name in ("seen", "phase", "cycle")}

    def states(self) -> dict[str, State]:
        return super().states() | {"watch": self.watch}

    def observe(self, observation: Observation) -> None:
        number, watch, size = observation.round, self.watch, self.setting.batch_size
        watch[f"gradients/{number}"] = self.replay.observed(observation)
        weights = self.replay.flat(self.replay.trained)
        if not number or not weights.equal(watch["weights/0"]):
            watch[f"weights/{number}"] = weights
        if observation.indices is None:
            self.state["unordered"] = torch.tensor(True)
            watch[f"indices/{number}"] = torch.arange(size, device=weights.device) + number * size
        else:
            watch[f"indices/{number}"] = observation.indices
        if observation.labels is not None:
            classes = torch.eye(self.setting.classes, device=weights.device)
            watch[f"labels/{number}"] = classes[observation.labels]
        if observation.distortion is not None:
            self.state["distorted"] = torch.tensor(True)
        self.state["seen"] += 1

    def has_seen_enough(self) -> bool:
        enough = self.setting.epoch_rounds if "unordered" in self.state else self.rounds
        return int(self.state["seen"]) >= enough

    @cached_property
    def search(self) -> Search:
        watch, numbers = self.watch, range(int(self.state["seen"]))

        def stacked(kind: str) -> Tensor:
            return torch.stack([watch.get(f"{kind}/{n}", watch[f"{kind}/0"]) for n in numbers])

        # The model takes one more step after the last round that it sends.
        now = self.replay.flat(self.replay.trained)
        still = all(watch[name].equal(now) for name in watch if name.startswith("weights/"))
        seen = Rounds(
            stacked("indices"),
            stacked("gradients"),
            None if still else stacked("weights"),
            stacked("labels") if "labels/0" in watch else None,
        )
        return Search(self.replay, self.prior, self.layers, seen)

    @torch.enable_grad()
    def refine(self) -> bool:
        state = self.state
        if state["phase"] == DONE:
            return False
        cycle = int(state["cycle"])
        generator = torch_stream(self.setting.seed, "cycle", int(state["phase"]), cycle)
        if "rows" not in state:
            count = int(self.search.seen.indices.max()) + 1
            state["rows"] = self._fresh(count, generator)
            state["labels"] = state["rows"].new_zeros(count, self.setting.classes)
        if state["phase"] == SEARCHING:
            finished = not self.layers or self._search(cycle, generator) or cycle + 1 == CYCLES
            if finished:
                self._conclude_search()
        else:
            finished = self._match(cycle) or cycle + 1 == MATCHES
        state["cycle"] = torch.tensor(0 if finished else cycle + 1)
        if finished:
            state["phase"] = torch.tensor(DONE if self._is_explained() else int(state["phase"]) + 1)
        return True

    def share_refined(self) -> float:
        done = int(self.state["phase"]) * CYCLES + int(self.state["cycle"])
        return min(1.0, done / (CYCLES + MATCHES))

    def _fresh(self, count: int, generator: torch.Generator) -> Tensor:
        prior = self.prior
        noise = torch.randn(count, len(prior.centre), generator=generator).to(prior.centre)
        codes = prior.nudged(prior.sorted[len(prior.sorted) // 2])
        return torch.where(prior.codes, codes, prior.centre + 0.3 * prior.spread * noise)

    def _search(self, cycle: int, generator: torch.Generator) -> bool:
        """Whether the rows now lie in the spaces."""
        search, rows, steps = self.search, self.state["rows"], self.steps
        contrast = cycle <= MIRRORED_CYCLES and len(search.rounds) > search.epoch > 1
        if not cycle:
            rows = search.descend(rows, 2 * steps, contrast)
        elif cycle <= MIRRORED_CYCLES:
            ways = (search.descend(x, steps, contrast) for x in (rows, search.mirrored(rows)))
            rows = search.better(*ways)
        else:
            rows = search.mirror_shares(rows)
            misfits = search.misfits(rows)
            lost = ((misfits > 3 * misfits.median()) & (misfits > LOST))[:, None]
            if lost.any() or cycle == MIRRORED_CYCLES + 1:
                fresh = torch.where(lost, self._fresh(len(rows), generator), rows)
                tried = search.descend(fresh, steps, False, cycle * steps)
                rows = search.better(tried, torch.where(lost, rows, tried))
            rows = self.prior.calibrated(search.polish(rows, steps, cycle))
            if self.prior.categories:
                rows = search.better(rows, self.prior.decoded(rows))
        if self.prior.codes.any() and cycle % 2 == 0:
            rows = search.choose_codes(rows)
        self.state["rows"] = rows
        self.state["span_misfit"] = search.misfits(rows).mean()
        return bool(self.state["span_misfit"] < 10 * EXACT)

    def _conclude_search(self) -> None:
        state, search = self.state, self.search
        if self.layers:
            either_sign = all(layer.centred for layer in self.layers)
            rows = self.prior.calibrated(search.polish(state["rows"], 2 * self.steps), either_sign)
            if self.prior.hides and search.misfits(rows).mean() < EXACT:
                for turn in (1, 2):
                    rows = search.rescaled(search.polish(rows, 2 * self.steps, turn))
                rows = self.prior.aligned(rows, self.prior.calibrated(rows))
            state["rows"], state["span_misfit"] = rows, search.misfits(rows).mean()
            state["labels"] = search.fit_labels(state["rows"], self.steps // 2 + 1)
        state["best_rows"], state["best_labels"] = state["rows"], state["labels"]
        state["misfit"] = torch.tensor(search.gradient_misfit(state["rows"], state["labels"]))

    def _match(self, cycle: int) -> bool:
        state, search, steps = self.state, self.search, 2 * self.steps
        rows, labels = search.match(state["rows"], state["labels"], steps, cycle * steps)
        state["rows"], state["labels"] = rows, labels
        misfit = search.gradient_misfit(rows, labels)
        if misfit < state["misfit"]:
            state |= {"best_rows": rows, "best_labels": labels, "misfit": torch.tensor(misfit)}
        return misfit < EXPLAINED / 10

    def _is_explained(self) -> bool:
        return bool(self.state["misfit"] < EXPLAINED)

    def recovery(self) -> Recovery:
        state, setting = self.state, self.setting
        rows = state.get("best_rows", state.get("rows"))
        if rows is None:
            rows = self.prior.centre.expand(setting.images, -1)
        images = self.prior.decoded(rows[: setting.images]).view(-1, *setting.shape)
        ordered = "unordered" not in state and int(state["seen"]) > setting.epoch_rounds > 1
        if "misfit" not in state:
            return Recovery(images, ordered)
        labels = None if setting.labels_given else state["best_labels"][: setting.images].argmax(1)
        metrics = {"gradient_misfit": float(state["misfit"]), "usable_layers": len(self.layers)}
        metrics["hidden_offsets"] = sum(client.hides_offset for client in self.prior.clients)
        return Recovery(images, ordered, labels, tuple(self._findings()), metrics)

    def _findings(self) -> list[str]:
        state, found = self.state, []
        if not self.layers:
            found.append(
                f"The algebra of solve does not apply: {self.obstacle}. It fell back on gradient "
                "matching, which is far weaker, so a low score is no sign of safety."
            )
        if self.prior.hides:
            found.append(
                "Batch norm hides the offsets of the columns, and their common scale. They are "
                "taken from the side knowledge."
            )
        if not self._is_explained():
            cause = "More inversion.steps or rounds, or a smaller batch, may do better"
            if "unordered" in state:
                cause = "The indices are hidden, so each batch was attacked by itself"
            elif "distorted" in state:
                cause = "The gradients are noisy or distorted, and more rounds may do better"
            found.append(
                f"The recovered samples do not explain the gradients (1 − cosine is "
                f"{float(state['misfit']):.2g}), so the score is only a lower bound. {cause}."
            )
        return found
