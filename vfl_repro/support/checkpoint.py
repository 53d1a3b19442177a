"""The state of a long run, saved now and then so that a kill costs little."""

import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from vfl_repro.support import cache, reads

State = dict[str, torch.Tensor]

SECONDS_BETWEEN = 15.0
COST_SHARE = 0.04  # of the run's time, at most
READS = "reads"

log = logging.getLogger(__name__)


def as_arrays(state: Mapping[str, torch.Tensor]) -> cache.Arrays:
    return {name: value.detach().cpu().numpy().copy() for name, value in state.items()}


def as_tensors(arrays: cache.Arrays) -> State:
    return {name: torch.tensor(array) for name, array in arrays.items()}


class Checkpoint:
    """One file of tensors named GROUP/NAME, in the cache's format."""

    def __init__(self, path: Path, seconds_between: float = SECONDS_BETWEEN) -> None:
        self.path = path
        self.seconds_between = seconds_between
        self.due_at = time.monotonic() + seconds_between

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    def save(self, groups: Mapping[str, State]) -> None:
        arrays = {
            f"{group}/{name}": value.detach().cpu().numpy()
            for group, state in groups.items()
            for name, value in state.items()
        }
        self.save_arrays(arrays)

    def save_arrays(self, arrays: cache.Arrays) -> None:
        started = time.monotonic()
        if read := reads.so_far():
            arrays = arrays | {READS: np.frombuffer(json.dumps(read).encode(), np.uint8)}
        cache.save_arrays(self.path, arrays)
        now = time.monotonic()
        self.due_at = now + max(self.seconds_between, (now - started) / COST_SHARE)

    def load_arrays(self) -> cache.Arrays:
        """Empty if there is no whole checkpoint that still holds."""
        arrays = cache.load_arrays(self.path) or {}
        if READS in arrays and (changed := reads.changed(json.loads(arrays.pop(READS).tobytes()))):
            log.warning("The checkpoint is not used, because %s changed.", changed[0])
            return {}
        return arrays

    def load(self, device: torch.device) -> dict[str, State]:
        groups: dict[str, State] = {}
        for key, array in self.load_arrays().items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = torch.tensor(array, device=device)
        return groups

    def remove(self) -> None:
        cache.discard(self.path)
