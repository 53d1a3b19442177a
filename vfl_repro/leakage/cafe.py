"""inversion=cafe (Jin et al. 2021): one fake image per index, refined whenever a batch holds it."""

import math
from collections.abc import Collection
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion, Recovery, State, require_finite
from vfl_repro.leakage.matching import DISTANCES, gradient_distance, total_variation
from vfl_repro.leakage.network import device_of, first_linears
from vfl_repro.leakage.regression import FeatureRegression, regression_bytes, rounds_for_full_rank
from vfl_repro.leakage.server import Observation, Setting, batch_in_order
from vfl_repro.leakage.settings import CafeSettings
from vfl_repro.support.randomness import torch_stream

DEFAULT_EPOCHS = 90  # after H is known
MOMENTUM = 0.9
LABEL_STEP = 0.05
FINAL_SHARE = 0.003  # of the step size and of β, which both fade once H is due
INEXACT = 0.01  # the regression's misfit above which a finding says so


class Cafe(CafeSettings, Inversion):
    """Lowers distance(gradients) + β·TV·[TV ≥ ξ] + γ·‖H − Ĥ‖² by normalised gradient steps.

    The last two terms are summed over the batch, so the distance is scaled to a sum too.

    Args:
        beta: The weight of the total variation, TV.
        xi: The total variation per pixel and channel below which an image is not penalised.
        gamma: The weight of the distance to the recovered features H.
        distance: Between gradients: "squared" or "cosine".
        step_size: The root mean square of a step, in pixel values from 0 to 1.
        gate: "image" compares each image with `xi`. "batch", as in the authors' code, compares
            the batch's mean with `batch_xi`.
        batch_xi: The threshold of `gate="batch"`.
    """

    notes = (
        "CAFE's V and H come from exact least squares, where the paper takes gradient steps, and "
        "gradient matching waits for them. "
        "Its weights, momentum and step schedule are ours: none are published for CIFAR.",
    )

    def default_rounds(self, setting: Setting) -> int:
        return rounds_for_full_rank(setting) + DEFAULT_EPOCHS * setting.epoch_rounds

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        features = regression_bytes(setting, first_linears(model)) if self.gamma else 0
        return features + 12 * setting.images * math.prod(setting.shape)

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, rounds)
        self.layers = first_linears(model) if self.gamma else []
        self.regression = FeatureRegression(setting, self.layers)
        generator = torch_stream(setting.seed, "start")
        count = setting.images
        fakes = {
            "images": torch.rand(count, *setting.shape, generator=generator),
            "labels": torch.zeros(count, setting.classes),
        }
        self.state["seen"] = torch.tensor(0)
        for name, fake in fakes.items():
            self.state[name] = fake.to(device_of(model))
            self.state[f"{name}_velocity"] = torch.zeros_like(self.state[name])

    def states(self) -> dict[str, State]:
        return super().states() | {"regression": self.regression.state}

    def watched(self) -> Collection[str] | None:
        if self._is_waiting():
            return [name for layer in self.layers for name in layer.parameter_names]
        return None

    def _is_waiting(self) -> bool:
        """Whether H is still to come. Until then gradient matching costs much and gains little."""
        due = rounds_for_full_rank(self.setting) + 2 * self.setting.epoch_rounds
        expected = bool(self.regression.state) and self.setting.epoch_rounds > 1
        return (
            expected
            and "features" not in self.state
            and int(self.state["seen"]) < due < self.rounds
        )

    def observe(self, observation: Observation) -> None:
        state = self.state
        batch = observation.indices
        if batch is None:
            batch = batch_in_order(self.setting, observation.round)
            state["hidden"] = torch.tensor(True)
        waiting = self._is_waiting()
        if self.layers:
            self._update_features(observation)
        state["seen"] += 1

        images = state["images"][batch].requires_grad_()
        labels = state["labels"][batch].requires_grad_()
        objective = self._prior(images, observation.round)
        if not waiting:
            objective = objective + self._mismatch(images, labels, batch, observation)
        require_finite(objective, "Lower inversion.beta, inversion.gamma or learning_rate.")
        image_slope, label_slope = torch.autograd.grad(
            objective, [images, labels], materialize_grads=True
        )

        size = self.step_size * self._fade(observation.round)
        moved = images.detach() - size * self._step("images", batch, image_slope)
        state["images"][batch] = moved.clamp(0, 1)
        state["labels"][batch] -= LABEL_STEP * self._step("labels", batch, label_slope)

    def _prior(self, images: Tensor, number: int) -> Tensor:
        variation = total_variation(images)
        if self.gate == "batch":
            rough = (variation.mean() >= self.batch_xi * images[0].numel()).expand(len(images))
        else:
            rough = variation >= self.xi * images[0].numel()
        return self.beta * self._fade(number) * variation[rough].sum()

    def _mismatch(
        self, images: Tensor, labels: Tensor, batch: Tensor, observation: Observation
    ) -> Tensor:
        features: list[Tensor] = []

        def keep_features(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            features.append(inputs[0])

        with ExitStack() as hooks:
            for first in self.layers:
                hooks.enter_context(first.layer.register_forward_pre_hook(keep_features))
            distance = gradient_distance(
                self.model,
                self.setting.layout,
                images,
                labels,
                observation=observation,
                distance=DISTANCES[self.distance],
            )
        total = len(images) ** 2 * distance
        if "features" in self.state:
            misses = torch.stack(features) - self.state["features"][:, batch]
            total = total + self.gamma * misses.square().sum()
        return total

    def _update_features(self, observation: Observation) -> None:
        self.regression.observe(observation)
        due = (observation.round + 1) % self.setting.epoch_rounds == 0
        if due and (features := self.regression.features()) is not None:
            self.state["features"] = features

    def _step(self, name: str, batch: Tensor, slope: Tensor) -> Tensor:
        """Nesterov momentum on each sample's gradient, normalised to a root mean square of 1."""
        size = slope.square().flatten(1).mean(1).sqrt().clamp(min=1e-20)
        slope = (slope.flatten(1) / size[:, None]).view(slope.shape)
        velocity = MOMENTUM * self.state[f"{name}_velocity"][batch] + slope
        self.state[f"{name}_velocity"][batch] = velocity
        return slope + MOMENTUM * velocity

    def _fade(self, number: int) -> float:
        """Falls from 1 to `FINAL_SHARE` over the rounds after H is due."""
        first = min(rounds_for_full_rank(self.setting), self.rounds // 2)
        elapsed = max(0, number - first) / (self.rounds - first)
        return FINAL_SHARE**elapsed

    def recovery(self) -> Recovery:
        state = self.state
        findings = []
        if "hidden" in state:
            findings.append("The indices are hidden, so CAFE cannot tell which fakes to refine.")
        elif self.layers and "features" not in state:
            needed = rounds_for_full_rank(self.setting) + self.setting.epoch_rounds
            findings.append(
                f"H was not recovered, so the γ term was never used. That takes about {needed:,} "
                "rounds, a batch smaller than the dataset, and gradients that are not zero."
            )
        elif self.regression.misfit() > INEXACT:
            findings.append(
                f"H is inexact: one V leaves {self.regression.misfit():.0%} of the bias gradients "
                "unexplained, because the model moves or the gradients are distorted."
            )
        labels = None if self.setting.labels_given else state["labels"].argmax(1)
        return Recovery(state["images"], "hidden" not in state, labels, tuple(findings))
