"""Linear algebra on the gradient of a bottom's first linear layer, which is Vᵀ·[H | 1] / K.

H has the layer's input for each image, V the loss's gradient at its output, and K is the batch
size. One round's gradient factorises into the spans of its batch's rows of V and H. Many rounds
give V and H themselves, by regression.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.server import Observation, Setting

SKETCH_EXTRA = 8  # random directions beyond the batch size
# Relative to the largest singular value, float32 rounding lies near 3e-8.
ROUNDING = 1.5e-7
OFFSET_ROUNDS = 8  # whose column spaces fix the workers' offsets


class Factors(NamedTuple):
    """Orthonormal bases of a gradient's `columns` (width, rank) and `rows` (rank, features + 1).

    `noise` is the singular value after the K-th, relative to the first.
    """

    columns: Tensor
    rows: Tensor
    noise: float


def factorise(gradient: Tensor, batch_size: int) -> Factors:
    """By a randomised singular value decomposition."""
    sketch = _sketch(batch_size + SKETCH_EXTRA, len(gradient)).to(gradient)
    basis = torch.linalg.qr(gradient @ (sketch @ gradient).T).Q
    turn, rows, noise = _leading(basis.T @ gradient, batch_size)
    return Factors(basis @ turn, rows, noise)


def row_space(gradient: Tensor, batch_size: int) -> tuple[Tensor, float]:
    """The rows and noise of `factorise` in a third of the time, from a gradient in float32."""
    sketch = _sketch(gradient.shape[1], batch_size + SKETCH_EXTRA).to(gradient)
    basis = torch.linalg.qr(gradient @ sketch).Q
    _, rows, noise = _leading((basis.T @ gradient).double(), batch_size)
    return rows, noise


def whitener(rows: Tensor) -> Tensor:
    """The matrix that makes `rows` orthonormal."""
    power, turn = torch.linalg.eigh(rows @ rows.T)
    return (turn / power.clamp(min=1e-14).sqrt()) @ turn.T


def _leading(matrix: Tensor, batch_size: int) -> Factors:
    """Of a matrix with few rows: at most K singular vectors, and none that is only rounding."""
    power, turn = torch.linalg.eigh(matrix @ matrix.T)
    values = power.flip(0).clamp(min=0).sqrt()
    values = values / values[0].clamp(min=1e-300)
    noise = float(values[batch_size]) if len(values) > batch_size else 0.0
    rank = int((values[:batch_size] > ROUNDING).sum())
    columns = turn.flip(1)[:, :rank]
    rows = columns.T @ matrix
    rows = rows / rows.norm(dim=1, keepdim=True)
    return Factors(columns, whitener(rows) @ rows, noise)


@lru_cache(maxsize=4)
def _sketch(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def rounds_for_full_rank(setting: Setting) -> int:
    """The rounds after which the batches determine an unknown for each image.

    An epoch's batches add up to the same vector every time, so one of them tells nothing new.
    """
    epochs = math.ceil(setting.images / max(1, setting.epoch_rounds - 1))
    return (epochs + 1) * setting.epoch_rounds


def hidden_offsets(setting: Setting, device: torch.device) -> Tensor:
    """Projects on the offset for each worker that equal counts from each of them hide."""
    group = _group_of_each_image(setting, device)
    same_group = (group[:, None] == group).double()
    return (same_group * setting.layout.groups - 1) / setting.images


def _group_of_each_image(setting: Setting, device: torch.device) -> Tensor:
    return torch.arange(setting.images, device=device) // (setting.images // setting.layout.groups)


def regression_bytes(setting: Setting, layers: list[FirstLinear]) -> int:
    """The memory that a `FeatureRegression` needs."""
    images = setting.images
    layer = layers[0].layer
    per_part = images + 3 * (layer.in_features + layer.out_features)
    return 8 * images * (4 * images + len(layers) * per_part)


class FeatureRegression:
    """Steps I and II of CAFE's NeurIPS form, as streaming least squares.

    With S the rounds' batch memberships, the bias gradients are S·V / K, which gives V after a
    little more than N rounds. The weight gradients are Vᵀ·H / K, which then gives H. Both average
    noise away, and both assume that the model stands still.
    """

    def __init__(self, setting: Setting, layers: list[FirstLinear]) -> None:
        self.setting = setting
        self.layers = layers
        self.state: State = {}

    def observe(self, observation: Observation) -> None:
        batch = observation.indices
        if batch is None:
            return
        setting = self.setting
        self._add_biases(observation, batch)
        if setting.layout.groups > 1 and observation.round < OFFSET_ROUNDS:
            factors = factorise(self.layers[0].gradient(observation), setting.batch_size)
            self.state[f"columns{observation.round}"] = factors.columns
            self.state[f"batch{observation.round}"] = batch
        if "v" in self.state:
            self._add_weights(observation, batch)
        seen = observation.round + 1
        if seen % setting.epoch_rounds == 0 and seen > setting.images - setting.layout.groups:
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

    def _add_biases(self, observation: Observation, batch: Tensor) -> None:
        """To the normal equations of V."""
        state = self.state
        images = self.setting.images
        sent = [observation.gradients[f"{first.name}.bias"] for first in self.layers]
        biases = torch.stack(sent).double() * self.setting.batch_size
        if not state:
            state["together"] = biases.new_zeros(images, images)
            state["bias_sums"] = biases.new_zeros(len(biases), images, biases.shape[1])
            state["bias_power"] = biases.new_zeros(())
        state["together"][batch[:, None], batch] += 1
        state["bias_sums"][:, batch] += biases[:, None]
        state["bias_power"] += biases.square().sum()

    def _add_weights(self, observation: Observation, batch: Tensor) -> None:
        """To the normal equations of H."""
        state = self.state
        for part, first in enumerate(self.layers):
            v = state["v"][part, batch]
            weighted = state["trust"] * v
            state["normal"][part, batch[:, None], batch] += weighted @ v.T
            moments = (self.setting.batch_size * weighted) @ first.gradient(observation)[:, :-1]
            state["sums"][part].index_add_(0, batch, moments)

    def _fit_v(self) -> None:
        state = self.state
        setting = self.setting
        together = state["together"]
        # This pins the hidden offsets at zero for now.
        hidden = hidden_offsets(setting, together.device)
        factor, failed = torch.linalg.cholesky_ex(together + hidden)
        if failed or factor.diagonal().min() < 1e-3:
            return
        inverse = torch.cholesky_inverse(factor)
        v = inverse @ state["bias_sums"]
        explained = (v * state["bias_sums"]).sum() / state["bias_power"].clamp(min=1e-300)
        state["misfit"] = (1 - explained).clamp(min=0).sqrt()
        if setting.layout.groups > 1:
            v = v + self._offsets(v[0])[_group_of_each_image(setting, v.device)]
        if "v" not in state:
            state["normal"] = v.new_zeros(len(v), setting.images, setting.images)
            state["sums"] = v.new_zeros(len(v), setting.images, self.layers[0].layer.in_features)
        state["v"] = v
        # V is at its noisiest just after S reaches full rank.
        state["trust"] = inverse.trace() ** -2

    def _offsets(self, v: Tensor) -> Tensor:
        """The offset per worker that puts each batch's rows of V in its gradient's column space."""
        identity = torch.eye(v.shape[1]).to(v)
        groups = self.setting.layout.groups
        normal = 1e-12 * identity
        sums = v.new_zeros(groups, v.shape[1])
        for number in range(OFFSET_ROUNDS):
            if (columns := self.state.get(f"columns{number}")) is not None:
                outside = identity - columns @ columns.T
                means = v[self.state[f"batch{number}"]].view(groups, -1, v.shape[1]).mean(1)
                normal = normal + outside
                sums = sums - means @ outside
        return torch.linalg.solve(normal, sums.T).T
