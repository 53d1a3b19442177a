"""Tops behind a filter, which replaces a client's embedding that looks wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vfl_repro.support.progress import progress

RIDGE = 1e-3  # on a covariance's diagonal, as a share of the mean variance
HIDDEN = 128
BATCH = 128
LEARNING_RATE = 3e-3
CALIBRATION_ROWS = 4000


class Filtered(nn.Module):
    """A `top` behind a filter, which replaces the embeddings of the clients that it flags."""

    owners: Tensor
    cannot_be_redrawn = (
        "The top holds a filter that is fitted to these weights, and would block a new training. "
        "Audit the model without it, with the filter as the defence."
    )

    def __init__(self, top: nn.Module, sent: Sequence[Tensor]) -> None:
        super().__init__()
        self.top = top
        self.widths = [part.shape[1] for part in sent]
        owners = torch.arange(len(sent)).repeat_interleave(torch.tensor(self.widths))
        self.register_buffer("owners", owners.to(sent[0].device))

    def excess(self, embeddings: Tensor) -> Tensor:
        """(rows, clients): how far beyond its threshold each is, as a share of that threshold."""
        raise NotImplementedError

    def substitutes(self, embeddings: Tensor, flagged: Tensor) -> Tensor:
        """Values for those that are `flagged`, which is as wide as the embeddings."""
        raise NotImplementedError

    def cleaned(self, embeddings: Tensor, excess: Tensor) -> Tensor:
        flagged = ~(excess <= 0)[:, self.owners]  # so NaN is flagged too
        return torch.where(flagged, self.substitutes(embeddings, flagged), embeddings)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.top(self.cleaned(embeddings, self.excess(embeddings.detach())))


def holds_filter(top: object) -> bool:
    modules = top.modules() if isinstance(top, nn.Module) else ()
    return any(isinstance(module, Filtered) for module in modules)


class WithoutOutliers(Filtered):
    """That of `defense=outlier_filter`, fitted to what the clients have `sent`."""

    def __init__(self, top: nn.Module, sent: Sequence[Tensor], quantile: float) -> None:
        super().__init__(top, sent)
        self.mean = nn.Buffer(torch.cat([part.mean(0) for part in sent]))
        self.whiteners = nn.ParameterList(_whitener(part) for part in sent).requires_grad_(False)
        distances = self._distances(torch.cat(list(sent), dim=1))
        self.thresholds = nn.Buffer(distances.quantile(quantile, dim=0).clamp_min(1e-6))

    def _distances(self, embeddings: Tensor) -> Tensor:
        parts = zip((embeddings - self.mean).split(self.widths, 1), self.whiteners, strict=True)
        return torch.stack([(part @ whitener).norm(dim=1) for part, whitener in parts], dim=1)

    def excess(self, embeddings: Tensor) -> Tensor:
        return self._distances(embeddings) / self.thresholds - 1

    def substitutes(self, embeddings: Tensor, flagged: Tensor) -> Tensor:
        return self.mean


def _whitener(embeddings: Tensor) -> Tensor:
    centred = (embeddings - embeddings.mean(0)).double()
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    return (axes / (variances + RIDGE * variances.mean()).clamp_min(1e-12).sqrt()).float()


class Purified(Filtered):
    """That of `defense=vflip`, fitted to what the clients have `sent`."""

    def __init__(self, top: nn.Module, sent: Sequence[Tensor], deviations: float, steps: int):
        super().__init__(top, sent)
        joined = torch.cat(list(sent), dim=1)
        width = joined.shape[1]
        self.mean = nn.Buffer(joined.mean(0))
        spreads = torch.stack([part.var(0).mean().sqrt() for part in sent])
        self.spread = nn.Buffer(spreads.clamp_min(1e-12)[self.owners])
        # (clients, width): 1 for the values that each holds.
        clients = torch.arange(len(sent), device=joined.device)
        self.holds = nn.Buffer((self.owners == clients.unsqueeze(1)).float())
        self.autoencoder = nn.Sequential(
            nn.Linear(width, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, width),
        ).to(joined.device)
        self._fit(self._scaled(joined), steps)
        rows = joined[torch.randperm(len(joined))[:CALIBRATION_ROWS].to(joined.device)]
        errors = torch.cat([self._errors(some) for some in rows.split(4 * BATCH)])
        self.thresholds = nn.Buffer((errors.mean(0) + deviations * errors.std(0)).clamp_min(1e-6))

    def _scaled(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) / self.spread

    @torch.enable_grad()
    def _fit(self, scaled: Tensor, steps: int) -> None:
        """Half of the rows show one client, and the others hide one."""
        optimizer = torch.optim.Adam(self.autoencoder.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        with progress("Autoencoder", steps) as advance:
            for _ in range(steps):
                batch = scaled[torch.randint(len(scaled), (BATCH,)).to(scaled.device)]
                shown = self.holds[torch.randint(len(self.holds), (BATCH,)).to(scaled.device)]
                shown[::2] = 1 - shown[::2]
                errors = (self.autoencoder(batch * shown) - batch) * (1 - shown)
                optimizer.zero_grad()
                errors.square().mean().backward()
                optimizer.step()
                schedule.step()
                advance()
        self.autoencoder.requires_grad_(False)

    def _errors(self, embeddings: Tensor) -> Tensor:
        """(rows, the client that predicts, the client that is predicted)."""
        scaled = self._scaled(embeddings).nan_to_num(1e6, 1e6, -1e6).unsqueeze(1)
        # A client's own error does not depend on its values through the others' predictions.
        predicted = self.autoencoder(scaled.detach() * self.holds)
        return ((predicted - scaled).square() @ self.holds.T + 1e-12).sqrt()

    def excess(self, embeddings: Tensor) -> Tensor:
        clients = len(self.holds)
        itself = torch.eye(clients, dtype=torch.bool, device=embeddings.device)
        shares = (self._errors(embeddings) / self.thresholds).masked_fill(itself, 0)
        majority = (clients - 1) // 2 + 1
        return shares.topk(majority, dim=1).values[:, -1] - 1

    def substitutes(self, embeddings: Tensor, flagged: Tensor) -> Tensor:
        shown = self._scaled(embeddings).masked_fill(flagged, 0)
        return self.autoencoder(shown) * self.spread + self.mean
