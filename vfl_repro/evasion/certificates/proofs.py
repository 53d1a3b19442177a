"""Which samples are proved through which arms, by the cheapest bound that does it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vfl_repro.evasion.certificates.provers import SLACK, Prover, VoteProver
from vfl_repro.evasion.certificates.regions import Region

BATCH_VALUES = 2**20


class Proofs:
    """`proved[arm, sample]` says that the sample's class beats all its `rivals` in the arm's box.

    `arms` has the clients of each arm, and `rivals` is (samples, classes).
    """

    def __init__(
        self,
        prover: Prover,
        region: Region,
        arms: Sequence[Sequence[int]],
        classes: np.ndarray,
        rivals: np.ndarray,
    ) -> None:
        self.prover, self.region, self.arms = prover, region, arms
        self.classes = torch.as_tensor(classes, dtype=torch.int64, device=region.clean.device)
        self.rivals = torch.as_tensor(rivals, device=region.clean.device)
        self.proved = np.zeros((len(arms), len(classes)), bool)
        self._tightened = np.zeros_like(self.proved)
        # Against any vote at all the first bound is exact.
        self._exact = isinstance(prover, VoteProver) and bool(region.high.isinf().all())

    @torch.no_grad()
    def try_cheaply(self, samples: np.ndarray) -> None:
        """A box that covers every arm, then each arm's own. In both, intervals and then CROWN."""
        methods = ("interval",) if self._exact else ("interval", "crown")
        clients, corrupt = sorted({c for arm in self.arms for c in arm}), len(self.arms[0])
        for method in methods if len(self.arms) > 1 else ():
            for batch in self._batches(samples[~self.proved[0, samples]]):
                box, classes = self.region.box(batch, clients), self.classes[batch]
                leads = self.prover.leads_for_any(box, classes, method, clients, corrupt)
                self.proved[:, self._safe(batch, leads)] = True
        for arm in range(len(self.arms)):
            for method in methods:
                self._try(arm, samples, method)

    @torch.no_grad()
    def tighten(self, arm: int, samples: np.ndarray) -> None:
        if not self._exact:
            self._try(arm, samples[~self._tightened[arm, samples]], "alpha_crown")
            self._tightened[arm, samples] = True

    @torch.no_grad()
    def branch(self, arm: int, samples: np.ndarray) -> None:
        if not isinstance(self.prover, VoteProver):
            self._try(arm, samples, "branching")

    def _try(self, arm: int, samples: np.ndarray, method: str) -> None:
        for batch in self._batches(samples[~self.proved[arm, samples]]):
            box = self.region.box(batch, self.arms[arm])
            leads = self.prover.leads(box, self.classes[batch], method, self.rivals[batch])
            self.proved[arm, self._safe(batch, leads)] = True

    def _safe(self, batch: Tensor, leads: Tensor) -> np.ndarray:
        # NaN compares false, so a bound that overflowed proves nothing.
        return batch[((leads > SLACK) | ~self.rivals[batch]).all(1)].cpu().numpy()

    def _batches(self, samples: np.ndarray) -> Sequence[Tensor]:
        each = max(
            self.region.clean.shape[1], len(self.region.owners.unique()) * self.rivals.shape[1] ** 2
        )
        everyone = torch.as_tensor(samples, device=self.classes.device)
        return everyone.split(max(1, BATCH_VALUES // each)) if len(samples) else ()
