"""`solve` on images: features by linear algebra, then pixels by inverting the convolutions.

A `Window` of early rounds gives most features exactly, and regression over later rounds fills its
gaps. Where the features are too few, `EarlierMaps` go back one convolution. `Parts` then descend
to the pixels. The findings say which condition failed.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion, Recovery, State
from vfl_repro.leakage.network import device_of, first_linears
from vfl_repro.leakage.regression import FeatureRegression, regression_bytes, rounds_for_full_rank
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.leakage.solve.convolution import EarlierMaps
from vfl_repro.leakage.solve.distorted import DistortedFeatures
from vfl_repro.leakage.solve.feature_fit import Encoder, Targets
from vfl_repro.leakage.solve.pixels import Parts
from vfl_repro.leakage.solve.window import Window, window_rounds

# In multiples of the rounds that first determine V.
DEFAULT_WATCH = 4
USEFUL_WATCH = 2
KEPT_ENCODERS = 16  # a moving model has one for each worker and batch
BEFORE_CONVOLUTION = -1  # as an encoder's version: the layers before its last convolution


class ImageSolver(Inversion):
    """Separates a short window of rounds, and watches on only if that leaves something open."""

    def __init__(self, steps: int = 600) -> None:
        self.steps = steps

    def default_rounds(self, setting: Setting) -> int:
        return window_rounds(setting) + DEFAULT_WATCH * rounds_for_full_rank(setting)

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        layers = first_linears(model)
        width, features = layers[0].layer.weight.shape
        if rounds < setting.epoch_rounds:
            raise UserError(
                f"Too few rounds: rounds={rounds} does not show every image once, which takes "
                f"{setting.epoch_rounds}. Use rounds={window_rounds(setting)} or more."
            )
        window = 4 * window_rounds(setting) * setting.batch_size * len(layers) * (features + width)
        encoders = nn.ModuleList(first.encoder for first in layers)
        weights = 4 * sum(parameter.numel() for parameter in encoders.parameters())
        pixels = 16 * setting.images * math.prod(setting.shape)
        return window + regression_bytes(setting, layers) + weights * setting.epoch_rounds + pixels

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, rounds)
        self.layers = first_linears(model)
        self.device = device_of(model)
        self.window = Window(setting, model, self.layers, rounds)
        self.regression = FeatureRegression(setting, self.layers)
        self.distorted = DistortedFeatures(setting, self.layers)
        self.earlier = EarlierMaps(setting, model, self.window)
        self.parts = Parts(setting, self.steps, self.device, self._problem)
        self._encoders: dict[tuple[int, int], Encoder] = {}
        self.state["seen"] = torch.tensor(0)

    def states(self) -> dict[str, State]:
        helpers = {
            "window": self.window.state,
            "regression": self.regression.state,
            "distorted": self.distorted.state,
        }
        return super().states() | helpers | self.earlier.states() | self.parts.states()

    def watched(self) -> Collection[str]:
        names = [name for first in self.layers for name in first.parameter_names]
        return names + self.earlier.watched()

    def observe(self, observation: Observation) -> None:
        self.state["seen"] = torch.tensor(observation.round + 1)
        if observation.distortion is None:
            self.regression.observe(observation)
        else:
            self.distorted.observe(observation, observation.distortion)
        self.earlier.observe(observation)
        self.window.observe(observation)

    def has_seen_enough(self) -> bool:
        if "adopted" in self.state:
            return True
        if not self.window.is_closed or self.earlier.watched():
            return False
        if not self.window.needs_regression or "complete" in self.distorted.state:
            return True
        if self.window.is_noisy or self.distorted.state:
            return False
        # Without noise, more rounds add nothing once the regression is determined.
        determined = 1.25 * rounds_for_full_rank(self.setting) + 5 * self.setting.epoch_rounds
        return int(self.state["seen"]) >= determined

    def refine(self) -> bool:
        if "adopted" not in self.state:
            self._adopt_estimates()
            self.state["adopted"] = torch.tensor(True)
        if self.earlier.solve_next():
            return True
        versions = self.window.state["version"]
        return self.parts.refine(torch.where(self.earlier.found(), BEFORE_CONVOLUTION, versions))

    def share_refined(self) -> float:
        return self.parts.share_done()

    def recovery(self) -> Recovery:
        images = self.parts.images()
        if not self.window.is_closed:
            return Recovery(images, ordered=True)
        separated = self.window.state["exact"].all(0)
        confirmed = self.parts.progress["confirmed"].view(len(self.layers), -1).all(0)
        findings = _joining_findings(self.window)
        findings += _separation_findings(self.window, self.distorted, int(self.state["seen"]))
        if loose := int((separated & ~confirmed).sum()):
            findings.append(
                f"For {loose:,} of {self.setting.images:,} images the features are exact, but no "
                f"8-bit image was found that gives them. {self.earlier.advice()}"
            )
        metrics = {
            "separated_share": float(separated.double().mean()),
            "confirmed_share": float(confirmed.double().mean()),
        }
        return Recovery(images, self.window.is_ordered, findings=tuple(findings), metrics=metrics)

    def _adopt_estimates(self) -> None:
        """Fill the window's gaps from whichever regression ran, and free their memory."""
        if self.window.needs_regression:
            if (estimate := self.distorted.estimate()) is not None:
                self.window.fill_gaps(estimate.values, estimate.known)
            elif (features := self.regression.features()) is not None:
                self.window.fill_gaps(features)
        self.regression.state.clear()
        self.distorted.forget()

    def _problem(self, part: int, version: int, images: Tensor) -> tuple[Encoder, Targets]:
        """An encoder of one worker, and what it should give for these images."""
        state = self.window.state
        if version == BEFORE_CONVOLUTION:
            targets = self.earlier.targets(part, images)
        else:
            values = state["features"][part, images]
            known = state["known"][part, images] if "known" in state else values.isfinite()
            targets = Targets(values, known)
        return self._encoder(part, version), targets

    def _encoder(self, part: int, version: int) -> Encoder:
        if (part, version) not in self._encoders:
            if len(self._encoders) >= KEPT_ENCODERS:
                self._encoders.clear()
            if version == BEFORE_CONVOLUTION:
                layers = self.earlier.layers_before(self.window.encoder(part, version=0))
            else:
                layers = self.window.encoder(part, version)
            self._encoders[part, version] = Encoder(layers, self.setting.part_shape, self.device)
        return self._encoders[part, version]


