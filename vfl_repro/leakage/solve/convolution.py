"""Going back one convolution, where the features H are too few to fix an image.

Training leaves fewer active features than pixels, but the maps that enter the last convolution
still fix them. While the model stands still, the batches give each image's own gradient of that
convolution, and that gradient is solved for the maps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.network import FirstLinear, is_plain_convolution
from vfl_repro.leakage.regression import hidden_offsets, rounds_for_full_rank
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.leakage.solve.distorted import MOST_BYTES, Systems
from vfl_repro.leakage.solve.feature_fit import Targets, made_up_images
from vfl_repro.leakage.solve.window import Window

FEW = 1.2  # active features for each pixel, below which H may not fix an image
ZERO = 1e-4  # of an image's largest feature
SPARE_EPOCHS = 8  # after the batches first determine each image's gradient, to average rounding
MOST_POSITIONS = 1024  # that the convolution may read
STEPS = 12  # of the alternation between the pooling's choices and the maps
MOST_RIDGE = 1e-3
# Shares of the gradient's norm that are left unexplained.
EXACT = 1e-5
USABLE = 0.1


@dataclass(frozen=True)
class LastConvolution:
    """An encoder as `before`, then `layer`, then a ReLU and a max-pooling of size `pool`."""

    before: nn.Sequential
    layer: nn.Conv2d
    pool: int


def last_convolution(encoder: nn.Module) -> LastConvolution | None:
    """None unless the encoder ends in that way, after at least one other layer."""
    layers = list(encoder) if isinstance(encoder, nn.Sequential) else []
    places = [place for place, layer in enumerate(layers) if isinstance(layer, nn.Conv2d)]
    if not places or places[-1] == 0:
        return None
    place = places[-1]
    convolution = cast(nn.Conv2d, layers[place])
    pool = _pool_size(layers[place + 1 :])
    if pool is None or not is_plain_convolution(convolution):
        return None
    return LastConvolution(nn.Sequential(*layers[:place]), convolution, pool)


def _pool_size(ending: list[nn.Module]) -> int | None:
    """None unless these layers are a ReLU and at most one max-pooling whose windows tile."""
    if not all(isinstance(layer, nn.MaxPool2d | nn.ReLU | nn.Flatten) for layer in ending):
        return None
    pools = [layer for layer in ending if isinstance(layer, nn.MaxPool2d)]
    if len(pools) > 1 or not any(isinstance(layer, nn.ReLU) for layer in ending):
        return None
    if not pools:
        return 1
    (pool,) = pools
    size = pool.kernel_size
    tiles = pool.stride == size and pool.padding == 0 and pool.dilation == 1 and not pool.ceil_mode
    return size if tiles and isinstance(size, int) else None


def is_active(features: Tensor) -> Tensor:
    return features.abs() > ZERO * features.abs().amax(-1, keepdim=True)


class SolvedMaps(NamedTuple):
    """What entered the convolution: `maps` is (channels, positions), and `known` (positions,)."""

    maps: Tensor
    known: Tensor


class MapSolver:
    """Solves one image's gradient of a convolution for the maps that entered it.

    Each active feature adds its slope times one patch of those maps to its channel's gradient.
    Only the pooling's choice of patch is unknown, so two linear problems alternate: the choices
    given the maps, and the maps given the choices.
    """

    def __init__(self, cut: LastConvolution, height: int, width: int) -> None:
        layer = cut.layer
        device = cut.layer.weight.device
        self.positions = height * width
        numbers = torch.arange(1.0, self.positions + 1, device=device).view(1, height, width)
        padding = cast(tuple[int, int], layer.padding)
        patches = nn.functional.unfold(
            numbers, layer.kernel_size, layer.dilation, padding=padding, stride=layer.stride
        )
        # (taps, outputs): the position that each tap reads, or the one after the last for padding.
        self.reads = (patches.long() - 1) % (self.positions + 1)
        rows, columns = layer(numbers.new_zeros(1, layer.in_channels, height, width)).shape[2:]
        outputs = torch.arange(float(rows * columns), device=device).view(1, rows, columns)
        # (features, candidates): the outputs among which the pooling chooses.
        self.cells = nn.functional.unfold(outputs, cut.pool, stride=cut.pool).long().T

    def solve(self, gradient: Tensor, slopes: Tensor, guess: Tensor) -> SolvedMaps:
        """Nothing is known if no choices explain `gradient`, (outputs, inputs, taps).

        `slopes` is (outputs, features), and `guess` the maps that any image gives.
        """
        live = slopes.any(1)
        best = SolvedMaps(guess, guess.new_zeros(self.positions, dtype=torch.bool))
        least = USABLE
        if not live.any():
            return best
        sizes = slopes[live].norm(dim=1)
        gradient = gradient[live].mT / sizes[:, None, None]
        slopes = slopes[live] / sizes[:, None]
        wanted = gradient.flatten(0, 1).double()
        maps = guess
        left = 1.0
        chosen = None
        for _ in range(STEPS):
            last = chosen
            chosen = self._choose(gradient, slopes, maps, min(MOST_RIDGE, left**2))
            if left < EXACT or (last is not None and chosen.equal(last)):
                break
            design = self._design(chosen, slopes).double()
            normal = design.T @ design
            ridge = 1e-9 * normal.diagonal().mean()
            identity = torch.eye(len(normal)).to(normal)
            inverse = torch.linalg.inv_ex(normal + ridge * identity).inverse
            solved = inverse @ (design.T @ wanted + ridge * guess.T)
            maps = solved.T.float()
            left = float((design @ solved - wanted).norm() / wanted.norm())
            if left < least:
                best = SolvedMaps(maps, ridge * inverse.diagonal() < 1e-4)
                least = left
        return best

    def _choose(self, gradient: Tensor, slopes: Tensor, maps: Tensor, ridge: float) -> Tensor:
        """For each feature, the candidate whose patch takes the most weight in a regression."""
        padded = nn.functional.pad(maps.T, (0, 0, 0, 1))
        patches = padded[self.reads.T[self.cells.flatten()]].flatten(1)
        candidates = self.cells.shape[1]
        even = (slopes / candidates).repeat_interleave(candidates, dim=1)
        gram = patches @ patches.T
        used = (even != 0).to(even)
        normal = used[:, None] * gram * used[..., None]
        normal.diagonal(dim1=1, dim2=2).add_(max(ridge, 1e-6) * gram.diagonal().mean() + 1e-30)
        wanted = (gradient.flatten(1) @ patches.T - even @ gram) * used
        weights = even + torch.linalg.solve_ex(normal, wanted).result
        best = (weights * even.sign()).unflatten(1, (-1, candidates)).argmax(2)
        return self.cells[torch.arange(len(self.cells), device=best.device), best]

    def _design(self, chosen: Tensor, slopes: Tensor) -> Tensor:
        """(outputs × taps, positions), which takes the maps to the gradient."""
        read = self.reads[:, chosen].transpose(0, 1)
        design = slopes.new_zeros(*read.shape[:2], self.positions + 1)
        design.scatter_add_(2, read, slopes[:, None].expand_as(read))
        return design[..., :-1].flatten(0, 1)


class OwnGradients:
    """Each image's own gradient of one worker's last convolution, by regression over the batches.

    `obstacle` is empty, or says why that gradient cannot be used.
    """

    def __init__(self, setting: Setting, model: Federation, first: FirstLinear) -> None:
        self.setting = setting
        self.first = first
        self.cut = last_convolution(first.encoder)
        self.state: State = {}
        self.obstacle = ""
        if self.cut is None:
            self.obstacle = "the bottom does not end in a convolution, a ReLU and a max-pooling"
            return
        weight = self.cut.layer.weight
        self.name = next(name for name, value in model.named_parameters() if value is weight)
        with torch.no_grad():
            self.guess = self.cut.before(made_up_images(setting.part_shape, weight.device)[:1])[0]
        if self.guess[0].numel() > MOST_POSITIONS:
            self.obstacle = f"its last convolution reads more than {MOST_POSITIONS:,} positions"
        elif 8 * setting.images * weight.numel() * setting.layout.parts > MOST_BYTES:
            self.obstacle = "there are too many images to hold a gradient for each"

    def observe(self, observation: Observation, features: Tensor) -> None:
        """`features` is H, for all images."""
        state = self.state
        batch = observation.indices
        assert batch is not None
        assert self.cut is not None
        weight = self.cut.layer.weight
        if not state:
            state["active"] = is_active(features).view(len(features), len(weight), -1)
            state["live"] = state["active"].any(2).any(0)
            state["v"] = features.new_zeros(len(features), self.first.layer.out_features)
            state["seen"] = torch.tensor(0)
        if int(state["seen"]) < 2 * self.setting.epoch_rounds:
            rows = nn.functional.pad(features[batch].double(), (0, 1), value=1)
            state["v"][batch] = (self.first.gradient(observation) @ rows.pinverse()).T.float()
        state["seen"] += 1
        sent = observation.gradients[self.name][state["live"]].view(1, -1)
        self._systems().add(batch, sent.new_ones(len(batch), 1), sent, sent.new_ones(1, 1))

    def maps(self) -> Targets:
        """The maps that entered the convolution, as far as they are found."""
        state = self.state
        setting = self.setting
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
        height, width = self.guess.shape[1:]
        solver = MapSolver(self.cut, height, width)
        guess = self.guess.flatten(1)
        solved = [
            solver.solve(gradient, own_slopes, guess)
            for gradient, own_slopes in zip(gradients, slopes, strict=True)
        ]
        values = torch.stack([image.maps.flatten() for image in solved])
        known = torch.stack([image.known.expand_as(guess).flatten() for image in solved])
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


class EarlierMaps:
    """Once the window is closed, it watches the workers that have too few active features."""

    def __init__(self, setting: Setting, model: Federation, window: Window) -> None:
        self.setting = setting
        self.window = window
        self.workers = [OwnGradients(setting, model, first) for first in window.layers]
        self.rounds = rounds_for_full_rank(setting) + SPARE_EPOCHS * setting.epoch_rounds
        self._sparse: list[int] | None = None

    def states(self) -> dict[str, State]:
        return {f"earlier{part}": worker.state for part, worker in enumerate(self.workers)}

    def watched(self) -> list[str]:
        return [self.workers[part].name for part in self._waiting()]

    def observe(self, observation: Observation) -> None:
        for part in self._waiting():
            self.workers[part].observe(observation, self.window.state["features"][part])

    def solve_next(self) -> bool:
        """Turn one worker's gradients into maps. False if none was left."""
        for worker in self.workers:
            if "seen" in worker.state:
                maps = worker.maps()
                worker.state.clear()
                worker.state.update(values=maps.values, known=maps.known)
                return True
        return False

    def found(self) -> Tensor:
        """(workers, images): whether the maps are known, and have more active values than H."""
        features = self.window.state["features"]
        found = torch.zeros_like(features[..., 0], dtype=torch.bool)
        for part, worker in enumerate(self.workers):
            if "known" in worker.state:
                active = is_active(worker.state["values"]) & worker.state["known"]
                found[part] = active.sum(1) > is_active(features[part]).sum(1)
        return found

    def targets(self, part: int, images: Tensor) -> Targets:
        state = self.workers[part].state
        return Targets(state["values"][images], state["known"][images])

    @staticmethod
    def layers_before(encoder: nn.Module) -> nn.Sequential:
        cut = last_convolution(encoder)
        assert cut is not None
        return cut.before

    def advice(self) -> str:
        """For images that exact features did not give."""
        sparse = self._sparse_parts()
        if not sparse:
            return "Raise inversion.steps."
        few = "Too few features are active to fix every pixel"
        obstacles = [self._obstacle(part) for part in sparse if self._obstacle(part)]
        if obstacles:
            why = obstacles[0]
        elif self.found()[sparse].any():
            return f"{few}, so the last convolution's gradient was used too."
        else:
            needed = int(self.window.state["seen"]) + self.rounds
            why = f"that takes about {needed:,} rounds, and batches that differ"
        return f"{few}. The convolutions' gradients hold more, but were not used: {why}."

    def _obstacle(self, part: int) -> str:
        if "hidden" in self.window.state:
            return "the indices are hidden"
        if not self.window.is_still:
            return "the model moves"
        if self.setting.epoch_rounds == 1:
            return "every batch is the same"
        return self.workers[part].obstacle

    def _sparse_parts(self) -> list[int]:
        """The workers whose exact features are too few to fix a tenth of the images."""
        window = self.window
        if not window.is_closed or window.is_noisy:
            return []
        if self._sparse is None:
            fewest = is_active(window.state["features"]).sum(2).double().quantile(0.1, dim=1)
            few = fewest < FEW * math.prod(self.setting.part_shape)
            # An encoder without weights only reshapes, so its features are the pixels.
            self._sparse = [
                part
                for part, first in enumerate(window.layers)
                if few[part] and list(first.encoder.parameters())
            ]
        return self._sparse

    def _waiting(self) -> list[int]:
        """The workers whose gradients are still wanted."""

        def is_waiting(part: int) -> bool:
            state = self.workers[part].state
            return "known" not in state and int(state.get("seen", 0)) < self.rounds

        usable = [part for part in self._sparse_parts() if not self._obstacle(part)]
        return [part for part in usable if is_waiting(part)]
