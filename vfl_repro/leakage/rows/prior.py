"""What side knowledge says of the rows, and how it fills in what batch norm hides."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.findings import users_code
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.rows.replay import Replay
from vfl_repro.leakage.server import Knowledge, Setting
from vfl_repro.support.randomness import torch_stream

LEAST_SPREAD = 0.01
LEAST_CATEGORY_SPREAD = 0.2
KERNEL_WIDTHS = (0.004, 0.03, 0.2)  # of a column's spread
UNCHANGED = 0.02  # of a change of rows: less is rounding, or batch norm's eps


@dataclass(frozen=True)
class Client:
    """A client's `features`, and whether the gradients hide their offsets and their one scale."""

    features: Tensor
    hides_offset: bool
    hides_scale: bool


class Prior:
    """Rows are (samples, features) in [0, 1]. `codes` are the features that have no slope, such as
    those that index an embedding table. It `couples` if a sample's output depends on its batch."""

    def __init__(self, setting: Setting, replay: Replay, device: torch.device) -> None:
        self.setting = setting
        size = math.prod(setting.shape)
        generator = torch_stream(setting.seed, "prior")
        known = setting.knowledge or Knowledge(torch.rand(64, size, generator=generator), (), False)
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
        places = torch.arange(size, device=device).view(1, *setting.shape)
        self._probe(replay, [part.flatten() for part in setting.layout.cut(places)], generator)

    def draw(self, batches: int, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Fake batches and their labels, one-hot."""
        shape = batches, size
        order = torch.randperm(max(len(self.marginals), math.prod(shape)), generator=generator)
        rows = self.marginals[order[: math.prod(shape)].view(shape) % len(self.marginals)]
        labels = torch.randint(self.setting.classes, shape, generator=generator)
        return self.nudged(rows), torch.eye(self.setting.classes)[labels].to(rows)

    def nudged(self, rows: Tensor) -> Tensor:
        """A model that casts a feature to a whole number must not meet 2.9999."""
        return rows + 1e-6

    def _probe(self, replay: Replay, owned: list[Tensor], generator: torch.Generator) -> None:
        rows = self.draw(2, max(4, self.setting.batch_size), generator)[0]
        with torch.enable_grad():
            logits = replay.logits(rows.requires_grad_())
            slopes = torch.zeros_like(rows)
            if logits.requires_grad:
                noise = torch.randn(logits.shape, generator=generator).to(logits)
                (slopes,) = torch.autograd.grad(logits, rows, noise, materialize_grads=True)
        self.codes = (slopes == 0).flatten(0, 1).all(0) & self.is_table
        # With noise, since a client whose fakes are all alike would seem to hide nothing.
        noise = torch.randn(rows.shape, generator=generator).to(rows)
        rows = rows.detach() + self.spread * noise * ~self.codes
        logits = replay.logits(rows)

        def effect(features: Tensor, changed: Tensor) -> float:
            moved = rows.clone()
            moved[..., features] = changed[..., features]
            return float((replay.logits(moved) - logits).norm())

        mixed = torch.cat([rows[:, :1], rows.roll(1, 0)[:, 1:]], dim=1)
        moves = (replay.logits(mixed) - logits).abs()
        self.couples = bool(moves[:, 0].max() > 1e-4 * moves.max())
        shift = self.spread * torch.randn(len(self.spread), generator=generator).to(rows)
        self.clients = []
        for features in (one[~self.codes[one]] for one in owned):
            least = UNCHANGED * effect(features, rows.roll(1, 1))
            offset = effect(features, rows + shift) < least
            scale = offset and effect(features, 3 * rows) < least
            self.clients.append(Client(features, offset, scale))

    @property
    def hides(self) -> bool:
        return any(client.hides_offset for client in self.clients)

    def calibrated(self, rows: Tensor, either_sign: bool = False) -> Tensor:
        """With the hidden offsets and scales that bring the rows' quantiles nearest to the known.

        Nearest in absolute distance, so that a column of few values lands exactly on them.
        """
        rows, places = rows.clone(), (torch.arange(len(rows)) + 0.5) / len(rows) * len(self.sorted)
        for client in self.clients:
            if client.hides_offset:
                own = rows[:, client.features]
                known = self.sorted[places.long()][:, client.features]
                ways = (own, -own) if either_sign and client.hides_scale else (own,)
                fits = [self._fit(one, known, client) for one in ways]
                rows[:, client.features] = min(fits, key=lambda fit: fit[0])[1]
        return rows

    def _fit(self, own: Tensor, known: Tensor, client: Client) -> tuple[float, Tensor]:
        ranked = own.sort(0).values
        spread = self.spread[client.features]

        def distance(log_scale: float) -> float:
            gaps = known - math.exp(log_scale) * ranked
            return float(((gaps - gaps.median(0).values).abs() / spread).double().mean())

        log_scale = 0.0
        if client.hides_scale:
            sizes = (((x - x.mean(0)) / spread).norm() + 1e-20 for x in (known, own))
            near = math.log(float(next(sizes) / next(sizes)))
            bounds = (near - 0.7, near + 0.7)
            options = {"xatol": 1e-6}
            log_scale = minimize_scalar(distance, bounds=bounds, options=options).x
        scale = math.exp(log_scale)
        return distance(log_scale), scale * own + (known - scale * ranked).median(0).values

    def aligned(self, *versions: Tensor) -> Tensor:
        """For each client, the version of a table's rows and the hidden offsets that are likeliest.

        Rows that are otherwise exact lock onto a column's common values, such as 0, and its limits.
        """
        rows = versions[0].clone()
        for client in (one for one in self.clients if one.hides_offset and self.is_table):
            fits = []
            for version in versions:
                own = version[:, client.features]
                columns = map(self._likeliest, client.features.tolist(), own.T)
                likelihoods, values = zip(*columns, strict=True)
                # Without this term, shrinking the rows onto the commonest values would win.
                volume = own.numel() * float((own - own.mean(0)).norm().log())
                fits.append((sum(likelihoods) + volume, torch.stack(values, 1)))
            rows[:, client.features] = max(fits, key=lambda fit: fit[0])[1]
        return rows

    def _likeliest(self, feature: int, values: Tensor) -> tuple[float, Tensor]:
        known = self.sorted[:, feature].contiguous()
        spread = self.spread[feature]
        tried = values + spread * torch.linspace(-0.6, 0.6, 481).to(values)[:, None]
        density = torch.ones_like(tried)
        for width in KERNEL_WIDTHS:
            low, high = (torch.searchsorted(known, tried + x * spread) for x in (-width, width))
            density += (high - low - 3).clamp(min=0) / width  # a few values near by are chance
        likelihoods = density.log().sum(1)
        best = likelihoods.max()
        return float(best), tried[likelihoods >= best - 1e-3].median(0).values

    def decoded(self, rows: Tensor) -> Tensor:
        """The nearest rows that could be real: in range, and with one category a column or none."""
        rows = rows.clone()
        for run in self.categories:
            own = rows[..., run]
            may_lack = bool((self.marginals[:, run].sum(1) < 0.5).any())
            none = 1 - own.sum(-1, keepdim=True) if may_lack else own[..., :1] - math.inf
            chosen = torch.cat([own, none], -1).argmax(-1, keepdim=True)
            rows[..., run] = chosen == torch.arange(own.shape[-1], device=rows.device)
        return rows.clamp(0, 1)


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
        given = [
            one.requires_grad_() for one in prior.draw(1, setting.batch_size, torch.Generator())
        ]
        size = replay.gradients(given[0], given[1], None).square().sum()
        torch.autograd.grad(size, given, materialize_grads=True)
    return replay, prior
