"""Checks on tensors that can wait, since reading a GPU's tensor stalls its queue of work."""

from torch import Tensor


class Alarms:
    """While `deferred`, a failed requirement raises at the next `check` and not at once."""

    def __init__(self) -> None:
        self.deferred = False
        self._pending: dict[tuple[type[Exception], str], Tensor] = {}

    def require(self, holds: Tensor, kind: type[Exception], message: str) -> None:
        if self.deferred:
            self._pending[kind, message] = self._pending.get((kind, message), holds) & holds
        elif not holds:
            raise kind(message)

    def check(self) -> None:
        pending, self._pending = self._pending, {}
        for (kind, message), holds in pending.items():
            if not holds:
                raise kind(message)
