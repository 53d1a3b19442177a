"""Each image's own gradient of the last convolution, from the batches of a model that stands still.

Training leaves fewer active features than pixels, so H no longer fixes an image. The maps one
convolution earlier still do.
"""

import torch
from torch import Tensor

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.inversions.regression import hidden_offsets
from vfl_repro.leakage.inversions.solve.convolution.inputs import (
    MOST_POSITIONS,
    InputSolver,
    last_convolution,
)
from vfl_repro.leakage.inversions.solve.patience.least_squares import MOST_BYTES, Systems
from vfl_repro.leakage.inversions.solve.pixels.feature_fit import Targets, made_up_images
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.server import Observation, Setting

ZERO = 1e-4  # of an image's largest feature


def is_active(features: Tensor) -> Tensor:
    return features.abs() > ZERO * features.abs().amax(-1, keepdim=True)


class OwnGradients:
    """For one worker. `obstacle` is empty, or says why its gradient cannot be used."""

    def __init__(self, setting: Setting, model: Federation, first: FirstLinear) -> None:
        self.setting, self.first, self.cut = setting, first, last_convolution(first.encoder)
        self.state: State = {}
        self.obstacle = ""
        if self.cut is None:
            self.obstacle = "the bottom does not end in a convolution, a ReLU and a max-pooling"
            return
        weight = self.cut.layer.weight
        self.name = next(name for name, one in model.named_parameters() if one is weight)
        with torch.no_grad():
            self.guess = self.cut.before(made_up_images(setting.part_shape, weight.device)[:1])[0]
        if self.guess[0].numel() > MOST_POSITIONS:
            self.obstacle = f"its last convolution reads more than {MOST_POSITIONS:,} positions"
        elif 8 * setting.images * weight.numel() * setting.layout.parts > MOST_BYTES:
            self.obstacle = "there are too many images to hold a gradient for each"

    def observe(self, observation: Observation, features: Tensor) -> None:
        """`features` is H, for all images."""
        state, batch = self.state, observation.indices
        assert batch is not None
        assert self.cut is not None
        weight = self.cut.layer.weight
        if not state:
            state["active"] = is_active(features).view(len(features), len(weight), -1)
            state["live"] = state["active"].any(2).any(0)
            state["v"] = features.new_zeros(len(features), self.first.layer.out_features)
            state["seen"] = torch.tensor(0)
        if int(state["seen"]) < 2 * self.setting.epoch_rounds:
            rows = torch.nn.functional.pad(features[batch].double(), (0, 1), value=1)
            state["v"][batch] = (self.first.gradient(observation) @ rows.pinverse()).T.float()
        state["seen"] += 1
        sent = observation.gradients[self.name][state["live"]].view(1, -1)
        self._systems().add(batch, sent.new_ones(len(batch), 1), sent, sent.new_ones(1, 1))

    def inputs(self) -> Targets:
        """The maps that entered the convolution, as far as they are found."""
        state, setting = self.state, self.setting
        assert self.cut is not None
        weight = self.cut.layer.weight
        hidden = hidden_offsets(setting, weight.device)
        own, open_shares = self._systems().solve(1e-12, hidden)
        if open_shares[:, 0].max() > 1e-6:
            nothing = self.guess.new_zeros(setting.images, self.guess.numel())
            return Targets(nothing, nothing.bool())
        gradients = own.float().view(setting.images, -1, weight.shape[1], weight[0, 0].numel())
        slopes = state["v"] @ self.first.layer.weight.detach()
        active = state["active"][:, state["live"]]
        slopes = slopes.view(state["active"].shape)[:, state["live"]] * active
        if setting.layout.groups > 1:
            _remove_offsets(gradients, slopes, setting.layout.groups)
        solver = InputSolver(self.cut, *self.guess.shape[1:])
        guess = self.guess.flatten(1)
        solved = [solver.solve(*one, guess) for one in zip(gradients, slopes, strict=True)]
        values = torch.stack([one.maps.flatten() for one in solved])
        known = torch.stack([one.known.expand_as(guess).flatten() for one in solved])
        return Targets(values, known)

    def _systems(self) -> Systems:
        return Systems(self.state, "own", self.setting.images)


def _remove_offsets(gradients: Tensor, slopes: Tensor, groups: int) -> None:
    """A worker's hidden offset shows in a channel that one of its images leaves silent.

    Channels in which none does are dropped.
    """
    for own, own_slopes in zip(gradients.chunk(groups), slopes.chunk(groups), strict=True):
        silent = ~own_slopes.any(2)
        shares = silent / silent.sum(0).clamp(min=1)
        own -= torch.einsum("nc,ncik->cik", shares, own)
        own_slopes *= silent.any(0)[:, None]
