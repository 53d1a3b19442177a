"""The first few epochs' gradients, kept as row spaces, and the features that they give."""

import copy
import math

import torch
from torch import Tensor, nn

from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.inversions.row_spaces import factorise
from vfl_repro.leakage.inversions.solve.separation import separate
from vfl_repro.leakage.inversions.solve.unmixing import Anchor
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.randomness import torch_stream

MAX_EPOCHS = 24
NOISY = 1e-5  # a gradient whose singular values after the K-th exceed this is not exact
MOVING = 1e-4  # relative change of the first linear layer over the window


def window_rounds(setting: Setting) -> int:
    """Enough epochs that, in 99 runs of 100, no two images always share a batch."""
    images, together = setting.images, setting.batch_size / setting.images
    if together == 1:
        return 1
    epochs = math.ceil(math.log(100 * images**2 / 2) / -math.log(together))
    return min(epochs, MAX_EPOCHS) * setting.epoch_rounds


class Window:
    """After `close`, `state` has, per part and image: `features`, whether they are `exact`, and
    the `version` of the encoder that made them."""

    def __init__(self, setting: Setting, layers: list[FirstLinear], rounds: int) -> None:
        self.setting, self.layers, self.rounds = setting, layers, rounds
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
        state, number = self.state, observation.round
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
            _, rows, noise = factorise(gradient, self.setting.batch_size)
            state[f"round/{number}/{part}"] = rows.float()
            state["noise"] = state["noise"].clamp(min=noise)
            if number < self.setting.epoch_rounds:
                state["narrowest"] = state["narrowest"].clamp(max=len(rows))
                state[f"round/{number}/{part}/loadings"] = gradient @ rows.T
                state[f"round/{number}/{part}/outputs"] = layer.parameters() @ rows.T
        if number < self.setting.epoch_rounds:
            state["versions"][number] = self._keep_encoders()
        if number + 1 == min(self.rounds, window_rounds(self.setting)):
            self.close()

    def close(self) -> None:
        """Separate each batch of the first epoch."""
        state, setting, parts = self.state, self.setting, range(len(self.layers))
        like, size = state["first_weight"], setting.batch_size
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
            )
            features[:, batch], exact[:, batch] = found.features, found.exact
            if not found.ordered:
                state["unordered"] = torch.tensor(True)
            version[:, batch] = int(state["versions"][number])
        for name in [name for name in state if name.startswith("round/")]:
            del state[name]
        state |= {"features": features, "exact": exact, "version": version}
        state["filled"] = torch.tensor(False)

    def _anchor(self, key: str) -> Anchor:
        state = self.state
        return Anchor(state[key].double(), state[f"{key}/loadings"], state[f"{key}/outputs"])

    def fill_gaps(self, features: Tensor) -> None:
        """Take the features that are not exact from an estimate for today's model."""
        gaps = ~self.state["exact"]
        self.state["features"][gaps] = features[gaps]
        self.state["version"][gaps] = self._keep_encoders()
        self.state["filled"] = torch.tensor(True)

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
        state, last = self.state, int(self.state.get("last_version", -1))
        if last < 0 or not all(state[f"encoder/{last}/{k}"].equal(v) for k, v in now.items()):
            last += 1
            state |= {f"encoder/{last}/{name}": value.clone() for name, value in now.items()}
            state["last_version"] = torch.tensor(last)
        return last
