"""The one check of a user's model and data, which tries them out before any attack does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.data.types import Split
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import EVALUATION_BATCH, Share, check_size, take
from vfl_repro.federation.decision import HIGHEST, Decision
from vfl_repro.federation.own.arrays import Input, line_up, read_inputs
from vfl_repro.federation.own.bottoms import OwnClient, as_in_training
from vfl_repro.federation.own.copies import unwrapped
from vfl_repro.federation.own.findings import Findings, spread_out, users_code
from vfl_repro.federation.own.labels import from_zero, other_readings, read_labels
from vfl_repro.federation.own.top import (
    OwnTop,
    Smoothed,
    adapt_top,
    as_deployed,
    check_against_forward,
    check_answers,
    check_rounding,
    expose_logits,
    failure,
    note_if_flat,
    read_outputs,
)
from vfl_repro.federation.settings import Outputs
from vfl_repro.records.notes import OWN_TOP
from vfl_repro.support.runtime import full_precision, seeded
from vfl_repro.support.settings import checked

PROBE_ROWS = 127  # a prime, so that it is not taken for a width
MAX_SCORED_ROWS = 1024


@dataclass(frozen=True)
class Deployed:
    """The user's top with nothing changed but its mode, on which results are checked once more.

    `clip` is what a fix puts before it.
    """

    top: OwnTop
    outputs: str
    clip: nn.Module | None = None
    decision: Decision = HIGHEST

    @torch.no_grad()
    def decisions(self, joined: Tensor) -> np.ndarray:
        """The class for each row of joined embeddings."""
        if self.clip is not None:
            joined = self.clip(joined)
        with users_code(partial(failure, self.top.shapes)):
            answers = torch.cat([self.top(batch) for batch in joined.split(EVALUATION_BATCH)])
        return self.decision.classes(answers, self.outputs).cpu().numpy()


@dataclass(frozen=True, kw_only=True)
class Frozen:
    """A model as deployed, which takes plain tensors, with its data in the types that it needs.

    Args:
        bottoms: For each client, a module from its inputs to its embedding.
        top: A module of the joined embeddings, or a function of them as a NumPy array.
        outputs: What the top returns: "logits" or "probabilities".
        test: The rows that it is measured on.
        embeddings: Each client's, for those rows.
        training, training_labels: The rows that it was trained on, if they are known.
        class_names: Empty where the labels are the classes' numbers.
        notes: What a record should say of the model.
        deployed: The user's own top. None for a model that was trained here.
        unsteady: The parts whose answer for a sample is not fixed, such as a random bottom.
        decision: How the top's outputs become a class.
    """

    bottoms: Sequence[Any]
    top: Callable[[Any], Any]
    outputs: str
    test: Split
    embeddings: list[Tensor]
    training: list[Share] | None
    training_labels: np.ndarray | None
    class_names: Sequence[str] = ()
    notes: Sequence[str] = ()
    deployed: Deployed | None = None
    unsteady: Sequence[str] = ()
    decision: Decision = HIGHEST

    def at(self, decision: Decision) -> "Frozen":
        """The same model, deciding in this way."""
        if decision == self.decision:
            return self
        deployed = self.deployed and replace(self.deployed, decision=decision)
        return replace(self, decision=decision, deployed=deployed)

    @torch.no_grad()
    def require_probabilities(self) -> None:
        """Refuse a threshold for a user's top that gives nothing to compare it with."""
        if self.decision.threshold is None or self.deployed is None:
            return
        rows = spread_out(len(self.test), min(len(self.test), MAX_SCORED_ROWS))
        joined = torch.cat([part[rows] for part in self.embeddings], dim=1)
        with full_precision():
            own = self.deployed.top(joined)
            # Probabilities may round to 0 and 1, but the logits behind them differ.
            levels = len(self.answers(joined).unique())
        if levels <= 2 and (own == own.round()).all():
            raise UserError(
                "The top returns only classes, so it has applied a threshold of its own. Leave "
                "threshold out, or return the probabilities or logits."
            )
        has_several_logits = self.deployed.outputs == "logits" and own.shape[1] > 1
        if has_several_logits and len(own) >= PROBE_ROWS and ((own >= 0) & (own <= 1)).all():
            raise UserError(
                "The top's outputs lie between 0 and 1 but do not sum to 1, as with a sigmoid for "
                "each class, so it is not clear what threshold applies to. Return the positive's "
                "output alone, or logits for a softmax."
            )

    def answers(self, joined: Tensor) -> Tensor:
        """The top's (samples, outputs) for joined embeddings."""
        given = joined.clone() if isinstance(self.top, nn.Module) else joined.cpu().numpy()
        return torch.as_tensor(self.top(given)).reshape(len(joined), -1)


