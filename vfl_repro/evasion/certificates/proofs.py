"""Which samples are proved through which arms, by the cheapest bound that does it.

A `Region` holds all that corrupted clients can send. It is worked out apart from the attacks' box,
so that a mistake in one cannot hide in the other.

A proof is about the given weights. It does not bound a party that cheats in training.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vfl_repro.evasion.certificates.layers import ROUNDING, Ends
from vfl_repro.evasion.certificates.propagation import Choice, Propagation
from vfl_repro.evasion.certificates.provers import SLACK, Intervals, Prover, VoteProver
from vfl_repro.evasion.certificates.tracing import checked_graph, flat
from vfl_repro.support.progress import check_time

BATCH_VALUES = 2**20


class Region:
    """Each value of the (samples, width) `clean` ones has its own ends, whatever the arm."""

    def __init__(self, clean: Tensor, widths: Sequence[int], low: Tensor, high: Tensor) -> None:
        self.clean = clean
        self.low = low.expand_as(clean)
        self.high = high.expand_as(clean)
        owners = torch.arange(len(widths)).repeat_interleave(torch.tensor(widths))
        self.owners = owners.to(clean.device)

    def ends(self, samples: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
        """Of each value, if the columns marked as `moving` are corrupted."""
        return self.low[samples].double(), self.high[samples].double()

    def box(self, samples: Tensor, clients: Sequence[int]) -> Intervals:
        """With these clients corrupted. It holds the box of any fewer."""
        moving = torch.isin(self.owners, self.owners.new_tensor(clients))
        clean = self.clean[samples].double()
        low, high = self.ends(samples, moving)
        # What a client computes in float32 can land just outside.
        pad = 4 * ROUNDING * (low.abs() + high.abs() + clean.abs())
        low = (low - pad).minimum(clean)
        high = (high + pad).maximum(clean)
        return Intervals(clean, torch.where(moving, low, clean), torch.where(moving, high, clean))


class SharedRange(Region):
    """The paper's bound: `beta` times the range of the corrupted values.

    With `pooled`, that is the range of all the samples together with 0, which holds any batch's.
    """

    def __init__(self, clean: Tensor, widths: Sequence[int], beta: float, pooled: bool) -> None:
        if pooled:
            low, high = clean.aminmax(dim=0)
            super().__init__(clean, widths, low.clamp(max=0), high.clamp(min=0))
        else:
            super().__init__(clean, widths, clean, clean)
        self.beta = beta

    def ends(self, samples: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
        low, high = super().ends(samples, moving)
        radius = self.beta * (high[:, moving].amax(1) - low[:, moving].amin(1)).unsqueeze(1)
        return self.clean[samples] - radius, self.clean[samples] + radius


def embedding_ends(
    bottom: torch.nn.Module,
    features: Sequence[Tensor],
    *,
    low: Tensor,
    high: Tensor,
    step: Tensor,
    categories: Sequence[tuple[Tensor, Tensor]],
) -> Ends:
    """Of a bottom's output, when each feature moves by up to `step` within `low` and `high`.

    These three run over the bottom's inputs, flat and side by side. Each of the `categories` is
    some such columns, and the rows of values that they can take together.
    """
    graph = checked_graph(bottom, *(given[:8] for given in features))
    own = flat(features)
    # What a client computes in float32 can land just outside. A whole number, such as a code, is
    # exact if it does not come from a step.
    pad = 4 * ROUNDING * (low.abs() + high.abs() + own.abs())
    lowest = (own - step - pad).maximum(low).minimum(own)
    highest = (own + step + pad).minimum(high).maximum(own)
    box = Ends(lowest - pad * _is_inexact(lowest), highest + pad * _is_inexact(highest))
    choices = [Choice(columns, patterns, own[:, columns]) for columns, patterns in categories]
    return Propagation(graph, box, categories=choices).output_ends()


def _is_inexact(values: Tensor) -> Tensor:
    return (values != values.round()) | (values.abs() > 1 / ROUNDING)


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
        self.prover = prover
        self.region = region
        self.arms = arms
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
        if len(self.arms) > 1:
            for method in methods:
                self._try_all_arms(samples, method)
        for arm in range(len(self.arms)):
            for method in methods:
                self._try(arm, samples, method)

    @torch.no_grad()
    def tighten(self, arm: int, samples: np.ndarray) -> None:
        """α-CROWN, once for each pair."""
        if not self._exact:
            self._try(arm, samples[~self._tightened[arm, samples]], "alpha_crown")
            self._tightened[arm, samples] = True

    @torch.no_grad()
    def branch(self, arm: int, samples: np.ndarray) -> None:
        """Branch and bound, the dearest."""
        if not isinstance(self.prover, VoteProver):
            self._try(arm, samples, "branching")

    def _try_all_arms(self, samples: np.ndarray, method: str) -> None:
        clients = sorted({client for arm in self.arms for client in arm})
        for batch in self._batches(samples[~self.proved[0, samples]]):
            check_time()
            box = self.region.box(batch, clients)
            leads = self.prover.leads_for_any(
                box, self.classes[batch], method, clients=clients, corrupt=len(self.arms[0])
            )
            self.proved[:, self._safe(batch, leads)] = True

    def _try(self, arm: int, samples: np.ndarray, method: str) -> None:
        for batch in self._batches(samples[~self.proved[arm, samples]]):
            check_time()
            box = self.region.box(batch, self.arms[arm])
            leads = self.prover.leads(box, self.classes[batch], method, self.rivals[batch])
            self.proved[arm, self._safe(batch, leads)] = True

    def _safe(self, batch: Tensor, leads: Tensor) -> np.ndarray:
        # NaN compares false, so a bound that overflowed proves nothing.
        return batch[((leads > SLACK) | ~self.rivals[batch]).all(1)].cpu().numpy()

    def _batches(self, samples: np.ndarray) -> Sequence[Tensor]:
        if not len(samples):
            return ()
        clients = len(self.region.owners.unique())
        per_sample = max(self.region.clean.shape[1], clients * self.rivals.shape[1] ** 2)
        everyone = torch.as_tensor(samples, device=self.classes.device)
        return everyone.split(max(1, BATCH_VALUES // per_sample))
