"""The baselines that match one batch's gradient at a time, and return its images in no order."""

import math
from abc import abstractmethod
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from vfl_repro.errors import require_int, require_number
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Diverged, Inversion, Recovery, require_finite
from vfl_repro.leakage.matching import (
    Distance,
    cosine_distance,
    gradient_distance,
    squared_distance,
    total_variation,
)
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.progress import progress
from vfl_repro.support.randomness import torch_stream


class SingleBatch(Inversion):
    """Attacks each batch of the first epoch once."""

    def default_rounds(self, setting: Setting) -> int:
        return setting.epoch_rounds

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, rounds)
        device = device_of(model)
        self.state["images"] = torch.full((setting.images, *setting.shape), 0.5, device=device)
        self.state["labels"] = torch.zeros(setting.images, dtype=torch.long, device=device)
        self.state["attacked"] = torch.tensor(0)

    def has_seen_enough(self) -> bool:
        return int(self.state["attacked"]) == self.setting.epoch_rounds

    def observe(self, observation: Observation) -> None:
        setting = self.setting
        slots = observation.indices
        if slots is None:
            first = observation.round * setting.batch_size
            slots = torch.arange(first, first + setting.batch_size) % setting.images
        generator = torch_stream(setting.seed, "start", observation.round)
        images, label_logits = self.invert(observation, generator)
        self.state["images"][slots] = images.detach().clamp(0, 1)
        self.state["labels"][slots] = label_logits.argmax(1)
        self.state["attacked"] += 1

    @abstractmethod
    def invert(self, observation: Observation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The batch's images and the logits of their labels."""

    def fakes(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        count = self.setting.batch_size
        device = device_of(self.model)
        images = torch.rand(count, *self.setting.shape, generator=generator)
        labels = torch.randn(count, self.setting.classes, generator=generator)
        return images.to(device).requires_grad_(), labels.to(device).requires_grad_()

    def mismatch(
        self, fakes: tuple[Tensor, Tensor], seen: Observation, distance: Distance
    ) -> Tensor:
        return gradient_distance(self.model, self.setting.layout, *fakes, seen, distance)

    def recovery(self) -> Recovery:
        state = self.state
        needed = self.setting.epoch_rounds
        findings = []
        if not self.has_seen_enough():
            findings.append(f"Too few rounds: it takes {needed:,} to attack every image once.")
        labels = None if self.setting.labels_given else state["labels"]
        metrics = {"restarts": int(state["restarts"])} if "restarts" in state else {}
        return Recovery(state["images"], False, labels, tuple(findings), dict(metrics))


class Dlg(SingleBatch):
    """Zhu, Liu and Han 2019: squared distance, lowered by L-BFGS.

    An attempt that ends without a close match is restarted, and the closest is kept.
    """

    MATCHED = 1e-5  # of the gradient's squared norm

    def __init__(self, steps: int = 1000, restarts: int = 2) -> None:
        self.steps = require_int("inversion.steps", steps, 1)
        self.restarts = require_int("inversion.restarts", restarts)

    def invert(self, observation: Observation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        power = sum(float(one.double().square().sum()) for one in observation.gradients.values())
        self.state.setdefault("restarts", torch.tensor(0))
        best = None
        lowest = math.inf
        for attempt in range(1 + self.restarts):
            self.state["restarts"] += attempt > 0
            fakes = self.fakes(generator)
            left = self._descend(fakes, observation, max(power, 1e-20))
            if left < lowest and fakes[0].isfinite().all():
                best = fakes
                lowest = left
            if lowest < self.MATCHED:
                break
        if best is None:
            raise Diverged("DLG diverged in every attempt. Raise inversion.restarts.")
        return best

    def _descend(
        self, fakes: tuple[Tensor, Tensor], observation: Observation, power: float
    ) -> float:
        """Leave `fakes` at the closest point found, and return its share of `power`."""
        spent = 0
        lowest = math.inf
        closest = fakes

        def objective() -> Tensor:
            nonlocal spent, lowest, closest
            # L-BFGS drops curvature pairs under a fixed threshold, so keep the objective large.
            value = self.mismatch(fakes, observation, squared_distance) / power * 1e6
            slopes = torch.autograd.grad(value, fakes, materialize_grads=True)
            for fake, slope in zip(fakes, slopes, strict=True):
                fake.grad = slope.contiguous()
            if not value.isfinite():
                raise FloatingPointError
            if (left := float(value.detach()) / 1e6) < lowest:
                lowest = left
                closest = (fakes[0].detach().clone(), fakes[1].detach().clone())
            spent += 1
            advance()
            return value.detach()

        with progress("Matching", self.steps) as advance, suppress(FloatingPointError):
            torch.optim.LBFGS(
                fakes, max_iter=self.steps, max_eval=self.steps, line_search_fn="strong_wolfe"
            ).step(objective)
            # ReLUs and pooling make the distance jump, which stalls a line search within about a
            # hundred evaluations. The paper's own L-BFGS has none, and steps over the jumps.
            plain = torch.optim.LBFGS(fakes)
            while spent < self.steps and lowest >= self.MATCHED:
                plain.param_groups[0]["max_iter"] = min(20, self.steps - spent)
                plain.step(objective)
        for fake, best in zip(fakes, closest, strict=True):
            fake.data.copy_(best.detach())
        return lowest


class InvertingGradients(SingleBatch):
    """Geiping et al. 2020: cosine distance plus total variation, lowered by Adam on the signs."""

    def __init__(self, steps: int = 1000, tv: float = 0.01, step_size: float = 0.03) -> None:
        self.steps = require_int("inversion.steps", steps, 1)
        self.tv = require_number("inversion.tv", tv)
        self.step_size = require_number("inversion.step_size", step_size, high=1.0, above=True)

    def invert(self, observation: Observation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        fakes = images, labels = self.fakes(generator)
        # Random labels tell a batch's fakes apart. A lone wrong one only wastes the early steps.
        if len(labels) == 1:
            labels.data.zero_()
        groups: list[dict[str, Any]] = [{"params": [images]}, {"params": [labels], "lr": 0.1}]
        optimizer = torch.optim.Adam(groups, self.step_size)
        drops = [self.steps * eighths // 8 for eighths in (3, 5, 7)]
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, drops, 0.1)
        with progress("Matching", self.steps) as advance:
            for _ in range(self.steps):
                value = self.mismatch(fakes, observation, cosine_distance)
                value = value + self.tv * total_variation(images).sum() / images.numel()
                require_finite(value, "Lower inversion.tv or learning_rate.")
                slopes = torch.autograd.grad(value, fakes, materialize_grads=True)
                images.grad = slopes[0].sign()
                labels.grad = slopes[1]
                optimizer.step()
                schedule.step()
                images.data.clamp_(0, 1)
                advance()
        return fakes
