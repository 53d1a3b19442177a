"""When `solve` goes back one convolution, and for which workers."""

import math

import torch
from torch import Tensor, nn

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.inversions.regression import rounds_for_full_rank
from vfl_repro.leakage.inversions.solve.convolution.inputs import last_convolution
from vfl_repro.leakage.inversions.solve.convolution.own_gradients import OwnGradients, is_active
from vfl_repro.leakage.inversions.solve.pixels.feature_fit import Targets
from vfl_repro.leakage.inversions.solve.window import NOISY, Window
from vfl_repro.leakage.server import Observation, Setting

FEW = 1.2  # active features for each pixel, below which H may not fix an image
SPARE_EPOCHS = 8  # after the batches first determine each image's gradient, to average rounding


class EarlierMaps:
    """Once the window is closed, it watches the workers that have too few active features."""

    def __init__(self, setting: Setting, model: Federation, window: Window) -> None:
        self.setting, self.window = setting, window
        self.workers = [OwnGradients(setting, model, first) for first in window.layers]
        self.rounds = rounds_for_full_rank(setting) + SPARE_EPOCHS * setting.epoch_rounds
        self._sparse: list[int] | None = None

    def states(self) -> dict[str, State]:
        return {f"earlier{part}": one.state for part, one in enumerate(self.workers)}

    def watched(self) -> list[str]:
        return [self.workers[part].name for part in self._waiting()]

    def observe(self, observation: Observation) -> None:
        for part in self._waiting():
            self.workers[part].observe(observation, self.window.state["features"][part])

    def solve_next(self) -> bool:
        """Turn one worker's gradients into maps. False if none was left."""
        for one in self.workers:
            if "seen" in one.state:
                targets = one.inputs()
                one.state.clear()
                one.state.update({"values": targets.values, "known": targets.known})
                return True
        return False

    def found(self) -> Tensor:
        """(workers, images): whether the maps are known, and have more active values than H."""
        features = self.window.state["features"]
        found = torch.zeros_like(features[..., 0], dtype=torch.bool)
        for part, one in enumerate(self.workers):
            if "known" in one.state:
                active = is_active(one.state["values"]) & one.state["known"]
                found[part] = active.sum(1) > is_active(features[part]).sum(1)
        return found

    def targets(self, part: int, images: Tensor) -> Targets:
        state = self.workers[part].state
        return Targets(state["values"][images], state["known"][images])

    @staticmethod
    def layers_before(encoder: nn.Module) -> nn.Sequential:
        cut = last_convolution(encoder)
        assert cut is not None
        return cut.before

    def advice(self) -> str:
        """For images that exact features did not give."""
        if not self._sparse_parts():
            return "Raise inversion.steps."
        few = "Too few features are active to fix every pixel"
        obstacles = [self._obstacle(part) for part in self._sparse_parts()]
        if not any(obstacles) and self.found()[self._sparse_parts()].any():
            return f"{few}, so the last convolution's gradient was used too."
        needed = int(self.window.state["seen"]) + self.rounds
        why = max(obstacles) or f"that takes about {needed:,} rounds, and batches that differ"
        return f"{few}. The convolutions' gradients hold more, but were not used: {why}."

    def _obstacle(self, part: int) -> str:
        if "hidden" in self.window.state:
            return "the indices are hidden"
        if self.window.state["drift"] > 0:
            return "the model moves"
        if self.setting.epoch_rounds == 1:
            return "every batch is the same"
        return self.workers[part].obstacle

    def _sparse_parts(self) -> list[int]:
        state = self.window.state
        if not self.window.is_closed or state["noise"] > NOISY:
            return []
        if self._sparse is None:
            fewest = is_active(state["features"]).sum(2).double().quantile(0.1, dim=1)
            few = fewest < FEW * math.prod(self.setting.part_shape)
            reshapes = [not list(first.encoder.parameters()) for first in self.window.layers]
            self._sparse = [part for part in few.nonzero()[:, 0].tolist() if not reshapes[part]]
        return self._sparse

    def _waiting(self) -> list[int]:
        def is_waiting(part: int) -> bool:
            state = self.workers[part].state
            return "known" not in state and int(state.get("seen", 0)) < self.rounds

        return [n for n in self._sparse_parts() if not self._obstacle(n) and is_waiting(n)]
