"""Steps I and II of CAFE's NeurIPS form, as streaming least squares.

With S the rounds' batch memberships, the bias gradients are S·V / K, which gives V after a little
more than N rounds. The weight gradients are Vᵀ·H / K, which then gives H. Both average noise
away, and both assume that the model stands still.

A linear layer's gradient is Vᵀ·[H | 1] / K, so its rows span the batch's features.

An image's features are therefore the one vector that lies in the row space of every round that
held it. V drops out, and with it the labels, the workers' offsets and all later layers.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.server import Observation, Setting

SKETCH_EXTRA = 8
# Relative to the largest singular value, float32 rounding lies near 3e-8.
ROUNDING = 1.5e-7
# Squared sine of the angle that rounding alone puts between two rounds' copies of a vector.
SAME_VECTOR = 2e-8
SEPARATED = 1e-4


def factorise(gradient: Tensor, batch_size: int) -> tuple[Tensor, Tensor, float]:
    """Orthonormal bases of the columns (width, rank) and the rows (rank, features + 1), and noise.

    The noise is the singular value after the K-th, relative to the first.
    """
    sketch = _sketch(batch_size + SKETCH_EXTRA, len(gradient)).to(gradient)
    columns = torch.linalg.qr(gradient @ (sketch @ gradient).T).Q
    turn, rows, noise = _leading(columns.T @ gradient, batch_size)
    return columns @ turn, rows, noise


def row_space(gradient: Tensor, batch_size: int) -> tuple[Tensor, float]:
    """The rows and noise of `factorise` in a third of the time, from a gradient in float32."""
    sketch = _sketch(gradient.shape[1], batch_size + SKETCH_EXTRA).to(gradient)
    return _leading((torch.linalg.qr(gradient @ sketch).Q.T @ gradient).double(), batch_size)[1:]


def _leading(rows: Tensor, batch_size: int) -> tuple[Tensor, Tensor, float]:
    power, turn = torch.linalg.eigh(rows @ rows.T)
    values = power.flip(0).clamp(min=0).sqrt()
    turn = turn.flip(1)
    values = values / values[0].clamp(min=1e-300)
    noise = float(values[batch_size]) if len(values) > batch_size else 0.0
    turn = turn[:, : int((values[:batch_size] > ROUNDING).sum())]
    rows = turn.T @ rows
    return turn, orthonormalise(rows / rows.norm(dim=1, keepdim=True)), noise


@lru_cache(maxsize=4)
def _sketch(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def orthonormalise(rows: Tensor) -> Tensor:
    return whitener(rows) @ rows


def whitener(rows: Tensor) -> Tensor:
    """The matrix that makes `rows` orthonormal."""
    power, turn = torch.linalg.eigh(rows @ rows.T)
    return (turn / power.clamp(min=1e-14).sqrt()) @ turn.T


def gaps(anchor: Tensor, others: Sequence[Tensor]) -> Tensor:
    """(rounds, rank, rank): aᵀ·gap·a is the squared distance of a·anchor from that round's span."""
    identity = torch.eye(len(anchor)).to(anchor)
    result = anchor.new_empty(len(others), *identity.shape)
    for number, other in enumerate(others):
        cosines = anchor @ other.to(anchor).T
        result[number] = identity - cosines @ cosines.T
    return result


def intersect(anchor: Tensor, gap: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's coordinates in `anchor`, and whether they are exact.

    `held[n, t]` says whether round t of `gap` held the anchor's n-th image. A round counts for
    less the further the model has drifted, which shows in the vectors that it should share.
    """
    rank = len(anchor)
    ones = anchor[:, -1]
    shared = held.sum(0).clamp(1, rank)
    drift = torch.linalg.eigvalsh(gap).abs().cumsum(1).gather(1, shared[:, None] - 1)[:, 0] / shared
    weighted = torch.einsum("nt,tij->nij", held / (drift + SAME_VECTOR), gap)
    ridge = 2 * torch.eye(rank).to(anchor)
    rows = torch.linalg.solve(weighted + ridge, ones.expand(len(held), -1)[..., None])[..., 0]
    rows = rows / (rows @ ones)[:, None]

    summed = torch.einsum("nt,tij->nij", held.to(gap), gap)
    distance = torch.einsum("ni,nij,nj->n", rows, summed, rows) / rows.square().sum(1)
    alone = (torch.linalg.eigvalsh(summed)[:, 1:] > SEPARATED).all(1)
    return rows, (distance < SAME_VECTOR * held.sum(1)) & alone


def attendance(rows: Tensor, gap: Tensor) -> Tensor:
    """(rows, rounds): high where a round's span comes unusually near to that row's vector."""
    unit = rows / rows.norm(dim=1, keepdim=True)
    nearness = -torch.einsum("ni,tij,nj->nt", unit, gap, unit).clamp(min=SAME_VECTOR).log()
    nearness = nearness.nan_to_num()
    nearness = nearness - nearness.mean(0)
    return nearness - nearness.mean(1, keepdim=True)


OFFSET_ROUNDS = 8


def rounds_for_full_rank(setting: Setting) -> int:
    """An epoch's batches add up to the same vector every time, so one of them tells nothing new."""
    epochs = -(-setting.images // max(1, setting.epoch_rounds - 1))
    return (epochs + 1) * setting.epoch_rounds


def hidden_offsets(setting: Setting, device: torch.device) -> Tensor:
    """Projects on the offset for each worker that equal counts from each of them hide."""
    images = setting.images
    groups = setting.layout.groups
    group = torch.arange(images, device=device) // (images // groups)
    return ((group[:, None] == group).double() * groups - 1) / images


def regression_bytes(setting: Setting, layers: list[FirstLinear]) -> int:
    images = setting.images
    layer = layers[0].layer
    per_part = images + 3 * (layer.in_features + layer.out_features)
    return 8 * images * (4 * images + len(layers) * per_part)


class FeatureRegression:
    def __init__(self, setting: Setting, layers: list[FirstLinear]) -> None:
        self.setting = setting
        self.layers = layers
        self.state: State = {}

    def observe(self, observation: Observation) -> None:
        if observation.indices is None:
            return
        state = self.state
        batch = observation.indices
        size = self.setting.batch_size
        biases = torch.stack([observation.gradients[one.parameter_names[1]] for one in self.layers])
        biases = biases.double() * size
        images = self.setting.images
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
        state = self.state
        images = self.setting.images
        groups = self.setting.layout.groups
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
        state["v"] = v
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