def _joining_findings(window: Window) -> list[str]:
    """Whether the workers' parts may have gone to the wrong images."""
    if "unjoined" not in window.state or window.setting.batch_size == 1:
        return []
    if window.state["seen"] == window.setting.epoch_rounds:
        return ["Too few rounds: one epoch does not show which parts make up one image."]
    if window.has_moved:
        return [
            "The parts were joined into images by a guess. A low score may hide true parts in "
            "the wrong images: look at the pictures."
        ]
    return []


def _separation_findings(window: Window, distorted: DistortedFeatures, seen: int) -> list[str]:
    """Why some images' features are not exact, and what would improve them."""
    setting = window.setting
    missing = int((~window.state["exact"].all(0)).sum())
    if not missing:
        return []
    affected = f"{_cause(window)}, so the features of {missing:,} of {setting.images:,} images"
    if window.state["filled"]:
        findings = [f"{affected} come from regression."]
        if window.is_noisy:
            findings += _left_to_gain(window, distorted, seen)
        return findings
    findings = [f"{affected} are only estimates."]
    if window.needs_regression:
        needed = USEFUL_WATCH * rounds_for_full_rank(setting)
        if window.rounds < needed:
            findings.append(
                f"Too few rounds to improve them by regression: it needs about {needed:,}."
            )
    elif window.is_noisy:
        findings.append(
            "Only known indices, and batches that differ, let this attack average the distortion "
            "away. A low score is no proof of safety."
        )
    return findings


def _cause(window: Window) -> str:
    state = window.state
    setting = window.setting
    if window.is_noisy:
        return "The gradients are noisy or distorted"
    if state["narrowest"] < setting.batch_size:
        return (
            f"A batch is ill-conditioned: its gradient has rank {int(state['narrowest'])}, not "
            f"{setting.batch_size}, from too few active units or from identical parts"
        )
    if "hidden" in state:
        return "The indices are hidden"
    if window.rounds < window_rounds(setting):
        return f"Too few rounds ({window.rounds:,} of {window_rounds(setting):,})"
    if window.has_moved:
        return f"The model moved by {float(state['drift']):.2%} between the rounds compared"
    return "A batch is ill-conditioned: its images' features are too few or too alike"


def _left_to_gain(window: Window, distorted: DistortedFeatures, seen: int) -> list[str]:
    """What a stronger attacker would still gain against the defence."""
    findings = []
    if "unmodelled" in distorted.state:
        findings.append(
            "There are too many images to model this defence entry by entry, so it was taken for "
            "noise, which overstates its protection. Use fewer images."
        )
    if window.has_moved:
        findings.append(
            "The regression assumes a model that stands still, and this one moved. Use "
            "learning_rate=0 to see what the defence alone is worth."
        )
    if "complete" not in distorted.state:
        findings.append(
            f"The score is that of {seen:,} rounds. A server that watches for longer recovers more."
        )
    return findings
