"""The one training loop. Lightning drives it, and every round passes through an exchange."""

from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningModule

from vfl_repro.federation.exchange import Batch, Exchange, Gradients
from vfl_repro.federation.modules import Federation
from vfl_repro.support.checkpoint import State
from vfl_repro.support.progress import progress
from vfl_repro.support.runtime import quiet_trainer


class Training:
    """A federation that learns from its exchange's messages, or with no `optimizer` stays still."""

    def __init__(
        self, federation: Federation, exchange: Exchange, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self.federation = federation
        self.exchange = exchange
        self.optimizer = optimizer
        # Walking the modules twice in each round would take a tenth of a small model's training.
        self._parameters = dict(federation.named_parameters())

    def step(self, batch: Batch) -> None:
        sent, _ = self.exchange.play(self.federation, batch, named=self._parameters)
        self.update(sent.value)

    def update(self, gradients: Gradients) -> None:
        """Step along the gradient as it was sent, defence included."""
        if self.optimizer is not None:
            for name, parameter in self._parameters.items():
                parameter.grad = gradients.get(name)
            self.optimizer.step()
            for parameter in self._parameters.values():
                parameter.grad = None

    def state(self, weights: str, slots: str) -> State:
        """The weights and the optimiser's slots, each under its prefix."""
        if self.optimizer is None:
            return {}
        state = {weights + name: value for name, value in self.federation.state_dict().items()}
        for number, own in self.optimizer.state_dict()["state"].items():
            state |= {f"{slots}{number}/{name}": value for name, value in own.items()}
        return state

    def restore(self, state: State, weights: str, slots: str) -> None:
        if self.optimizer is None:
            return
        self.federation.load_state_dict(under(weights, state))
        restored: dict[int, State] = {}
        for key, value in under(slots, state).items():
            number, name = key.split("/")
            restored.setdefault(int(number), {})[name] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": restored})


def under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in state.items() if name.startswith(prefix)}


class _Loop(LightningModule):
    # The federation is no submodule: Lightning would link it to the trainer, and so to the data.
    def __init__(self, step: Callable[[int], bool]) -> None:
        super().__init__()
        self.step = step
        self.automatic_optimization = False

    def training_step(self, batch: Any) -> None:
        self.trainer.should_stop = self.step(batch)

    def transfer_batch_to_device(self, batch: Any, *_: Any) -> Any:
        return batch

    def configure_optimizers(self) -> None:
        return None


def fit(
    step: Callable[[int], bool | None],
    rounds: range,
    description: str = "Training",
    together: int = 1,
) -> None:
    """Call `step` on the number of each round, until it returns True.

    Lightning takes one step, and looks for signals, for each run of `together` rounds.
    """
    with progress(description, len(rounds)) as advance, quiet_trainer(max_epochs=1) as trainer:

        def play(first: int) -> bool:
            for number in range(first, min(first + together, rounds.stop)):
                is_over = step(number)
                advance()
                if is_over:
                    return True
            return False

        trainer.fit(_Loop(play), rounds[::together])
