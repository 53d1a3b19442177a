"""A smooth network that imitates a top, and lends attacks the slopes that the top lacks.

Hard labels, trees and rounding hide which way a decision lies. They do not move it, so a partner
who trains such a student (Papernot et al. 2017) is hardly hindered.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.evasion.top import Top
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.batches import EVALUATION_BATCH
from vfl_repro.federation.own.top import steered
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import as_arrays, as_tensors
from vfl_repro.support.progress import check_time
from vfl_repro.support.runtime import full_precision, seeded

ROWS = 8192  # that are drawn. Each halving adds up to as many again
MOST_VALUES = 2**22  # in those rows
HALVINGS = 4
# The hidden layers and the training grow with the embeddings' width, up to this one.
FULL_WIDTH = 64
LEAST_WIDTH = 16
STEPS_PER_VALUE = 10
EFFORTS = (1, 6)  # a student that is not yet faithful gets a longer training
FAITHFUL = 0.95  # the least agreement of a student that is trusted to stand in for a signal
BATCH_SIZE = 256
LEARNING_RATE = 0.02


class Student(nn.Module):
    """Is trained when made. It then gives its own scores wherever the top decides alike.

    With a `key`, which stands for the victim and the seed, its weights are kept in the cache.

    Attributes:
        agreement: How often it decides as the top does on new rows, as a mean over the classes.
    """

    def __init__(self, victim: Victim, seed: int, key: str | None = None) -> None:
        super().__init__()
        self.teacher = victim.top
        embeddings = victim.embeddings.nan_to_num()
        width = embeddings.shape[1]
        size = min(max(width, LEAST_WIDTH), FULL_WIDTH)
        self.centre = embeddings.mean(0)
        spread = embeddings.std(0, correction=0)
        self.spread = torch.where(spread > 0, spread, 1)
        with seeded(seed), full_precision():
            self.linear = nn.Linear(width, victim.classes)
            self.bent = nn.Sequential(
                nn.Linear(width, 2 * size),
                nn.SiLU(),
                nn.Linear(2 * size, 2 * size),
                nn.SiLU(),
                nn.Linear(2 * size, victim.classes),
            )
            self.to(embeddings.device)
            learnt = cache.cached_arrays("students", key, partial(self._learn, victim, size))
        self.agreement = float(learnt.pop("agreement"))
        self.load_state_dict(as_tensors(learnt))
        self.requires_grad_(False)

    def _learn(self, victim: Victim, size: int) -> cache.Arrays:
        for effort in EFFORTS:
            self.requires_grad_(True)
            self._fit(*_near_the_borders(victim), steps=effort * STEPS_PER_VALUE * size)
            self.requires_grad_(False)
            agreement = self._agreement_with(victim)
            if agreement >= FAITHFUL:
                break
        return as_arrays(self.state_dict()) | {"agreement": np.array(agreement)}

    def _agreement_with(self, victim: Victim) -> float:
        rows = _mixtures(victim)
        taught = _decisions(victim.top, rows).cpu()
        agrees = (self._scores(rows).argmax(1).cpu() == taught).float()
        by_class = [float(agrees[taught == label].mean()) for label in taught.unique()]
        return sum(by_class) / len(by_class)

    def forward(self, joined: Tensor) -> Tensor:
        return steered(self.teacher(joined.detach()), self._scores(joined))

    def _scores(self, joined: Tensor) -> Tensor:
        scaled = (joined.masked_fill(joined.isnan(), 0) - self.centre) / self.spread
        return (self.linear(scaled) + self.bent(scaled)).log_softmax(1)

    @torch.enable_grad()
    def _fit(self, rows: Tensor, classes: Tensor, steps: int) -> None:
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps)
        for _ in range(steps):
            check_time()
            batch = torch.randint(len(rows), (BATCH_SIZE,)).to(rows.device)
            optimizer.zero_grad()
            nn.functional.nll_loss(self._scores(rows[batch]), classes[batch]).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def _decisions(top: Top, rows: Tensor) -> Tensor:
    check_time()
    return torch.cat([top(batch.clone()).argmax(1) for batch in rows.split(4 * EVALUATION_BATCH)])


def _mixtures(victim: Victim) -> Tensor:
    """Test samples in which each client moves some way towards another sample, with noise."""
    embeddings = victim.embeddings.nan_to_num().cpu()
    count = min(ROWS, max(BATCH_SIZE, MOST_VALUES // embeddings.shape[1]))
    own, other = embeddings[torch.randint(len(embeddings), (2, count))]
    by_client = torch.rand(2, count, len(victim.widths)).square()
    share, loudness = by_client.repeat_interleave(torch.tensor(victim.widths), dim=2)
    noise = 2 * loudness * embeddings.std(0, correction=0) * torch.randn_like(own)
    rows = (own.lerp(other, share) + noise).clamp(*embeddings.aminmax(dim=0))
    return rows.to(victim.embeddings.device)


def _near_the_borders(victim: Victim) -> tuple[Tensor, Tensor]:
    """Rows with the top's decisions. Most lie between two that it decides differently."""
    near = _mixtures(victim)
    own = _decisions(victim.top, near)
    rows = [near]
    classes = [own]
    differs = own != own.roll(1)
    far = near.roll(1, dims=0)[differs]
    near = near[differs]
    own = own[differs]
    for _ in range(HALVINGS if len(near) else 0):
        middle = (near + far) / 2
        rows.append(middle)
        classes.append(_decisions(victim.top, middle))
        stays = (classes[-1] == own).unsqueeze(1)
        near = torch.where(stays, middle, near)
        far = torch.where(stays, far, middle)
    return torch.cat(rows), torch.cat(classes)
