"""Steps I and II of CAFE's NeurIPS form, as streaming least squares.

With S the rounds' batch memberships, the bias gradients are S·V / K, which gives V after a little
more than N rounds. The weight gradients are Vᵀ·H / K, which then gives H. Both average noise
away, and both assume that the model stands still.
"""

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.inversions.row_spaces import factorise
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.server import Observation, Setting

OFFSET_ROUNDS = 8


def rounds_for_full_rank(setting: Setting) -> int:
    """An epoch's batches add up to the same vector every time, so one of them tells nothing new."""
    epochs = -(-setting.images // max(1, setting.epoch_rounds - 1))
    return (epochs + 1) * setting.epoch_rounds


def hidden_offsets(setting: Setting, device: torch.device) -> Tensor:
    """Projects on the offset for each worker that equal counts from each of them hide."""
    images, groups = setting.images, setting.layout.groups
    group = torch.arange(images, device=device) // (images // groups)
    return ((group[:, None] == group).double() * groups - 1) / images


def regression_bytes(setting: Setting, layers: list[FirstLinear]) -> int:
    images, layer = setting.images, layers[0].layer
    per_part = images + 3 * (layer.in_features + layer.out_features)
    return 8 * images * (4 * images + len(layers) * per_part)


class FeatureRegression:
    def __init__(self, setting: Setting, layers: list[FirstLinear]) -> None:
        self.setting, self.layers = setting, layers
        self.state: State = {}

    def observe(self, observation: Observation) -> None:
        if observation.indices is None:
            return
        state, batch, size = self.state, observation.indices, self.setting.batch_size
        biases = torch.stack([observation.gradients[one.parameter_names[1]] for one in self.layers])
        biases, images = biases.double() * size, self.setting.images
        if not state:
            state["together"] = biases.new_zeros(images, images)
            state["bias_sums"] = biases.new_zeros(len(biases), images, biases.shape[1])
            state["bias_power"] = biases.new_zeros(())
        state["together"][batch[:, None], batch] += 1
        state["bias_sums"][:, batch] += biases[:, None]
        state["bias_power"] += biases.square().sum()
        if self.setting.layout.groups > 1 and observation.round < OFFSET_ROUNDS:
            columns = factorise(self.layers[0].gradient(observation), size)[0]
            state[f"columns{observation.round}"] = columns
            state[f"batch{observation.round}"] = batch

        if "v" in state:
            for part, layer in enumerate(self.layers):
                v = state["v"][part, batch]
                weighted = state["trust"] * v
                state["normal"][part, batch[:, None], batch] += weighted @ v.T
                state["sums"][part].index_add_(
                    0, batch, (size * weighted) @ layer.gradient(observation)[:, :-1]
                )
        seen = observation.round + 1
        if seen % self.setting.epoch_rounds == 0 and seen > images - self.setting.layout.groups:
            self._fit_v()

    def features(self) -> Tensor | None:
        """H as (parts, N, features), or None while some image has not been seen since V was."""
        if "v" not in self.state:
            return None
        normal = self.state["normal"]
        weights = normal.diagonal(dim1=1, dim2=2)
        if not weights.sum(0).all():
            return None
        ridge = 1e-10 * weights + 1e-16 * weights.max()
        return torch.linalg.solve(normal + torch.diag_embed(ridge), self.state["sums"]).float()

    def misfit(self) -> float:
        """The share of the bias gradients' norm that one fixed V cannot explain."""
        return float(self.state.get("misfit", 0.0))

    def _fit_v(self) -> None:
        state, images, groups = self.state, self.setting.images, self.setting.layout.groups
        together = state["together"]
        group = torch.arange(images, device=together.device) // (images // groups)
        # This pins the hidden offsets at zero for now.
        hidden = hidden_offsets(self.setting, together.device)
        factor, failed = torch.linalg.cholesky_ex(together + hidden)
        if failed or factor.diagonal().min() < 1e-3:
            return
        inverse = torch.cholesky_inverse(factor)
        v = inverse @ state["bias_sums"]
        explained = (v * state["bias_sums"]).sum() / state["bias_power"].clamp(min=1e-300)
        state["misfit"] = (1 - explained).clamp(min=0).sqrt()
        if groups > 1:
            v = v + self._offsets(v[0])[group]
        if "v" not in state:
            state["normal"] = v.new_zeros(len(v), images, images)
            state["sums"] = v.new_zeros(len(v), images, self.layers[0].layer.in_features)
        # V is at its noisiest just after S reaches full rank.
        state["v"], state["trust"] = v, inverse.trace() ** -2

    def _offsets(self, v: Tensor) -> Tensor:
        """The offset per worker that puts each batch's rows of V in its gradient's column space."""
        identity, groups = torch.eye(v.shape[1]).to(v), self.setting.layout.groups
        normal, sums = 1e-12 * identity, v.new_zeros(groups, v.shape[1])
        for number in range(OFFSET_ROUNDS):
            if (columns := self.state.get(f"columns{number}")) is not None:
                outside = identity - columns @ columns.T
                means = v[self.state[f"batch{number}"]].view(groups, -1, v.shape[1]).mean(1)
                normal, sums = normal + outside, sums - means @ outside
        return torch.linalg.solve(normal, sums.T).T
