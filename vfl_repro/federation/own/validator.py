"""The one check of a user's model and data, which tries them out before any attack does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.data.types import Split
from vfl_repro.errors import UserError, require_choice
from vfl_repro.federation.batches import EVALUATION_BATCH, Share, check_size, take
from vfl_repro.federation.own.arrays import Input, line_up, read_inputs
from vfl_repro.federation.own.bottoms import OwnClient
from vfl_repro.federation.own.copies import HALVES, precisions, unwrapped
from vfl_repro.federation.own.findings import Findings, spread_out, users_code
from vfl_repro.federation.own.labels import from_zero, other_readings, read_labels
from vfl_repro.federation.own.top import (
    OwnTop,
    adapt_top,
    check_against_forward,
    check_answers,
    check_rounding,
    failure,
    note_if_flat,
    read_outputs,
)
from vfl_repro.records.notes import OWN_TOP
from vfl_repro.support.runtime import full_precision, seeded

PROBE_ROWS = 127  # a prime, so that it is not taken for a width
MAX_SCORED_ROWS = 1024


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
) -> Frozen:
    """Correct what is unambiguous, note what is doubtful, and refuse all the rest at once.

    `whole` is a module with a `forward` of its own over the same bottoms and top.
    """
    found = Findings()
    bottoms = list(map(unwrapped, bottoms))
    top = unwrapped(top)
    top = top if callable(top) else getattr(top, "predict_proba", top)
    default = "logits" if isinstance(top, nn.Module) else "probabilities"
    outputs = require_choice("outputs", outputs or default, ("logits", "probabilities"))
    known_classes = getattr(getattr(top, "__self__", None), "classes_", None)
    everyone = [_who(number, name) for number, name in enumerate(names, 1)]

    answers = taught = None
    with found.collecting():
        answers = read_labels(labels, known_classes)
        taught = None if training_labels is None else read_labels(training_labels, known_classes)
    shares = _read_shares(features, everyone, answers, found)
    with seeded(0), full_precision():
        clients = {}
        for bottom, who in zip(bottoms, everyone, strict=True):
            with found.collecting():
                if who in shares:
                    clients[who] = OwnClient(bottom, shares[who], who, device, found)
        trained_on = (
            None
            if training is None
            else _training_shares(training, taught, clients, everyone, found)
        )
        check_size(max((len(x[0]) for x in shares.values()), default=0), _widths(clients))
        parts = [_embeddings(client, found) for client in clients.values()]

        adapted = None
        classes = None
        if len(clients) == len(everyone):
            rows = spread_out(min(map(len, parts)), PROBE_ROWS)
            exact = _joined(parts, rows)
            probed = None if found.problems or answers is None else answers.values[rows]
            shapes = [client.bottom.shape for client in clients.values()]
            with (
                found.collecting(),
                found.of_kind(OWN_TOP),
                users_code(lambda cause: failure(shapes, cause)),
            ):
                adapted = adapt_top(top, shapes, exact, probed, found)
                # One column stands for two classes, unless it turns out to hold class numbers.
                columns = adapted(exact.float()).shape[1]
                classes = columns if columns > 1 else None
                outputs = _check_top(adapted, exact, outputs, found)
                classes = max(2, columns)
        class_names: list[str] = []
        if answers is not None:
            with found.collecting():
                answers, taught, class_names = _numbered_alike(answers, taught, classes, found)
        found.refuse_if_any()

        assert adapted is not None
        assert answers is not None
        test = Split(tuple(client.share for client in clients.values()), answers.values)
        if whole is not None and not any(client.random for client in clients.values()):
            inputs = take(test.features, rows, device)
            check_against_forward(whole.eval().to(device), inputs, adapted(exact.float()), outputs)
        with found.of_kind(OWN_TOP):
            _note_readings(adapted, parts, outputs, test.labels, found)
            _note_half_precision([*bottoms, top], adapted, found)
        simplest = adapted.simplest(exact.float())
    if known_classes is not None and not class_names:
        class_names = list(map(str, known_classes))
    return Frozen(
        bottoms=[client.bottom for client in clients.values()],
        top=simplest,
        outputs=outputs,
        test=test,
        embeddings=[part.float() for part in parts],
        training=trained_on,
        training_labels=None if taught is None else taught.values,
        class_names=class_names,
        notes=list(dict.fromkeys(found.notes)),
    )


def _numbered_alike(
    test: Input, training: Input | None, classes: int | None, found: Findings
) -> tuple[Input, Input | None, list[str]]:
    both = test.values if training is None else np.concatenate([test.values, training.values])
    numbered, names = from_zero(Input(both), classes, found)
    first, second = np.split(numbered.values, [len(test)])
    rest = None if training is None else replace(training, values=second)
    return replace(test, values=first), rest, names


def _who(number: int, name: str) -> str:
    return f"Client {number}" + ("" if name.lower() == f"client {number}" else f" ({name})")


def _widths(clients: dict[str, OwnClient]) -> list[int]:
    return [client.width for client in clients.values()]


def _joined(parts: Sequence[Tensor], rows: np.ndarray) -> Tensor:
    return torch.cat([part[rows] for part in parts], dim=1)


def _read_shares(
    features: Sequence[Any], everyone: Sequence[str], labels: Input | None, found: Findings
) -> dict[str, list[Input]]:
    """By client, for those whose features can be read."""
    shares = {}
    owners = {f"{who}'s features": who for who in everyone}
    for share, what in zip(features, owners, strict=True):
        with found.collecting():
            inputs = read_inputs(share, what, None if labels is None else len(labels), None)
            if not min(map(len, inputs)):
                raise UserError(f"{what} have no samples. Give at least one.")
            shares[what] = inputs
    return {owners[what]: share for what, share in line_up(shares, labels, found).items()}


def _training_shares(
    training: Sequence[Any],
    labels: Input | None,
    clients: dict[str, OwnClient],
    everyone: Sequence[str],
    found: Findings,
) -> list[Share]:
    shares = {}
    owners = {f"{who}'s training features": clients.get(who) for who in everyone}
    for share, (what, client) in zip(training, owners.items(), strict=True):
        with found.collecting():
            if client is not None:
                shares[what] = read_inputs(share, what, None, len(client.inputs) > 1)
    typed = []
    for what, inputs in line_up(shares, labels, found).items():
        with found.collecting():
            if (client := owners[what]) is not None:
                typed.append(client.training_share(inputs))
    return typed


def _embeddings(client: OwnClient, found: Findings) -> Tensor:
    with found.collecting():
        return client.embeddings()
    # The run is refused by now. Noise of the right width lets the top's problems be listed too.
    return torch.randn(PROBE_ROWS, client.width, device=client.device)


def _check_top(top: OwnTop, exact: Tensor, outputs: str, found: Findings) -> str:
    rows = exact.float()
    with found.collecting():
        check_answers(top, rows, found)
    outputs = read_outputs(top, rows, outputs, found)
    note_if_flat(top, rows, outputs, found)
    if exact.dtype == torch.float64:
        check_rounding(top, exact, outputs)
    return outputs


def _note_readings(
    top: OwnTop, parts: Sequence[Tensor], outputs: str, labels: np.ndarray, found: Findings
) -> None:
    rows = spread_out(len(labels), min(len(labels), MAX_SCORED_ROWS))
    with users_code(lambda cause: failure(top.shapes, cause)):
        values = [top(batch) for batch in _joined(parts, rows).float().split(EVALUATION_BATCH)]
    found.notes += other_readings(torch.cat(values).cpu().numpy(), outputs, labels[rows])


def _note_half_precision(models: Sequence[Any], top: OwnTop, found: Findings) -> None:
    if top.dtype in ("float16", "bfloat16"):
        found.notes.append(
            f"The top runs only in {top.dtype}, whose rounding hides small changes. An attack that "
            "follows slopes, such as NES, may understate the exposure: also try Corner."
        )
    elif any(precisions(model).intersection(HALVES) for model in models):
        found.notes.append("Modules in half precision ran in float32 wherever they could.")
