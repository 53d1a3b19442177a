"""H from many rounds of a defended gradient, with each entry trusted as far as the defence allows.

An image's own gradient is v·[h | 1]ᵀ. A few of its columns are solved entry by entry, which gives v
up to a scale. Weighted least squares then gives every column, and the bias's column the scale.

An entry of fake gradients is exact if it lies clearly below the Gaussian of its rank. Features that
pruning never lets through are left free. Weights for each entry take about
2·N²·(features + 4·units) bytes for each worker.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.regression import hidden_offsets
from vfl_repro.leakage.server import Distortion, Observation, Setting
from vfl_repro.leakage.solve.feature_fit import Targets, made_up_images

COLUMNS = 4  # of each image's own gradient, from which V is found
GROWTH = 1.15  # of the rounds seen, between two fits of V
PREDICTS_AFTER = 4  # rounds for each image
RIDGE = 1e-6  # above the rounding of float32 sums
FAINT_RIDGE = 1e-10  # above the rounding of exact counts
SETTLED = 2e-3  # the share of an unknown that may be left open
# Alternating least squares for V.
STEPS = 12
STEPS_WITH_OFFSETS = 40
FAINT = 1e-4  # share of an image's strongest column below which a unit is not seen for it
CHUNK_VALUES = 2**23  # of the matrices that are inverted at once
MOST_BYTES = 2**31  # for the systems of one kind, over all workers


class Systems:
    """Streaming least squares for many small systems, each with one unknown for each image.

    Their normal equations are kept in `state` under `name`. They share a matrix, or each has its
    own. It is false until it has had an equation.
    """

    def __init__(self, state: State, name: str, images: int) -> None:
        self.state = state
        self.images = images
        self._normal = f"{name}/normal"
        self._sums = f"{name}/sums"

    def __bool__(self) -> bool:
        return self._sums in self.state

    def add(self, batch: Tensor, factors: Tensor, values: Tensor, weights: Tensor) -> None:
        """The equations `factors.T @ unknowns[batch] = values`.

        `factors` is (batch, equations), `values` (equations, systems), and `weights` has the shape
        of `values` or one column.
        """
        if not self:
            kind = torch.float64 if weights.shape[1] == 1 else torch.float32
            pairs = self.images * (self.images + 1) // 2
            self.state[self._normal] = values.new_zeros(pairs, weights.shape[1], dtype=kind)
            self.state[self._sums] = values.new_zeros(self.images, values.shape[1], dtype=kind)
        normal = self.state[self._normal]
        sums = self.state[self._sums]
        first, second = torch.tril_indices(len(batch), len(batch), device=batch.device)
        if weights.shape[1] == 1:
            weighted = factors * weights.T
            products = (weighted @ factors.T)[first, second, None]
            moments = weighted @ values
        else:
            products = (factors[first] * factors[second]) @ weights
            moments = factors @ (weights * values)
        normal.index_add_(0, _place(batch[first], batch[second]), products.to(normal))
        sums.index_add_(0, batch, moments.to(sums))

    def separate(self) -> None:
        """Give each system a matrix of its own from now on."""
        normal = self.state[self._normal].float()
        sums = self.state[self._sums].float()
        self.state[self._normal] = normal.expand(-1, sums.shape[1]).contiguous()
        self.state[self._sums] = sums

    def has_all(self) -> bool:
        """Whether every system has had an equation."""
        return bool(self.state[self._normal].any(0).all())

    def solve(self, ridge: float, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The unknowns (images, systems), and the share of each that the equations leave open.

        `ridge` is relative to each unknown's weight. `hidden` projects on directions that no
        equation can see, which are set to zero.
        """
        normal = self.state[self._normal]
        sums = self.state[self._sums].double()
        numbers = torch.arange(self.images, device=sums.device)
        places = _place(numbers[:, None], numbers)
        size = max(1, CHUNK_VALUES // self.images**2)
        wanted = [sums[None]] if normal.shape[1] == 1 else sums.T[..., None].split(size)
        values = []
        open_shares = []
        for packed, right in zip(normal.T.split(size), wanted, strict=True):
            matrix = packed[:, places].double()
            weight = matrix.diagonal(dim1=1, dim2=2).clone()
            if hidden is not None:
                matrix += weight.mean(1)[:, None, None] * hidden
            # A factor that is zero but for rounding must not pass for an equation.
            weight = weight + 0.1 * weight.mean(1, keepdim=True)
            scale = torch.where(weight > 0, weight, 1).rsqrt()[..., None]
            matrix = matrix * scale * scale.mT
            matrix.diagonal(dim1=1, dim2=2).add_(ridge)
            inverse = torch.linalg.inv_ex(matrix).inverse
            solved = scale * (inverse @ (scale * right))
            values.append(solved.mT.flatten(0, 1))
            open_shares.append(ridge * inverse.diagonal(dim1=1, dim2=2).abs())
        return torch.cat(values).T, torch.cat(open_shares).T.expand_as(sums)


def _place(first: Tensor, second: Tensor) -> Tensor:
    """Of a pair of images in a packed lower triangle."""
    high = torch.maximum(first, second)
    low = torch.minimum(first, second)
    return high * (high + 1) // 2 + low


class DistortedFeatures:
    """The regression for H under a defence.

    For each part, `state` has the systems "own" for the chosen `columns`, and "features" for H.
    Once V is fitted it also has `v`, and the `units` that it covers.
    """

    def __init__(self, setting: Setting, layers: Sequence[FirstLinear]) -> None:
        self.setting = setting
        self.layers = layers
        self.fits_by_entry = _bytes_by_entry(setting, layers) <= MOST_BYTES
        self.state: State = {}

    def observe(self, observation: Observation, distortion: Distortion) -> None:
        state = self.state
        batch = observation.indices
        if batch is None:
            return
        if distortion.censors and not self.fits_by_entry:
            state["unmodelled"] = torch.tensor(True)
            distortion = Distortion()
        seen = int(state.get("seen", 0)) + 1
        state["seen"] = torch.tensor(seen)
        for part in range(len(self.layers)):
            self._add_round(part, batch, observation, distortion)
        due = max(self.setting.images, GROWTH * int(state.get("fitted", 0)))
        if seen >= due and seen % self.setting.epoch_rounds == 0:
            self._fit_v(seen)
            if distortion.varies and self.fits_by_entry:
                self._expect(seen)
            if distortion.censors and all(map(self._is_settled, range(len(self.layers)))):
                state["complete"] = torch.tensor(True)

    def estimate(self) -> Targets | None:
        """(parts, images, features). None until every image has been seen with V known."""
        systems = [self._systems(part, "features") for part in range(len(self.layers))]
        if not all(systems):
            return None
        solved = [system.solve(RIDGE) for system in systems]
        rows = torch.stack([values for values, _ in solved])
        known = torch.stack([open_shares < SETTLED for _, open_shares in solved])
        if not known[..., -1].any():
            return None
        features = (rows[..., :-1] / rows[..., -1:]).float()
        known = known[..., :-1] & known[..., -1:] & features.isfinite()
        return Targets(torch.where(known, features, 0), known)

    def forget(self) -> None:
        """Drop the equations, and keep what the run's notes need."""
        for name in [name for name in self.state if "/" in name]:
            del self.state[name]

    def _add_round(
        self, part: int, batch: Tensor, observation: Observation, distortion: Distortion
    ) -> None:
        state = self.state
        weight, bias = (observation.gradients[name] for name in self.layers[part].parameter_names)
        values = torch.cat([weight, bias[:, None]], dim=1)
        exact = None
        if distortion.censors:
            exact = torch.cat([distortion.weights(weight), distortion.weights(bias[:, None])], 1)
        if f"{part}/v" in state:
            units = state[f"{part}/units"]
            v = state[f"{part}/v"][batch]
            if exact is None:
                weights = state["trust"] * self._weights(part, batch, weight, distortion)
            else:
                weights = exact[units]
            self._systems(part, "features").add(batch, v, values[units], weights)
        self._add_columns(part, batch, values, exact)

    def _weights(self, part: int, batch: Tensor, sent: Tensor, distortion: Distortion) -> Tensor:
        """For each unit, and for each entry of the weights once those can be predicted."""
        state = self.state
        by_unit = distortion.weights(sent)[state[f"{part}/units"]]
        if f"{part}/rows" not in state:
            return by_unit
        expected = state[f"{part}/v"][batch].T @ state[f"{part}/rows"][batch, :-1]
        return torch.cat([distortion.weights_near(sent, expected), by_unit], dim=1)

    def _expect(self, seen: int) -> None:
        """Now and then, keep the estimate so far, from which later entries are predicted."""
        if seen < max(PREDICTS_AFTER * self.setting.images, 2 * int(self.state.get("expected", 0))):
            return
        self.state["expected"] = torch.tensor(seen)
        for part in range(len(self.layers)):
            if systems := self._systems(part, "features"):
                rows, _ = systems.solve(RIDGE)
                self.state[f"{part}/rows"] = rows.float()
                systems.separate()

    def _is_settled(self, part: int) -> bool:
        systems = self._systems(part, "features")
        if not systems or not systems.has_all():
            return False
        _, open_shares = systems.solve(RIDGE)
        return bool(open_shares.max() < SETTLED)

    def _systems(self, part: int, name: str) -> Systems:
        return Systems(self.state, f"{part}/{name}", self.setting.images)

    def _add_columns(self, part: int, batch: Tensor, values: Tensor, exact: Tensor | None) -> None:
        state = self.state
        key = f"{part}/columns"
        if key not in state:
            with torch.no_grad():
                images = made_up_images(self.setting.part_shape, values.device)
                typical = self.layers[part].encoder(images)
                state[key] = _choose_columns(typical, values[:, :-1], exact)
        if exact is None:
            chosen = values[:, :-1] @ state[key]
            weights = values.new_ones(1, 1)
        else:
            chosen = values[:, state[key]]
            weights = exact[:, state[key]].reshape(1, -1)
        ones = values.new_ones(len(batch), 1)
        self._systems(part, "own").add(batch, ones, chosen.reshape(1, -1), weights)

    def _fit_v(self, seen: int) -> None:
        state = self.state
        images = self.setting.images
        state["fitted"] = torch.tensor(seen)
        for part, first in enumerate(self.layers):
            hidden = hidden_offsets(self.setting, first.layer.weight.device)
            own, open_shares = self._systems(part, "own").solve(FAINT_RIDGE, hidden)
            shape = (first.layer.out_features, -1)
            known = (open_shares.amax(0) < 1e-4).view(shape)
            v, covered = _left_factors(own.unflatten(1, shape), known, hidden)
            if not covered.any():
                continue
            if (old := state.get(f"{part}/v")) is not None:
                # The equations so far assume the old scales.
                again = v[:, state[f"{part}/units"]]
                scales = old.square().sum(1) / (old * again).sum(1)
                v = v * scales.nan_to_num(1, 1, 1)[:, None]
            else:
                v = v / v[:, covered].norm(dim=1, keepdim=True).clamp(min=1e-300)
            units = (covered & v.any(0)).nonzero()[:, 0]
            state[f"{part}/v"] = v[:, units].float()
            state[f"{part}/units"] = units
            # V is at its noisiest just after the batches first determine it.
            inflation = open_shares.mean().float() / FAINT_RIDGE
            state["trust"] = 1 / (1 + inflation * images / seen)


def _bytes_by_entry(setting: Setting, layers: Sequence[FirstLinear]) -> int:
    """The memory that it takes to give each entry a weight of its own."""
    systems = sum(first.layer.in_features + COLUMNS * first.layer.out_features for first in layers)
    return 2 * setting.images * (setting.images + 3) * systems


def _choose_columns(typical: Tensor, sent: Tensor, exact: Tensor | None) -> Tensor:
    """Mixtures of columns, which average noise away, or single ones where entries are censored."""
    if exact is None:
        return torch.linalg.svd(typical, full_matrices=False).Vh[:COLUMNS].T.clone()
    often = (exact[:, :-1] * (sent != 0)).mean(0)
    sizes = typical.abs()
    usable = often**2 * (sizes.amin(0) + 0.01 * sizes.mean(0))
    return usable.topk(min(COLUMNS, len(usable))).indices


def _left_factors(columns: Tensor, known: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Fit `columns[n] = outer(v[n], h[n])` where `known`. Returns v, and the units that it covers.

    `columns` is (images, units, columns) and `known` (units, columns). `hidden` projects on the
    offsets between images that `columns` lack, and that the fit therefore leaves free.
    """
    mask = known.to(columns)
    columns = columns * mask
    h = columns.new_zeros(len(columns), columns.shape[2])
    h[:, columns.square().sum((0, 1)).argmax()] = 1
    for _ in range(STEPS):
        h = _alternate(columns, h, mask, free=None)
    free = hidden if hidden.any() else None
    if free is not None:
        for _ in range(STEPS_WITH_OFFSETS):
            h = _alternate(columns, h, mask, free)
    covered = (h.square() @ mask.T > FAINT).all(0)
    if free is not None:
        covered &= known.all(1)
    return _fit(columns.mT, h, mask.T, free), covered


def _alternate(columns: Tensor, h: Tensor, mask: Tensor, free: Tensor | None) -> Tensor:
    """Fit v to h, and a new h of unit length to that."""
    v = _fit(columns.mT, h, mask.T, free)
    h = _fit(columns, v, mask, free)
    return h / h.norm(dim=1, keepdim=True).clamp(min=1e-300)


def _fit(products: Tensor, left: Tensor, mask: Tensor, free: Tensor | None) -> Tensor:
    """The `right` for which `products[n]` is nearest to `outer(left[n], right[n])` on the mask."""
    sums = (left[:, None] @ products)[:, 0]
    if free is None:
        return sums / (left.square() @ mask).clamp(min=1e-300)
    right = torch.empty_like(sums)
    identity = torch.eye(len(left)).to(left)
    patterns, kinds = mask.T.unique(dim=0, return_inverse=True)
    for kind, pattern in enumerate(patterns):
        normal = ((left * pattern) @ left.T) * (identity - free)
        normal += (1e-10 * normal.diagonal().mean() + 1e-300) * identity
        right[:, kinds == kind] = torch.linalg.solve_ex(normal, sums[:, kinds == kind]).result
    return right