@torch.no_grad()
def validate(
    bottoms: Sequence[Any],
    top: Any,
    features: Sequence[Any],
    labels: Any,
    *,
    names: Sequence[str],
    device: torch.device,
    outputs: str | None = None,
    training: Sequence[Any] | None = None,
    whole: nn.Module | None = None,
    training_labels: Any = None,
    to_train: bool = False,
) -> Frozen:
    """Correct what is unambiguous, note what is doubtful, and refuse all the rest at once.

    `whole` is a module with a `forward` of its own over the same bottoms and top. Copies that
    are `to_train` may run in more precision than the user's.
    """
    top = unwrapped(top)
    top = top if callable(top) else getattr(top, "predict_proba", top)
    default = "logits" if isinstance(top, nn.Module) else "probabilities"
    validator = _Validator(top, checked("outputs", outputs or default, Outputs), names, device)
    bottoms = list(map(unwrapped, bottoms))
    validator.read_labels(labels, training_labels)
    with seeded(0), full_precision():
        validator.adapt_bottoms(bottoms, features, training, to_train)
        validator.adapt_top()
        validator.number_labels()
        validator.found.refuse_if_any()
        return validator.frozen(whole, to_train)


class _Validator:
    """Each step goes on past a problem where it can, so that one message lists them all."""

    def __init__(self, top: Any, outputs: str, names: Sequence[str], device: torch.device) -> None:
        self.top = top
        self.outputs = outputs
        self.everyone = [_who(number, name) for number, name in enumerate(names, 1)]
        self.device = device
        self.found = Findings()
        # A scikit-learn model knows its classes.
        self.known_classes = getattr(getattr(top, "__self__", None), "classes_", None)
        self.class_names = [] if self.known_classes is None else list(map(str, self.known_classes))
        self.labels: Input | None = None
        self.training_labels: Input | None = None
        self.clients: dict[str, OwnClient] = {}
        self.training: list[Share] | None = None
        self.embeddings: list[Tensor] = []
        self.adapted: OwnTop | None = None
        self.deployed: Deployed | None = None
        self.classes: int | None = None

    def read_labels(self, labels: Any, training_labels: Any) -> None:
        with self.found.collecting():
            self.labels = read_labels(labels, self.known_classes)
            if training_labels is not None:
                self.training_labels = read_labels(training_labels, self.known_classes)

    def adapt_bottoms(
        self,
        bottoms: Sequence[Any],
        features: Sequence[Any],
        training: Sequence[Any] | None,
        to_train: bool,
    ) -> None:
        shares = self._read_shares(features)
        trained_on = {} if training is None else self._read_training(training, shares)
        for bottom, who in zip(bottoms, self.everyone, strict=True):
            with self.found.collecting():
                if who in shares:
                    self.clients[who] = OwnClient(
                        bottom,
                        shares[who],
                        who,
                        device=self.device,
                        found=self.found,
                        to_train=to_train,
                    )
        if training is not None:
            known = [who for who in self.clients if who in trained_on]
            self.training = [self.clients[who].training_share(trained_on[who]) for who in known]
        samples = max((len(inputs[0]) for inputs in shares.values()), default=0)
        check_size(samples, (client.width for client in self.clients.values()))
        self.embeddings = list(map(self._embed, self.clients.values()))

    def _read_shares(self, features: Sequence[Any]) -> dict[str, list[Input]]:
        """By client, for those whose features can be read."""
        owners = {f"{who}'s features": who for who in self.everyone}
        samples = None if self.labels is None else len(self.labels)
        shares = {}
        for share, what in zip(features, owners, strict=True):
            with self.found.collecting():
                inputs = read_inputs(share, what, samples, None)
                if not min(map(len, inputs)):
                    raise UserError(f"{what} have no samples. Give at least one.")
                shares[what] = inputs
        lined_up = line_up(shares, self.labels, self.found)
        return {owners[what]: share for what, share in lined_up.items()}

    def _read_training(
        self, training: Sequence[Any], shares: dict[str, list[Input]]
    ) -> dict[str, list[Input]]:
        """By client. The test `shares` are given the same order of columns."""
        owners = {f"{who}'s training features": who for who in self.everyone}
        read = {}
        for share, (what, who) in zip(training, owners.items(), strict=True):
            with self.found.collecting():
                if who in shares:
                    inputs = read_inputs(share, what, None, len(shares[who]) > 1)
                    shares[who], read[what] = as_in_training(shares[who], inputs, who, self.found)
        lined_up = line_up(read, self.training_labels, self.found)
        return {owners[what]: inputs for what, inputs in lined_up.items()}

    def _embed(self, client: OwnClient) -> Tensor:
        with self.found.collecting():
            return client.embeddings()
        # The run is refused by now. Noise of the right width lets the top's problems be listed too.
        return torch.randn(PROBE_ROWS, client.width, device=self.device)

    @property
    def _probe_rows(self) -> np.ndarray:
        return spread_out(min(map(len, self.embeddings)), PROBE_ROWS)

    def _joined(self, rows: np.ndarray) -> Tensor:
        """In the bottoms' own precision."""
        return torch.cat([part[rows] for part in self.embeddings], dim=1)

    def adapt_top(self) -> None:
        if len(self.clients) < len(self.everyone):
            return
        found = self.found
        exact = self._joined(self._probe_rows)
        rows = exact.float()
        labels = None if found.problems or self.labels is None else self.labels.values
        shapes = [client.bottom.shape for client in self.clients.values()]
        with found.collecting(), found.of_kind(OWN_TOP), users_code(partial(failure, shapes)):
            probed = None if labels is None else labels[self._probe_rows]
            self.adapted = adapt_top(self.top, shapes, exact, labels=probed, found=found)
            # One column stands for two classes, unless it turns out to hold class numbers.
            columns = self.adapted(rows).shape[1]
            self.classes = columns if columns > 1 else None
            with found.collecting():
                check_answers(self.adapted, rows, found)
            stated = read_outputs(self.adapted, rows, self.outputs, found)
            self.deployed = Deployed(as_deployed(self.top, self.adapted, rows), stated)
            self.outputs = expose_logits(self.adapted, rows, stated)
            note_if_flat(self.adapted, rows, self.outputs, found)
            if exact.dtype == torch.float64:
                check_rounding(self.adapted, exact, self.outputs)
            self.classes = max(2, columns)

    def number_labels(self) -> None:
        """The test and the training labels alike."""
        given = [labels for labels in (self.labels, self.training_labels) if labels is not None]
        if self.labels is None:
            return
        with self.found.collecting():
            both = Input(np.concatenate([labels.values for labels in given]))
            numbered, names = from_zero(both, self.classes, self.found)
            test, training = np.split(numbered.values, [len(self.labels)])
            self.labels = replace(self.labels, values=test)
            if self.training_labels is not None:
                self.training_labels = replace(self.training_labels, values=training)
            self.class_names = names or self.class_names

    def frozen(self, whole: nn.Module | None, to_train: bool) -> Frozen:
        assert self.adapted is not None
        assert self.deployed is not None
        assert self.labels is not None
        clients = self.clients.values()
        test = Split(tuple(client.share for client in clients), self.labels.values)
        probed = self._joined(self._probe_rows).float()
        if whole is not None and not any(client.random for client in clients):
            inputs = take(test.features, self._probe_rows, self.device)
            answers = self.adapted(probed)
            check_against_forward(whole.eval().to(self.device), inputs, answers, self.outputs)
        with self.found.of_kind(OWN_TOP):
            self._note_readings(self.adapted, test.labels)
        top = self.adapted.simplest(probed)
        outputs = self.outputs
        if self.deployed.top.dtype != self.adapted.dtype and not to_train:
            top = Smoothed(self.deployed.top, self.deployed.outputs, top, outputs)
            outputs = "logits"
        return Frozen(
            bottoms=[client.bottom for client in clients],
            top=top,
            outputs=outputs,
            deployed=self.deployed,
            unsteady=self.found.unsteady,
            test=test,
            embeddings=[part.float() for part in self.embeddings],
            training=self.training,
            training_labels=None if self.training_labels is None else self.training_labels.values,
            class_names=self.class_names,
            notes=list(dict.fromkeys(self.found.notes)),
        )

    def _note_readings(self, top: OwnTop, labels: np.ndarray) -> None:
        rows = spread_out(len(labels), min(len(labels), MAX_SCORED_ROWS))
        with users_code(partial(failure, top.shapes)):
            values = [top(batch) for batch in self._joined(rows).float().split(EVALUATION_BATCH)]
        scores = torch.cat(values).cpu().numpy()
        self.found.notes += other_readings(scores, self.outputs, labels[rows])


def _who(number: int, name: str) -> str:
    return f"Client {number}" + ("" if name.lower() == f"client {number}" else f" ({name})")
