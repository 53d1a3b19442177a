"""`solve` on images: features by linear algebra, then pixels by inverting the convolutions.

Why `solve` could not separate some images' features.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from vfl_repro.errors import UserError, require_int
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion, Recovery, State
from vfl_repro.leakage.network import device_of, first_linears
from vfl_repro.leakage.regression import FeatureRegression, regression_bytes, rounds_for_full_rank
from vfl_repro.leakage.server import Distortion, Observation, Setting
from vfl_repro.leakage.solve.convolution import EarlierMaps
from vfl_repro.leakage.solve.distorted import PatientFeatures
from vfl_repro.leakage.solve.feature_fit import Encoder, Targets
from vfl_repro.leakage.solve.pixels import Parts
from vfl_repro.leakage.solve.window import MOVING, NOISY, Window, window_rounds

PATIENT_RANKS = 2  # times the rounds that first determine V


def diagnose(window: Window, patient: PatientFeatures, seen: int) -> list[str]:
    """A sentence for each condition that failed, once the window is closed."""
    state = window.state
    setting = window.setting
    missing = int((~state["exact"].all(0)).sum())
    found = []
    if "unjoined" in state and setting.batch_size > 1:
        if state["seen"] == setting.epoch_rounds:
            found.append("Too few rounds: one epoch does not show which parts make up one image.")
        elif state["drift"] >= MOVING:
            found.append(
                "The parts were joined into images by a guess. A low score may hide true parts in "
                "the wrong images: look at the pictures."
            )
    if not missing:
        return found
    count = f"{missing:,} of {setting.images:,} images"
    if state["noise"] > NOISY:
        cause = "The gradients are noisy or distorted"
    elif state["narrowest"] < setting.batch_size:
        cause = (
            f"A batch is ill-conditioned: its gradient has rank {int(state['narrowest'])}, not "
            f"{setting.batch_size}, from too few active units or from identical parts"
        )
    elif "hidden" in state:
        cause = "The indices are hidden"
    elif window.rounds < window_rounds(setting):
        cause = f"Too few rounds ({window.rounds:,} of {window_rounds(setting):,})"
    elif state["drift"] >= MOVING:
        cause = f"The model moved by {float(state['drift']):.2%} between the rounds compared"
    else:
        cause = "A batch is ill-conditioned: its images' features are too few or too alike"
    if state["filled"]:
        found.append(f"{cause}, so the features of {count} come from regression.")
        return found + (_impatience(window, patient, seen) if state["noise"] > NOISY else [])
    found.append(f"{cause}, so the features of {count} are only estimates.")
    if window.needs_regression:
        needed = PATIENT_RANKS * rounds_for_full_rank(setting)
        if window.rounds < needed:
            found.append(
                f"Too few rounds to improve them by regression: it needs about {needed:,}."
            )
    elif state["noise"] > NOISY:
        found.append(
            "Only known indices, and batches that differ, let this attack average the distortion "
            "away. A low score is no proof of safety."
        )
    return found


def _impatience(window: Window, patient: PatientFeatures, seen: int) -> list[str]:
    """What a stronger attacker would still gain."""
    found = []
    if "unmodelled" in patient.state:
        found.append(
            "There are too many images to model this defence entry by entry, so it was taken for "
            "noise, which overstates its protection. Use fewer images."
        )
    if window.state["drift"] >= MOVING:
        found.append(
            "The regression assumes a model that stands still, and this one moved. Use "
            "learning_rate=0 to see what the defence alone is worth."
        )
    if "complete" not in patient.state:
        found.append(
            f"The score is that of {seen:,} rounds. A server that watches for longer recovers more."
        )
    return found


PATIENCE = 4  # times the rounds that first determine V
KEPT_ENCODERS = 16  # a moving model has one for each worker and batch


class ImageSolver(Inversion):
    """Separates a short window of rounds, and watches on only if that leaves something open."""

    def __init__(self, steps: int = 600) -> None:
        self.steps = require_int("inversion.steps", steps, 1, 10**6)

    def default_rounds(self, setting: Setting) -> int:
        return window_rounds(setting) + PATIENCE * rounds_for_full_rank(setting)

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        layers = first_linears(model)
        width, features = layers[0].layer.weight.shape
        if rounds < setting.epoch_rounds:
            raise UserError(
                f"Too few rounds: rounds={rounds} does not show every image once, which takes "
                f"{setting.epoch_rounds}. Use rounds={window_rounds(setting)} or more."
            )
        window = 4 * window_rounds(setting) * setting.batch_size * len(layers) * (features + width)
        weights = 4 * sum(p.numel() for layer in layers for p in layer.encoder.parameters())
        pixels = 16 * setting.images * math.prod(setting.shape)
        return window + regression_bytes(setting, layers) + weights * setting.epoch_rounds + pixels

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, rounds)
        self.layers = first_linears(model)
        self.device = device_of(model)
        self.window = Window(setting, model, self.layers, rounds)
        self.regression = FeatureRegression(setting, self.layers)
        self.patient = PatientFeatures(setting, self.layers)
        self.earlier = EarlierMaps(setting, model, self.window)
        self.parts = Parts(setting, self.steps, self.device, self._problem)
        self._encoders: dict[tuple[int, int], Encoder] = {}
        self.state["calls"] = torch.tensor(0)

    def states(self) -> dict[str, State]:
        helpers = {"window": self.window.state, "regression": self.regression.state}
        helpers |= {"patient": self.patient.state, "progress": self.parts.progress}
        return super().states() | helpers | self.earlier.states()

    def watched(self) -> Collection[str]:
        first = [name for layer in self.layers for name in layer.parameter_names]
        return [*first, *self.earlier.watched()]

    def observe(self, observation: Observation) -> None:
        self.state["seen"] = torch.tensor(observation.round + 1)
        # A regression that a released checkpoint has begun goes on.
        distortion: Distortion | None = None if self.regression.state else observation.distortion
        if distortion is None:
            self.regression.observe(observation)
        else:
            self.patient.observe(observation, distortion)
        self.earlier.observe(observation)
        self.window.observe(observation)

    def has_seen_enough(self) -> bool:
        if "adopted" in self.state or self.state["calls"] > 0:  # the latter in released checkpoints
            return True
        if not self.window.is_closed or self.earlier.watched():
            return False
        if not self.window.needs_regression or "complete" in self.patient.state:
            return True
        # Without noise, more rounds add nothing once the regression is determined.
        determined = 1.25 * rounds_for_full_rank(self.setting) + 5 * self.setting.epoch_rounds
        clean = bool(self.window.state["noise"] <= NOISY) and not self.patient.state
        return clean and int(self.state.get("seen", 0)) >= determined

    def refine(self) -> bool:
        if "adopted" not in self.state:
            self._adopt_estimates()
            self.state["adopted"] = torch.tensor(True)
        if self.earlier.solve_next():
            return True
        encoders = torch.where(self.earlier.found(), -1, self.window.state["version"])
        return self.parts.refine(encoders, self.state["calls"])

    def share_refined(self) -> float:
        return self.parts.share_done()

    def _adopt_estimates(self) -> None:
        if self.window.needs_regression:
            if (estimate := self.patient.estimate()) is not None:
                self.window.fill_gaps(*estimate)
            elif (features := self.regression.features()) is not None:
                self.window.fill_gaps(features)
        self.regression.state.clear()
        self.patient.forget()

    def _problem(self, part: int, version: int, images: Tensor) -> tuple[Encoder, Targets]:
        """Version -1 stands for the layers before the last convolution."""
        state = self.window.state
        if version < 0:
            targets = self.earlier.targets(part, images)
        else:
            values = state["features"][part, images]
            known = state["known"][part, images] if "known" in state else values.isfinite()
            targets = Targets(values, known)
        if (part, version) not in self._encoders:
            if len(self._encoders) >= KEPT_ENCODERS:
                self._encoders.clear()
            layers = self.window.encoder(part, max(version, 0))
            layers = self.earlier.layers_before(layers) if version < 0 else layers
            self._encoders[part, version] = Encoder(layers, self.setting.part_shape, self.device)
        return self._encoders[part, version], targets

    def recovery(self) -> Recovery:
        images = self.parts.images()
        if not self.window.is_closed:
            return Recovery(images, ordered=True)
        solved = self.window.state["exact"].all(0)
        confirmed = self.parts.progress["confirmed"].view(len(self.layers), -1).all(0)
        findings = diagnose(self.window, self.patient, int(self.state.get("seen", 0)))
        if loose := int((solved & ~confirmed).sum()):
            findings.append(
                f"For {loose:,} of {self.setting.images:,} images the features are exact, but no "
                f"8-bit image was found that gives them. {self.earlier.advice()}"
            )
        metrics = {
            "separated_share": float(solved.double().mean()),
            "confirmed_share": float(confirmed.double().mean()),
        }
        return Recovery(images, self.window.is_ordered, None, tuple(findings), metrics)
