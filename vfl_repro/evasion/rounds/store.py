"""The outcome store: what an attack without memory does to a sample, shared among runs."""

from collections.abc import Callable

import numpy as np

from vfl_repro.evasion.oracle import Outcomes
from vfl_repro.support import cache

UNKNOWN = -1


class OutcomeStore:
    """A file per arm with a slot per sample. `key` must name everything else that matters."""

    def __init__(self, key: str, samples: int) -> None:
        self.folder, self.samples = cache.home() / "outcomes" / key, samples

    def get(
        self,
        arm: int,
        samples: np.ndarray,
        attack: Callable[[np.ndarray], Outcomes],
        ahead: np.ndarray | None = None,
        batch: int = 0,
    ) -> Outcomes:
        """The outcomes for distinct samples; `attack` is called for those not stored yet.

        If these are fewer than `batch`, unknown samples from `ahead` fill up the call.
        """
        path = self.folder / f"{arm}.safetensors"
        # Held while attacking, so that two jobs never do the same work.
        with cache.locked(path):
            known = cache.load_arrays(path) or {
                "success": np.zeros(self.samples, dtype=bool),
                "queries": np.full(self.samples, UNKNOWN, dtype=np.int32),
            }
            missing = np.sort(samples[known["queries"][samples] == UNKNOWN])
            if ahead is not None and 0 < len(missing) < batch:
                others = np.setdiff1d(ahead[known["queries"][ahead] == UNKNOWN], missing)
                missing = np.union1d(missing, others[: batch - len(missing)])
            if len(missing):
                fresh = attack(missing)
                known["success"][missing], known["queries"][missing] = fresh.success, fresh.queries
                cache.save_arrays(path, known)
        return Outcomes(known["success"][samples], known["queries"][samples].astype(np.int64))

    def get_batch(
        self, arm: int, samples: np.ndarray, attack: Callable[[np.ndarray], Outcomes]
    ) -> Outcomes:
        """For an attack whose outcomes may depend on the batch: only this very batch is reused."""
        name = f"{self.folder.name}/{arm}-{cache.digest(samples)[:32]}"
        return Outcomes(**cache.cached_arrays("outcomes", name, lambda: vars(attack(samples))))
