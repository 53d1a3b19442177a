"""The baselines that match one batch's gradient at a time, and return its images in no order."""

import math
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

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
from vfl_repro.leakage.server import Observation, Setting, batch_in_order
from vfl_repro.leakage.settings import DlgSettings, InvertingGradientsSettings
from vfl_repro.support.progress import progress
from vfl_repro.support.randomness import torch_stream

MATCHED = 1e-5  # the share of the gradient's squared norm at which DLG stops
# L-BFGS drops curvature pairs under a fixed threshold, so DLG's objective is kept large.
OBJECTIVE_SCALE = 1e6
LABEL_STEP = 0.1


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
        slots = observation.indices
        if slots is None:
            slots = batch_in_order(self.setting, observation.round)
        generator = torch_stream(self.setting.seed, "start", observation.round)
        images, label_logits = self.invert(observation, generator)
        self.state["images"][slots] = images.detach().clamp(0, 1)
        self.state["labels"][slots] = label_logits.argmax(1)
        self.state["attacked"] += 1

    @abstractmethod
    def invert(self, observation: Observation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The batch's images and the logits of their labels."""

    def fakes(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Random images and label logits to start from."""
        count = self.setting.batch_size
        device = device_of(self.model)
        images = torch.rand(count, *self.setting.shape, generator=generator)
        labels = torch.randn(count, self.setting.classes, generator=generator)
        return images.to(device).requires_grad_(), labels.to(device).requires_grad_()

    def mismatch(
        self, fakes: tuple[Tensor, Tensor], seen: Observation, distance: Distance
    ) -> Tensor:
        images, labels = fakes
        return gradient_distance(
            self.model, self.setting.layout, images, labels, observation=seen, distance=distance
        )

    def recovery(self) -> Recovery:
        state = self.state
        needed = self.setting.epoch_rounds
        findings = []
        if not self.has_seen_enough():
            findings.append(f"Too few rounds: it takes {needed:,} to attack every image once.")
        labels = None if self.setting.labels_given else state["labels"]
        return Recovery(state["images"], ordered=False, labels=labels, findings=tuple(findings))


class Dlg(DlgSettings, SingleBatch):
    """Zhu, Liu and Han 2019: squared distance, lowered by L-BFGS.

    Args:
        steps: How often an attempt may evaluate the distance.
        restarts: Further attempts on a batch that has no close match. The closest is kept.
    """

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, rounds)
        self.state["restarts"] = torch.tensor(0)

    def invert(self, observation: Observation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        gradients = observation.gradients.values()
        power = sum(float(gradient.double().square().sum()) for gradient in gradients)
        best = None
        lowest = math.inf
        for attempt in range(1 + self.restarts):
            if attempt > 0:
                self.state["restarts"] += 1
            images, labels = self.fakes(generator)
            left = self._descend((images, labels), observation, max(power, 1e-20))
            if left < lowest and images.isfinite().all():
                best = (images, labels)
                lowest = left
            if lowest < MATCHED:
                break
        if best is None:
            raise Diverged("DLG diverged in every attempt. Raise inversion.restarts.")
        return best

    def recovery(self) -> Recovery:
        return replace(super().recovery(), metrics={"restarts": int(self.state["restarts"])})

    def _descend(
        self, fakes: tuple[Tensor, Tensor], observation: Observation, power: float
    ) -> float:
        """Leave `fakes` at the closest point found, and return its share of `power`."""
        spent = 0
        lowest = math.inf
        closest = fakes

        def objective() -> Tensor:
            nonlocal spent, lowest, closest
            value = self.mismatch(fakes, observation, squared_distance) / power * OBJECTIVE_SCALE
            slopes = torch.autograd.grad(value, fakes, materialize_grads=True)
            for fake, slope in zip(fakes, slopes, strict=True):
                fake.grad = slope.contiguous()
            if not value.isfinite():
                raise FloatingPointError
            left = float(value.detach()) / OBJECTIVE_SCALE
            if left < lowest:
                lowest = left
                closest = (fakes[0].detach().clone(), fakes[1].detach().clone())
            spent += 1
            advance()
            return value.detach()

        with progress("Matching", self.steps) as advance, suppress(FloatingPointError):
            searching = torch.optim.LBFGS(
                fakes, max_iter=self.steps, max_eval=self.steps, line_search_fn="strong_wolfe"
            )
            searching.step(objective)
            # ReLUs and pooling make the distance jump, which stalls a line search within about a
            # hundred evaluations. The paper's own L-BFGS has none, and steps over the jumps.
            plain = torch.optim.LBFGS(fakes)
            while spent < self.steps and lowest >= MATCHED:
                plain.param_groups[0]["max_iter"] = min(20, self.steps - spent)
                plain.step(objective)
        for fake, best in zip(fakes, closest, strict=True):
            fake.data.copy_(best.detach())
        return lowest


class InvertingGradients(InvertingGradientsSettings, SingleBatch):
    """Geiping et al. 2020: cosine distance plus total variation, lowered by Adam on the signs.

    Args:
        steps: Adam's steps on each batch.
        tv: The weight of the mean total variation.
        step_size: Adam's first step size, which drops tenfold three times.
    """

    def invert(self, observation: Observation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        fakes = self.fakes(generator)
        images, labels = fakes
        # Random labels tell a batch's fakes apart. A lone wrong one only wastes the early steps.
        if len(labels) == 1:
            labels.data.zero_()
        groups: list[dict[str, Any]] = [
            {"params": [images]},
            {"params": [labels], "lr": LABEL_STEP},
        ]
        optimizer = torch.optim.Adam(groups, self.step_size)
        drops = [self.steps * eighths // 8 for eighths in (3, 5, 7)]
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, drops, gamma=0.1)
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
