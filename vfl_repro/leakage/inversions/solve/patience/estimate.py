"""H from many rounds of a defended gradient, with each entry trusted as far as the defence allows.

An image's own gradient is v·[h | 1]ᵀ. A few of its columns are solved entry by entry, which gives v
up to a scale. Weighted least squares then gives every column, and the bias's column the scale.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vfl_repro.leakage.distortion import Distortion
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.inversions.regression import hidden_offsets
from vfl_repro.leakage.inversions.solve.patience.factors import left_factors
from vfl_repro.leakage.inversions.solve.patience.least_squares import MOST_BYTES, Systems
from vfl_repro.leakage.inversions.solve.pixels.feature_fit import Targets, made_up_images
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.server import Observation, Setting

COLUMNS = 4
PREDICTS_AFTER = 4  # rounds for each image
GROWTH = 1.15  # of the rounds seen, between two fits of V
RIDGE, FAINT_RIDGE = 1e-6, 1e-10  # above the rounding of float32 sums, and of exact counts
SETTLED = 2e-3  # the share of an unknown that may be left open


def bytes_by_entry(setting: Setting, layers: Sequence[FirstLinear]) -> int:
    systems = sum(one.layer.in_features + COLUMNS * one.layer.out_features for one in layers)
    return 2 * setting.images * (setting.images + 3) * systems


class PatientFeatures:
    def __init__(self, setting: Setting, layers: Sequence[FirstLinear]) -> None:
        self.setting, self.layers = setting, layers
        self.fits_by_entry = bytes_by_entry(setting, layers) <= MOST_BYTES
        self.state: State = {}

    def observe(self, observation: Observation, distortion: Distortion) -> None:
        state, batch = self.state, observation.indices
        if batch is None:
            return
        if distortion.censors and not self.fits_by_entry:
            state["unmodelled"], distortion = torch.tensor(True), Distortion()
        seen = int(state.get("seen", 0)) + 1
        state["seen"] = torch.tensor(seen)
        for part, layer in enumerate(self.layers):
            weight, bias = (observation.gradients[name] for name in layer.parameter_names)
            sent = weight, bias[:, None]
            values = torch.cat(sent, dim=1)
            exact = None
            if distortion.censors:
                exact = torch.cat([distortion.weights(one) for one in sent], dim=1)
            if f"{part}/v" in state:
                units, v = state[f"{part}/units"], state[f"{part}/v"][batch]
                if exact is None:
                    weights = state["trust"] * self._weights(part, batch, weight, distortion)
                else:
                    weights = exact[units]
                self._systems(part, "features").add(batch, v, values[units], weights)
            self._add_columns(part, batch, values, exact)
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
        solved = [one.solve(RIDGE) for one in systems]
        rows, known = (torch.stack(both) for both in zip(*solved, strict=True))
        known = known < SETTLED
        if not known[..., -1].any():
            return None
        features = (rows[..., :-1] / rows[..., -1:]).float()
        known = known[..., :-1] & known[..., -1:] & features.isfinite()
        return Targets(torch.where(known, features, 0), known)

    def forget(self) -> None:
        """Drop the equations, and keep what the run's notes need."""
        for name in [name for name in self.state if "/" in name]:
            del self.state[name]

    def _weights(self, part: int, batch: Tensor, sent: Tensor, distortion: Distortion) -> Tensor:
        """For each unit, and for each entry of the weights once those can be predicted."""
        state = self.state
        by_unit = distortion.weights(sent)[state[f"{part}/units"]]
        if f"{part}/rows" not in state:
            return by_unit
        expected = state[f"{part}/v"][batch].T @ state[f"{part}/rows"][batch, :-1]
        return torch.cat([distortion.weights_near(sent, expected), by_unit], dim=1)

    def _expect(self, seen: int) -> None:
        if seen < max(PREDICTS_AFTER * self.setting.images, 2 * int(self.state.get("expected", 0))):
            return
        self.state["expected"] = torch.tensor(seen)
        for part in range(len(self.layers)):
            if systems := self._systems(part, "features"):
                self.state[f"{part}/rows"] = systems.solve(RIDGE)[0].float()
                systems.separate()

    def _is_settled(self, part: int) -> bool:
        systems = self._systems(part, "features")
        return bool(systems and systems.has_all() and systems.solve(RIDGE)[1].max() < SETTLED)

    def _systems(self, part: int, name: str) -> Systems:
        return Systems(self.state, f"{part}/{name}", self.setting.images)

    def _add_columns(self, part: int, batch: Tensor, values: Tensor, exact: Tensor | None) -> None:
        state, key = self.state, f"{part}/columns"
        if key not in state:
            with torch.no_grad():
                images = made_up_images(self.setting.part_shape, values.device)
                state[key] = _columns(self.layers[part].encoder(images), values[:, :-1], exact)
        if exact is None:
            chosen, weights = values[:, :-1] @ state[key], values.new_ones(1, 1)
        else:
            chosen, weights = values[:, state[key]], exact[:, state[key]].reshape(1, -1)
        ones = values.new_ones(len(batch), 1)
        self._systems(part, "own").add(batch, ones, chosen.reshape(1, -1), weights)

    def _fit_v(self, seen: int) -> None:
        state, images = self.state, self.setting.images
        state["fitted"] = torch.tensor(seen)
        for part, layer in enumerate(self.layers):
            hidden = hidden_offsets(self.setting, layer.layer.weight.device)
            own, open_shares = self._systems(part, "own").solve(FAINT_RIDGE, hidden)
            shape = layer.layer.out_features, -1
            known = (open_shares.amax(0) < 1e-4).view(shape)
            v, covered = left_factors(own.unflatten(1, shape), known, hidden)
            if not covered.any():
                continue
            if (old := state.get(f"{part}/v")) is not None:
                # The equations so far assume the old scales.
                again = v[:, state[f"{part}/units"]]
                v = v * (old.square().sum(1) / (old * again).sum(1)).nan_to_num(1, 1, 1)[:, None]
            else:
                v = v / v[:, covered].norm(dim=1, keepdim=True).clamp(min=1e-300)
            units = (covered & v.any(0)).nonzero()[:, 0]
            state[f"{part}/v"], state[f"{part}/units"] = v[:, units].float(), units
            # V is at its noisiest just after the batches first determine it.
            inflation = open_shares.mean().float() / FAINT_RIDGE
            state["trust"] = 1 / (1 + inflation * images / seen)


def _columns(typical: Tensor, sent: Tensor, exact: Tensor | None) -> Tensor:
    """Mixtures of columns, which average noise away, or single ones where entries are censored."""
    if exact is None:
        return torch.linalg.svd(typical, full_matrices=False).Vh[:COLUMNS].T.clone()
    often, sizes = (exact[:, :-1] * (sent != 0)).mean(0), typical.abs()
    usable = often**2 * (sizes.amin(0) + 0.01 * sizes.mean(0))
    return usable.topk(min(COLUMNS, len(usable))).indices
