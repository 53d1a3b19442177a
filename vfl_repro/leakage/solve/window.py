"""The first few epochs' gradients, kept as row spaces, and the features that they give."""

import copy
import math

import torch
from torch import Tensor, nn

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.regression import factorise, row_space
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.leakage.solve.separation import LaterLayers, separate
from vfl_repro.leakage.solve.unmixing import Anchor
from vfl_repro.support.randomness import torch_stream

MAX_EPOCHS = 24
NOISY = 1e-5  # a gradient whose singular values after the K-th exceed this is not exact
MISPLACED = 3e-3  # relative distance from the regression's row
MOVING = 1e-4  # relative change of the first linear layer over the window


def window_rounds(setting: Setting) -> int:
    """Enough epochs that, in 99 runs of 100, no two images always share a batch."""
    images = setting.images
    together = setting.batch_size / setting.images
    if together == 1:
        return 1
    epochs = math.ceil(math.log(100 * images**2 / 2) / -math.log(together))
    return min(epochs, MAX_EPOCHS) * setting.epoch_rounds


class Window:
    """After `close`, `state` has, per part and image: `features`, whether they are `exact`, and
    the `version` of the encoder that made them."""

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
    def needs_regression(self) -> bool:
        """Whether there are gaps that the regression could fill better."""
        state = self.state
        if state["exact"].all() or "hidden" in state or self.setting.epoch_rounds == 1:
            return False
        return bool(state["noise"] > NOISY or state["drift"] < MOVING)

    def observe(self, observation: Observation) -> None:
        if self.is_closed:
            return
        state = self.state
        number = observation.round
        weight = self.layers[0].layer.weight.detach()
        if number == 0:
            state |= {"first_weight": weight.clone(), "noise": torch.tensor(0.0)}
            state["versions"] = torch.zeros(self.setting.epoch_rounds, dtype=torch.long)
            state["narrowest"] = torch.tensor(self.setting.batch_size)
        state["drift"] = (weight - state["first_weight"]).norm() / weight.norm()
        state["seen"] = torch.tensor(number + 1)
        if observation.indices is None:
            state["hidden"] = torch.tensor(True)
        else:
            state[f"round/{number}/batch"] = observation.indices
        for part, layer in enumerate(self.layers):
            gradient = layer.gradient(observation)
            size = self.setting.batch_size
            # Only the first epoch's rows become features. The others merely tell them apart.
            anchors = number < self.setting.epoch_rounds
            rows, noise = (
                factorise(gradient, size)[1:] if anchors else row_space(gradient.float(), size)
            )
            state[f"round/{number}/{part}"] = rows.float()
            state["noise"] = state["noise"].clamp(min=noise)
            if anchors:
                state["narrowest"] = state["narrowest"].clamp(max=len(rows))
                state[f"round/{number}/{part}/loadings"] = gradient @ rows.T
                state[f"round/{number}/{part}/outputs"] = layer.parameters() @ rows.T
        if number < self.setting.epoch_rounds:
            state["versions"][number] = self._keep_encoders()
            if len(self.layers) > 1:
                state |= {f"round/{number}/later/{k}": v.clone() for k, v in self._later().items()}
        if number + 1 == min(self.rounds, window_rounds(self.setting)):
            self.close()

    def close(self) -> None:
        """Separate each batch of the first epoch."""
        state = self.state
        setting = self.setting
        parts = range(len(self.layers))
        like = state["first_weight"]
        size = setting.batch_size
        features = like.new_zeros(len(parts), setting.images, like.shape[1])
        exact = like.new_zeros(features.shape[:2], dtype=torch.bool)
        version = torch.zeros_like(exact, dtype=torch.long)
        later = range(setting.epoch_rounds, int(state["seen"]))
        # Backwards, because the epoch's last batch may repeat images of the others.
        for number in reversed(range(setting.epoch_rounds)):
            batch = state.get(f"round/{number}/batch")
            held = None
            if batch is None:
                batch = torch.arange(number * size, (number + 1) * size) % setting.images
            else:
                held = batch.new_zeros((size, len(later)), dtype=torch.bool)
                for column, other in enumerate(later):
                    held[:, column] = torch.isin(batch, state[f"round/{other}/batch"])
            found = separate(
                [self._anchor(f"round/{number}/{part}") for part in parts],
                [[state[f"round/{other}/{part}"] for other in later] for part in parts],
                held,
                size,
                bool(state["noise"] <= NOISY),
                bool(state["drift"] == 0),
                torch_stream(setting.seed, "separate", number),
                self._later_layers(number),
            )
            features[:, batch] = found.features
            exact[:, batch] = found.exact
            if not found.ordered:
                state["unordered"] = torch.tensor(True)
            if not found.joined:
                state["unjoined"] = torch.tensor(True)
            version[:, batch] = int(state["versions"][number])
        for name in [name for name in state if name.startswith("round/")]:
            del state[name]
        state |= {"features": features, "exact": exact, "version": version}
        state["filled"] = torch.tensor(False)

    def _later(self) -> State:
        """The parameters after the first linear layers."""
        early = [one for first in self.layers for one in (first.encoder, first.layer)]
        skipped = {id(parameter) for one in early for parameter in one.parameters()}
        named = self.model.named_parameters()
        return {name: one.detach() for name, one in named if id(one) not in skipped}

    def _later_layers(self, number: int) -> LaterLayers | None:
        prefix = f"round/{number}/later/"
        kept = {k.removeprefix(prefix): v for k, v in self.state.items() if k.startswith(prefix)}
        return LaterLayers(self.model, self.layers, kept, self.setting.part_shape) if kept else None

    def _anchor(self, key: str) -> Anchor:
        state = self.state
        return Anchor(state[key].double(), state[f"{key}/loadings"], state[f"{key}/outputs"])

    def fill_gaps(self, features: Tensor, known: Tensor | None = None) -> None:
        """Take the features that are not exact from an estimate for today's model."""
        state = self.state
        if state["noise"] <= NOISY and state["drift"] == 0:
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

    def _keep_encoders(self) -> int:
        """Store the encoders if they have changed, and return their version."""
        now = {
            f"{part}/{name}": value.detach()
            for part, layer in enumerate(self.layers)
            for name, value in layer.encoder.named_parameters()
        }
        state = self.state
        last = int(self.state.get("last_version", -1))
        if last < 0 or not all(state[f"encoder/{last}/{k}"].equal(v) for k, v in now.items()):
            last += 1
            state |= {f"encoder/{last}/{name}": value.clone() for name, value in now.items()}
            state["last_version"] = torch.tensor(last)
        return last
