"""TabLeak (Vero et al. 2023): matching one gradient at a time, with priors for tables."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vfl_repro.errors import require_flag, require_int, require_number
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.rows.prior import replayed
from vfl_repro.leakage.rows.replay import cosine_misfit
from vfl_repro.leakage.rows.search import LABEL_STEP_SIZE, adam
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.leakage.single_batch import SingleBatch


class TabLeak(SingleBatch):
    """Cosine distance, with a softmax over each column's categories and a sigmoid for each range.

    The answer is the median of `restarts` attempts, whose rows are paired with the best one's.
    """

    notes = (
        "By default TabLeak's method takes fewer steps and restarts than its authors' 1,500 and "
        "30. Its step size fades, and it has the side knowledge that solve has.",
    )

    def __init__(
        self, steps: int = 300, restarts: int = 8, step_size: float = 0.2, signed: bool = True
    ) -> None:
        self.steps = require_int("inversion.steps", steps, 1, 10**6)
        self.restarts = require_int("inversion.restarts", restarts, 1, 1000)
        self.step_size = require_number("inversion.step_size", step_size, high=10, above=True)
        self.signed = require_flag("inversion.signed", signed)

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        return 4 * 12 * self.restarts * sum(one.numel() for one in model.parameters())

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        super().start(setting, model, rounds)
        self.replay, self.prior = replayed(model, setting)

    def invert(self, observation: Observation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        prior = self.prior
        setting = self.setting
        shape = self.restarts, setting.batch_size
        free = torch.rand(*shape, len(prior.centre), generator=generator).to(prior.centre) - 0.5
        labels = free.new_zeros(*shape, setting.classes)
        seen = self.replay.flat(observation.gradients).expand(self.restarts, -1)

        def misfits() -> Tensor:
            targets = labels.softmax(2)
            if observation.labels is not None:
                targets = torch.eye(setting.classes).to(free)[observation.labels]
            return cosine_misfit(self.replay.gradients(self._relaxed(free), targets, None), seen)

        sizes = {free.requires_grad_(): self.step_size, labels.requires_grad_(): LABEL_STEP_SIZE}
        if self.signed:
            free.register_hook(torch.sign)
        adam(lambda _: misfits().sum(), sizes, self.steps)
        best = int(misfits().argmin())
        attempts = [prior.calibrated(one) for one in self._relaxed(free.detach())]
        scaled = [one / prior.spread for one in attempts]
        distances = (torch.cdist(scaled[best], one, p=1).cpu() for one in scaled)
        orders = (linear_sum_assignment(one.numpy())[1] for one in distances)
        pooled = torch.stack([one[order] for one, order in zip(attempts, orders, strict=True)])
        rows = prior.decoded(pooled.quantile(0.5, dim=0))
        return rows.view(-1, *setting.shape), labels[best].detach()

    def _relaxed(self, free: Tensor) -> Tensor:
        """Zeros give the columns' means, and a step of 1 moves a number by about its spread."""
        centre = self.prior.centre.clamp(0.01, 0.99)
        slope = (self.prior.spread / (centre * (1 - centre))).clamp(max=1)
        rows = (centre.logit() + slope * free).sigmoid()
        for run in self.prior.categories:
            shares = (centre[run].log() + free[..., run]).softmax(2)
            rows = rows.slice_scatter(shares, 2, run.start, run.stop)
        return torch.where(self.prior.codes, self.prior.nudged(self.prior.marginals[0]), rows)
