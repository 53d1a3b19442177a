"""What side knowledge says of the rows, and what the model hides of them."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import one_hot

from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.findings import users_code
from vfl_repro.federation.privacy import batch_effect
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.rows.replay import Replay
from vfl_repro.leakage.server import Knowledge, Setting
from vfl_repro.support.progress import check_time
from vfl_repro.support.randomness import torch_stream

LEAST_SPREAD = 0.01
LEAST_CATEGORY_SPREAD = 0.2
MAX_CODES = 64  # values that are tried for a column without a slope
STAND_IN_DRAWS = 64  # of uniform noise, for a server without side knowledge
SUM_FREEDOM = 0.05  # the share of a step that may change the sum of a one-hot column
COUPLED = 1e-4  # of how much outputs vary: a smaller effect of the batch is rounding
UNCHANGED = 0.02  # of a change of rows: less is rounding, or batch norm's eps


@dataclass(frozen=True)
class ClientFeatures:
    """A client's `features`, and whether the gradients hide their offsets and their one scale."""

    features: Tensor
    hides_offset: bool
    hides_scale: bool


class Prior:
    """What the server believes of the rows before it sees a gradient.

    Rows are (samples, features) in [0, 1]. `centre` and `spread` are each feature's. Runs of the
    model on fakes show the rest: `codes` marks the features that have no slope, such as those that
    index an embedding table, and the model `couples` if a sample's output depends on its batch.
    """

    def __init__(self, setting: Setting, replay: Replay, device: torch.device) -> None:
        self.setting = setting
        size = math.prod(setting.shape)
        generator = torch_stream(setting.seed, "prior")
        known = setting.knowledge or Knowledge(
            torch.rand(STAND_IN_DRAWS, size, generator=generator), is_table=False
        )
        self.marginals = known.marginals.to(device)
        self.categories = known.categories
        self.is_table = known.is_table
        self.sorted = self.marginals.sort(0).values
        self.centre = self.marginals.mean(0)
        self.spread = self.marginals.std(0)
        if not self.is_table:
            self.spread[:] = self.spread.mean()
        self.spread.clamp_(min=LEAST_SPREAD)
        for run in self.categories:
            self.spread[run].clamp_(min=LEAST_CATEGORY_SPREAD)
        # Whether each one-hot column has a category in every known row.
        self.complete = [bool(self.marginals[:, run].sum(1).min() > 0.5) for run in self.categories]

        fakes = self.draw(2, max(4, setting.batch_size), generator)[0]
        self.codes = _without_slope(replay, fakes, generator) & self.is_table
        # With noise, since a client whose fakes are all alike would seem to hide nothing.
        noise = torch.randn(fakes.shape, generator=generator).to(fakes)
        fakes = fakes + self.spread * noise * ~self.codes
        self.couples = _couples(replay, fakes)
        self.clients = self._probe_clients(replay, fakes, generator)

        normed = torch.zeros_like(self.codes)
        for client in self.clients:
            normed[client.features] = client.hides_offset
        # For `balanced`: where each feature's column starts, and its part in mending the sum.
        self._columns = torch.arange(size, device=device)
        self._sum_weights = torch.zeros(size, device=device)
        for run in compress(self.categories, self.complete):
            if normed[run].all():
                self._columns[run] = run.start
                self._sum_weights[run] = self.spread[run] / self.spread[run].sum()

    def draw(self, batches: int, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Fake batches and their labels, one-hot."""
        known = len(self.marginals)
        order = torch.randperm(max(known, batches * size), generator=generator)
        rows = self.marginals[order[: batches * size].view(batches, size) % known]
        labels = torch.randint(self.setting.classes, (batches, size), generator=generator)
        return self.nudged(rows), one_hot(labels, self.setting.classes).to(rows)

    def nudged(self, rows: Tensor) -> Tensor:
        """A model that casts a feature to a whole number must not meet 2.9999."""
        return rows + 1e-6

    def balanced(self, change: Tensor) -> Tensor:
        """A change of rows, with little left of what it adds to the sum of a one-hot column.

        That sum is 1 in true rows, so batch norm blows up any variation of it in some unit, and
        the search stalls. A little is left for a category that only private rows lack. Columns
        that meet no batch norm stay free.
        """
        sums = torch.zeros_like(change).index_add(1, self._columns, change)
        return change - (1 - SUM_FREEDOM) * self._sum_weights * sums[:, self._columns]

    def _probe_clients(
        self, replay: Replay, fakes: Tensor, generator: torch.Generator
    ) -> list[ClientFeatures]:
        """An offset or a scale is hidden if changing it leaves the model's outputs as they are."""
        logits = replay.logits(fakes)

        def effect(features: Tensor, changed: Tensor) -> float:
            moved = fakes.clone()
            moved[..., features] = changed[..., features]
            return float((replay.logits(moved) - logits).norm())

        shift = self.spread * torch.randn(len(self.spread), generator=generator).to(fakes)
        places = torch.arange(len(self.spread), device=fakes.device).view(1, *self.setting.shape)
        clients = []
        for part in self.setting.layout.cut(places):
            check_time()
            owned = part.flatten()
            features = owned[~self.codes[owned]]
            least = UNCHANGED * effect(features, fakes.roll(1, 1))
            hides_offset = effect(features, fakes + shift) < least
            hides_scale = hides_offset and effect(features, 3 * fakes) < least
            clients.append(ClientFeatures(features, hides_offset, hides_scale))
        return clients

    @property
    def hides(self) -> bool:
        return any(client.hides_offset for client in self.clients)

    def ranks(self, count: int) -> Tensor:
        """The rows of `sorted` that `count` sorted values are expected at."""
        return ((torch.arange(count) + 0.5) / count * len(self.sorted)).long()

    def calibrated(self, rows: Tensor, either_sign: bool = False) -> Tensor:
        """With the hidden offsets and scales that bring the rows' quantiles nearest to the known.

        Nearest in absolute distance, so that a column of few values lands exactly on them.
        """
        rows = rows.clone()
        quantiles = self.sorted[self.ranks(len(rows))]
        for client in self.clients:
            check_time()
            if not client.hides_offset:
                continue
            share = rows[:, client.features]
            versions = (share, -share) if either_sign and client.hides_scale else (share,)
            fits = [
                self._fit(version, quantiles[:, client.features], client) for version in versions
            ]
            rows[:, client.features] = min(fits, key=lambda fit: fit[0])[1]
        return rows

    def _fit(self, share: Tensor, known: Tensor, client: ClientFeatures) -> tuple[float, Tensor]:
        """The distance left to the `known` quantiles, and the share as moved towards them."""
        ranked = share.sort(0).values
        spread = self.spread[client.features]

        def distance(log_scale: float) -> float:
            gaps = known - math.exp(log_scale) * ranked
            return float(((gaps - gaps.median(0).values).abs() / spread).double().mean())

        def width(values: Tensor) -> Tensor:
            return ((values - values.mean(0)) / spread).norm() + 1e-20

        log_scale = 0.0
        if client.hides_scale:
            near = math.log(float(width(known) / width(share)))
            bounds = (near - 0.7, near + 0.7)
            log_scale = minimize_scalar(distance, bounds=bounds, options={"xatol": 1e-6}).x
        scale = math.exp(log_scale)
        return distance(log_scale), scale * share + (known - scale * ranked).median(0).values

    def code_choices(self) -> Iterator[tuple[slice, Tensor]]:
        """The features of each column that has no slope, and its commonest values as rows.

        A one-hot column is one choice among its categories, and not one for each of its features.
        """
        alone = self.codes.clone()
        for run in self.categories:
            if self.codes[run].all():
                alone[run] = False
                counts = self.marginals[:, run].sum(0)
                commonest = counts.argsort(descending=True, stable=True)[:MAX_CODES]
                yield run, self.nudged(one_hot(commonest, len(counts)).to(counts))
        for feature in alone.nonzero()[:, 0].tolist():
            values, counts = self.marginals[:, feature].unique(return_counts=True)
            commonest = counts.argsort(descending=True)[:MAX_CODES]
            yield slice(feature, feature + 1), self.nudged(values[commonest, None])

    def decoded(self, rows: Tensor) -> Tensor:
        """The nearest rows that could be real: in range, and with one category a column or none."""
        rows = rows.clone()
        for run, complete in zip(self.categories, self.complete, strict=True):
            shares = rows[..., run]
            none = shares[..., :1] - math.inf if complete else 1 - shares.sum(-1, keepdim=True)
            chosen = torch.cat([shares, none], -1).argmax(-1, keepdim=True)
            rows[..., run] = chosen == torch.arange(shares.shape[-1], device=rows.device)
        return rows.clamp(0, 1)


@torch.enable_grad()
def _without_slope(replay: Replay, fakes: Tensor, generator: torch.Generator) -> Tensor:
    """Marks the features along which the model's outputs have a slope of exactly zero."""
    fakes = fakes.detach().requires_grad_()
    logits = replay.logits(fakes)
    slopes = torch.zeros_like(fakes)
    if logits.requires_grad:
        direction = torch.randn(logits.shape, generator=generator).to(logits)
        (slopes,) = torch.autograd.grad(logits, fakes, direction, materialize_grads=True)
    return (slopes == 0).flatten(0, 1).all(0)


def _couples(replay: Replay, fakes: Tensor) -> bool:
    """Whether the output for a batch's first sample moves when the others are replaced."""
    size = fakes.shape[1]
    samples = fakes.flatten(0, 1)

    def answer(numbers: np.ndarray) -> Tensor:
        return replay.logits(samples[numbers][None])[0]

    return batch_effect(answer, size, kept=[0], others=range(size + 1, 2 * size)) > COUPLED


@torch.enable_grad()
def replayed(
    model: Federation, setting: Setting, watched: Collection[str] | None = None
) -> tuple[Replay, Prior]:
    """Both, once the model has shown that it runs on fakes and has second derivatives."""
    with users_code(
        lambda cause: (
            f"The attack cannot run this model on fake samples: {cause}. It needs torch modules "
            "whose gradients can be differentiated again."
        )
    ):
        replay = Replay(model, setting, watched)
        prior = Prior(setting, replay, device_of(model))
        rows, targets = prior.draw(1, setting.batch_size, torch.Generator())
        gradients = replay.gradients(rows.requires_grad_(), targets.requires_grad_(), None)
        torch.autograd.grad(gradients.square().sum(), [rows, targets], materialize_grads=True)
    return replay, prior
