"""Names the audited weights, so that a signed page can be tied to one model."""

from torch import Tensor, nn

from vfl_repro.evasion.victim import Victim
from vfl_repro.support.cache import digest
from vfl_repro.support.fingerprint import hashable


def checksum_of(victim: Victim) -> str | None:
    """Of its modules' states and its trees. None if a part is a function, which hides its own."""
    assert victim.source is not None
    parts: list[object] = [] if victim.answers_splits else list(victim.source.bottoms)
    if victim.trees is None:
        parts.append(victim.top.model)
    modules = [part for part in parts if isinstance(part, nn.Module)]
    if len(modules) < len(parts):
        return None
    states = [_tensors_in(list(module.state_dict().values())) for module in modules]
    return digest(states, victim.trees and victim.trees.ensemble)


def _tensors_in(state: object) -> object:
    """A quantised layer keeps its weights in a tuple."""
    if isinstance(state, list | tuple):
        return [_tensors_in(item) for item in state]
    return hashable(state) if isinstance(state, Tensor) else None
