"""Every worker's part of every image, and whose turn it is to descend."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State, require_finite
from vfl_repro.leakage.inversions.solve.pixels.feature_fit import Encoder, Targets
from vfl_repro.leakage.inversions.solve.pixels.preimage import (
    STEPS_PER_PASS,
    best_pixels,
    descend,
    initial_progress,
)
from vfl_repro.leakage.server import Setting
from vfl_repro.support.randomness import torch_stream

CHUNK_PIXELS = 12_800
CHUNKS_PER_CALL = 24

# From a worker, the number of its encoder, and some images.
Problem = Callable[[int, int, Tensor], tuple[Encoder, Targets]]


class Parts:
    def __init__(
        self, setting: Setting, steps: int, device: torch.device, problem: Problem
    ) -> None:
        self.setting, self.problem = setting, problem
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
