"""`solve` on images: features by linear algebra, then pixels by inverting the convolutions."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from vfl_repro.errors import UserError, require_int
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import Inversion, Recovery, State, require_finite
from vfl_repro.leakage.inversions.regression import (
    FeatureRegression,
    regression_bytes,
    rounds_for_full_rank,
)
from vfl_repro.leakage.inversions.solve import diagnosis
from vfl_repro.leakage.inversions.solve.feature_fit import Encoder, FeatureFit
from vfl_repro.leakage.inversions.solve.preimage import STEPS_PER_PASS, descend, initial_progress
from vfl_repro.leakage.inversions.solve.window import Window, window_rounds
from vfl_repro.leakage.network import device_of, first_linears
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.randomness import torch_stream

CHUNK_PIXELS = 25_600
CHUNKS_PER_CALL = 12


class ImageSolver(Inversion):
    """Separates a short window of rounds. If that leaves gaps, it waits for the regression."""

    def __init__(self, steps: int = 600) -> None:
        self.passes = math.ceil(require_int("inversion.steps", steps, 1, 10**6) / STEPS_PER_PASS)

    def default_rounds(self, setting: Setting) -> int:
        regression = rounds_for_full_rank(setting) + 5 * setting.epoch_rounds
        return max(window_rounds(setting), regression)

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        layers = first_linears(model)
        width, features = layers[0].layer.weight.shape
        if setting.batch_size > width:
            raise UserError(
                f"The batch is wider than the layer: batch_size={setting.batch_size}, but the "
                f"first linear layer has {width} units, so its gradient cannot hold that many "
                f"images. Use a batch_size of at most {width}, or another inversion."
            )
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
        self.layers, self.device = first_linears(model), device_of(model)
        self.window = Window(setting, self.layers, rounds)
        self.regression = FeatureRegression(setting, self.layers)
        count = len(self.layers) * setting.images
        fresh = initial_progress(count, setting.part_shape, torch_stream(setting.seed, "start"))
        self.progress = {name: value.to(self.device) for name, value in fresh.items()}
        self.state["calls"] = torch.tensor(0)

    def states(self) -> dict[str, State]:
        helpers = {"window": self.window.state, "regression": self.regression.state}
        return super().states() | helpers | {"progress": self.progress}

    def watched(self) -> Collection[str]:
        return [name for layer in self.layers for name in layer.parameter_names]

    def observe(self, observation: Observation) -> None:
        self.regression.observe(observation)
        self.window.observe(observation)

    def has_seen_enough(self) -> bool:
        return self.window.is_closed and not self.window.needs_regression

    def refine(self) -> bool:
        if self.regression.state:
            self._adopt_regression()
        progress = self.progress
        waiting = ~progress["done"] & (progress["passes"] < self.passes)
        if not waiting.any():
            return False
        # All parts take a pass before any takes its next, so rough images of everyone come first.
        due = waiting & (progress["passes"] == progress["passes"][waiting].min())
        for chunk in self._chunks(due)[:CHUNKS_PER_CALL]:
            self._descend(chunk)
        return True

    def share_refined(self) -> float:
        progress = self.progress
        return float(torch.where(progress["done"], 1.0, progress["passes"] / self.passes).mean())

    def _adopt_regression(self) -> None:
        features = self.regression.features() if self.window.needs_regression else None
        if features is not None:
            self.window.fill_gaps(features)
        self.regression.state.clear()

    def _chunks(self, due: Tensor) -> list[Tensor]:
        """Runs of parts that share a worker and the weights that their features were made with."""
        numbers = due.nonzero()[:, 0]
        owners = numbers // self.setting.images
        keys = self.window.state["version"].flatten()[numbers] * len(self.layers) + owners
        size = max(1, CHUNK_PIXELS // math.prod(self.setting.part_shape[1:]))
        groups = (numbers[keys == key] for key in keys.unique())
        return [chunk for group in groups for chunk in group.chunk(-(-len(group) // size))]

    def _descend(self, chunk: Tensor) -> None:
        state, first = self.window.state, int(chunk[0])
        owner, version = first // self.setting.images, int(state["version"].flatten()[first])
        layers = self.window.encoder(owner, version)
        encoder = Encoder(layers, self.setting.part_shape, self.device)
        fit = FeatureFit(encoder, state["features"].flatten(0, 1)[chunk])
        generator = torch_stream(self.setting.seed, "descend", int(self.state["calls"]))
        before = {name: value[chunk] for name, value in self.progress.items()}
        after = descend(fit, before, generator)
        require_finite(after["pixels"], "Lower learning_rate, or the defence's noise.")
        for name, value in after.items():
            self.progress[name][chunk] = value
        self.state["calls"] += 1

    def recovery(self) -> Recovery:
        setting, progress = self.setting, self.progress
        parts = progress["pixels"].view(len(self.layers), setting.images, *setting.part_shape)
        images = setting.layout.join(parts)
        if not self.window.is_closed:
            return Recovery(images, ordered=True)
        solved = self.window.state["exact"].all(0)
        confirmed = progress["confirmed"].view(len(self.layers), -1).all(0)
        findings = diagnosis.findings(self.window)
        if loose := int((solved & ~confirmed).sum()):
            findings.append(
                f"For {loose:,} of {setting.images:,} images the features are exact, but no 8-bit "
                "image was found that gives them. Raise inversion.steps, unless the model is "
                "trained: then too few features may be active to fix every pixel."
            )
        metrics = {
            "separated_share": float(solved.double().mean()),
            "confirmed_share": float(confirmed.double().mean()),
        }
        return Recovery(images, self.window.is_ordered, None, tuple(findings), metrics)
