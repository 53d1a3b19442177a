"""TabLeak (Vero et al. 2023): matching one gradient at a time, with priors for tables."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.rows.prior import replayed
from vfl_repro.leakage.rows.replay import cosine_misfit
from vfl_repro.leakage.rows.search import LABEL_STEP_SIZE, adam
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.leakage.settings import TabLeakSettings
from vfl_repro.leakage.single_batch import SingleBatch

GRADIENT_COPIES = 12  # that an attempt holds at once


class TabLeak(TabLeakSettings, SingleBatch):
    """Cosine distance, with a softmax over each column's categories and a sigmoid for each range.

    Args:
        steps: Adam's steps in each attempt.
        restarts: Attempts on each batch. The answer is their median.
        step_size: Adam's first step size, roughly in spreads of a column.
        signed: Whether Adam steps along the signs of the slopes.
    """

    notes = (
        "By default TabLeak's method takes fewer steps and restarts than its authors' 1,500 and "
        "30. Its step size fades, and it has the side knowledge that solve has.",
    )

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        weights = sum(parameter.numel() for parameter in model.parameters())
        return 4 * GRADIENT_COPIES * self.restarts * weights

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, rounds)
        self.replay, self.prior = replayed(model, setting)

    def invert(self, observation: Observation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        setting = self.setting
        centre = self.prior.centre
        shape = (self.restarts, setting.batch_size)
        free = torch.rand(*shape, len(centre), generator=generator).to(centre) - 0.5
        labels = free.new_zeros(*shape, setting.classes)
        seen = self.replay.flat(observation.gradients).expand(self.restarts, -1)

        def misfits() -> Tensor:
            targets = labels.softmax(2)
            if observation.labels is not None:
                targets = torch.eye(setting.classes).to(free)[observation.labels]
            return cosine_misfit(self.replay.gradients(self._relaxed(free), targets, None), seen)

        free.requires_grad_()
        labels.requires_grad_()
        if self.signed:
            free.register_hook(torch.sign)
        step_sizes = {free: self.step_size, labels: LABEL_STEP_SIZE}
        adam(lambda _: misfits().sum(), step_sizes, self.steps)
        best = int(misfits().argmin())
        attempts = [self.prior.calibrated(rows) for rows in self._relaxed(free.detach())]
        rows = self.prior.decoded(self._median(attempts, attempts[best]))
        return rows.view(-1, *setting.shape), labels[best].detach()

    def _median(self, attempts: list[Tensor], best: Tensor) -> Tensor:
        """Of each cell, once every attempt's rows are paired with those of the best."""
        spread = self.prior.spread
        paired = []
        for rows in attempts:
            distances = torch.cdist(best / spread, rows / spread, p=1)
            _, order = linear_sum_assignment(distances.cpu().numpy())
            paired.append(rows[order])
        return torch.stack(paired).quantile(0.5, dim=0)

    def _relaxed(self, free: Tensor) -> Tensor:
        """Zeros give the columns' means, and a step of 1 moves a number by about its spread."""
        centre = self.prior.centre.clamp(0.01, 0.99)
        slope = (self.prior.spread / (centre * (1 - centre))).clamp(max=1)
        rows = (centre.logit() + slope * free).sigmoid()
        for run in self.prior.categories:
            shares = (centre[run].log() + free[..., run]).softmax(2)
            rows = rows.slice_scatter(shares, 2, run.start, run.stop)
        return torch.where(self.prior.codes, self.prior.nudged(self.prior.marginals[0]), rows)
