"""The first few epochs' gradients, kept as row spaces, and the features that they give."""

import copy
import math

import torch
from torch import Tensor, nn

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.regression import factorise, row_space
from vfl_repro.leakage.server import Observation, Setting, batch_in_order
from vfl_repro.leakage.solve.separation import LaterLayers, Separated, separate
from vfl_repro.leakage.solve.unmixing import Anchor
from vfl_repro.support.randomness import torch_stream

MAX_EPOCHS = 24
NOISY = 1e-5  # a gradient whose singular values after the K-th exceed this is not exact
MISPLACED = 3e-3  # relative distance from the regression's row
MOVING = 1e-4  # relative change of the first linear layer over the window


def window_rounds(setting: Setting) -> int:
    """Enough epochs that, in 99 runs of 100, no two images always share a batch."""
    together = setting.batch_size / setting.images  # two images' chance of it in one epoch
    if together == 1:
        return 1
    pairs = setting.images**2 / 2
    epochs = math.ceil(math.log(100 * pairs) / -math.log(together))
    return min(epochs, MAX_EPOCHS) * setting.epoch_rounds


class Window:
    """Keeps the row spaces of the first rounds, and closes by separating the first epoch's batches.

    `state` then has, for each part and image: its `features`, whether they are `exact`, and the
    `version` of the encoder that made them. It also has the gradients' `noise`, the model's
    `drift`, and the lowest rank of a gradient, `narrowest`.
    """

    def __init__(
        self, setting: Setting, model: Federation, layers: list[FirstLinear], rounds: int
    ) -> None:
        self.setting = setting
        self.model = model
        self.layers = layers
        self.rounds = rounds
        self.state: State = {}

    @property
    def is_closed(self) -> bool:
        return "features" in self.state

    @property
    def is_ordered(self) -> bool:
        return "unordered" not in self.state

    @property
    def is_noisy(self) -> bool:
        return bool(self.state["noise"] > NOISY)

    @property
    def is_still(self) -> bool:
        """Whether the model has not changed at all."""
        return bool(self.state["drift"] == 0)

    @property
    def has_moved(self) -> bool:
        """Whether the model has changed enough to mislead a regression."""
        return bool(self.state["drift"] >= MOVING)

    @property
    def needs_regression(self) -> bool:
        """Whether there are gaps that the regression could fill better."""
        state = self.state
        if state["exact"].all() or "hidden" in state or self.setting.epoch_rounds == 1:
            return False
        return self.is_noisy or not self.has_moved

    def observe(self, observation: Observation) -> None:
        if self.is_closed:
            return
        state = self.state
        number = observation.round
        weight = self.layers[0].layer.weight.detach()
        if number == 0:
            state["first_weight"] = weight.clone()
            state["noise"] = torch.tensor(0.0)
            state["versions"] = torch.zeros(self.setting.epoch_rounds, dtype=torch.long)
            state["narrowest"] = torch.tensor(self.setting.batch_size)
        state["drift"] = (weight - state["first_weight"]).norm() / weight.norm().clamp(min=1e-30)
        state["seen"] = torch.tensor(number + 1)
        if observation.indices is None:
            state["hidden"] = torch.tensor(True)
        else:
            state[f"round/{number}/batch"] = observation.indices
        # Only the first epoch's rows become features. The others merely tell them apart.
        if number < self.setting.epoch_rounds:
            self._keep_anchors(observation)
        else:
            self._keep_row_spaces(observation)
        if number + 1 == min(self.rounds, window_rounds(self.setting)):
            self._close()

    def fill_gaps(self, features: Tensor, known: Tensor | None = None) -> None:
        """Take the features that are not exact from an estimate for today's model."""
        state = self.state
        if self.is_still and not self.is_noisy:
            # Among nearly equal parts, an exact row can have gone to the wrong image.
            misses = (state["features"] - features).norm(dim=2)
            state["exact"] &= misses <= MISPLACED * features.norm(dim=2)
            state.pop("unordered", None)
        gaps = ~state["exact"]
        if known is not None:
            gaps &= known.any(2)
            state["known"] = known | ~gaps[..., None]
        state["features"][gaps] = features[gaps]
        state["version"][gaps] = self._keep_encoders()
        state["filled"] = torch.tensor(True)

    def encoder(self, part: int, version: int) -> nn.Sequential:
        """A frozen copy of a worker's encoder as it was."""
        encoder = copy.deepcopy(self.layers[part].encoder).requires_grad_(False)
        for name, parameter in encoder.named_parameters():
            parameter.copy_(self.state[f"encoder/{version}/{part}/{name}"])
        return encoder

    def _keep_anchors(self, observation: Observation) -> None:
        """All that it takes to separate this round's batch, whatever the model does later."""
        state = self.state
        prefix = f"round/{observation.round}"
        for part, first in enumerate(self.layers):
            gradient = first.gradient(observation)
            _, rows, noise = factorise(gradient, self.setting.batch_size)
            state[f"{prefix}/{part}"] = rows.float()
            state[f"{prefix}/{part}/loadings"] = gradient @ rows.T
            state[f"{prefix}/{part}/outputs"] = first.parameters() @ rows.T
            state["noise"] = state["noise"].clamp(min=noise)
            state["narrowest"] = state["narrowest"].clamp(max=len(rows))
        state["versions"][observation.round] = self._keep_encoders()
        if len(self.layers) > 1:
            for name, parameter in self._later_parameters().items():
                state[f"{prefix}/later/{name}"] = parameter.clone()

    def _keep_row_spaces(self, observation: Observation) -> None:
        for part, first in enumerate(self.layers):
            rows, noise = row_space(first.gradient(observation).float(), self.setting.batch_size)
            self.state[f"round/{observation.round}/{part}"] = rows.float()
            self.state["noise"] = self.state["noise"].clamp(min=noise)

    def _keep_encoders(self) -> int:
        """Store the encoders if they have changed, and return their version."""
        state = self.state
        current = {
            f"{part}/{name}": value.detach()
            for part, first in enumerate(self.layers)
            for name, value in first.encoder.named_parameters()
        }
        last = int(state.get("last_version", -1))
        if last >= 0 and all(
            state[f"encoder/{last}/{name}"].equal(value) for name, value in current.items()
        ):
            return last
        version = last + 1
        for name, value in current.items():
            state[f"encoder/{version}/{name}"] = value.clone()
        state["last_version"] = torch.tensor(version)
        return version

    def _later_parameters(self) -> State:
        """Those after the first linear layers."""
        early = [module for first in self.layers for module in (first.encoder, first.layer)]
        skipped = {id(parameter) for module in early for parameter in module.parameters()}
        named = self.model.named_parameters()
        return {name: value.detach() for name, value in named if id(value) not in skipped}

    def _close(self) -> None:
        state = self.state
        setting = self.setting
        weight = state["first_weight"]
        features = weight.new_zeros(len(self.layers), setting.images, weight.shape[1])
        exact = weight.new_zeros(features.shape[:2], dtype=torch.bool)
        version = torch.zeros_like(exact, dtype=torch.long)
        # Backwards, because the epoch's last batch may repeat images of the others.
        for number in reversed(range(setting.epoch_rounds)):
            batch = state.get(f"round/{number}/batch", batch_in_order(setting, number))
            found = self._separate(number)
            features[:, batch] = found.features
            exact[:, batch] = found.exact
            version[:, batch] = int(state["versions"][number])
            if not found.ordered:
                state["unordered"] = torch.tensor(True)
            if not found.joined:
                state["unjoined"] = torch.tensor(True)
        for name in [name for name in state if name.startswith("round/")]:
            del state[name]
        state.update(features=features, exact=exact, version=version, filled=torch.tensor(False))

    def _separate(self, number: int) -> Separated:
        """One batch of the first epoch."""
        state = self.state
        parts = range(len(self.layers))
        later = range(self.setting.epoch_rounds, int(state["seen"]))
        return separate(
            anchors=[self._anchor(f"round/{number}/{part}") for part in parts],
            later=[[state[f"round/{other}/{part}"] for other in later] for part in parts],
            held=self._held(number, later),
            batch_size=self.setting.batch_size,
            clean=not self.is_noisy,
            still=self.is_still,
            generator=torch_stream(self.setting.seed, "separate", number),
            later_layers=self._later_layers(number),
        )

    def _anchor(self, key: str) -> Anchor:
        state = self.state
        return Anchor(state[key].double(), state[f"{key}/loadings"], state[f"{key}/outputs"])

    def _held(self, number: int, later: range) -> Tensor | None:
        """(K, later rounds): which of them held each image of this one. None without indices."""
        batch = self.state.get(f"round/{number}/batch")
        if batch is None:
            return None
        held = batch.new_zeros((len(batch), len(later)), dtype=torch.bool)
        for column, other in enumerate(later):
            held[:, column] = torch.isin(batch, self.state[f"round/{other}/batch"])
        return held

    def _later_layers(self, number: int) -> LaterLayers | None:
        prefix = f"round/{number}/later/"
        kept = {
            name.removeprefix(prefix): value
            for name, value in self.state.items()
            if name.startswith(prefix)
        }
        return LaterLayers(self.model, self.layers, kept, self.setting.part_shape) if kept else None
