"""Real edits to a party's own data that flip a decision, with as few columns as it takes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vfl_repro.auditing.scope import Scope
from vfl_repro.auditing.target import Target
from vfl_repro.data.types import Client
from vfl_repro.evasion.deliverables import Witnesses
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.worst_case import QUICK_ATTACKS, Try, worst_case
from vfl_repro.support.runtime import full_precision

SAMPLES = 32
SHARES = (0.1, 0.3, 1.0)  # of what the threat allows, the smallest first
SEARCH = (Try(QUICK_ATTACKS), Try(["student"], only_without_gradients=True), Try(["square"]))
MAX_UNDONE = 512  # columns whose edit is taken back on trial
MAX_LISTED = 8  # with more changed columns, an example gives only a summary
COLUMNS = ["example", "party", "sample", "truth", "flipped_to", "column", "before", "after"]
EMPTY = "(empty)"

Cell = str | float


class Example(NamedTuple):
    """One flipped decision: how many `columns` were edited, and the `changes` to show."""

    party: str
    sample: int
    truth: str
    flipped_to: str
    columns: int
    changes: list[dict[str, Cell]]


def find_examples(
    target: Target, scope: Scope, parties: Sequence[int], count: int, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """A row for each edited column. The parties take turns, and so do the classes.

    The first example hides a positive, if any does.
    """
    positive = target.victim.decision.positive
    first = None if positive is None else classes[positive]
    threat = replace(scope.threat, reach="features")
    by_party: list[list[Example]] = []
    for party in parties:
        if len(by_party) >= count:
            break
        alone = scope.among(threat, [party])
        examples = []
        for share in SHARES:
            examples += _examples(target, replace(alone, share=share * alone.share), party, classes)
        if examples:
            by_party.append(examples)
    rows = []
    for number, example in enumerate(_choose(by_party, count, first), 1):
        about = {
            "example": number,
            "party": example.party,
            "sample": example.sample,
            "truth": example.truth,
            "flipped_to": example.flipped_to,
        }
        rows += [about | change for change in example.changes]
    return rows


def _choose(by_party: list[list[Example]], count: int, first: str | None = None) -> list[Example]:
    """Of each party in turn: a new sample, of the class least shown, with the fewest edits.

    Of classes that were shown equally often, `first` is next.
    """
    chosen: list[Example] = []
    while len(chosen) < count and by_party:
        candidates = by_party[len(chosen) % len(by_party)]
        shown = Counter(example.truth for example in chosen)
        best = min(
            candidates,
            key=lambda example: (shown[example.truth], example.truth != first, example.columns),
        )
        chosen.append(best)
        remaining = [
            [example for example in examples if example.sample != best.sample]
            for examples in by_party
        ]
        by_party = [examples for examples in remaining if examples]
    return chosen


def _candidates(target: Target, threat: Threat) -> np.ndarray:
    """Correct samples, of which half are caught positives if there are as many."""
    correct = target.correct(threat)
    caught = correct[target.labels[correct] == target.victim.decision.positive][: SAMPLES // 2]
    return np.concatenate([caught, correct[~np.isin(correct, caught)]])[:SAMPLES]


@torch.no_grad()
def _examples(target: Target, threat: Threat, party: int, classes: Sequence[str]) -> list[Example]:
    witnesses = Witnesses()
    attacker = target.on(_candidates(target, threat), threat)
    attacker.witnesses = witnesses
    worst_case(attacker, SEARCH)
    if not witnesses.found:
        return []
    rows = np.array(list(witnesses.found))
    client = target.victim.clients[party]
    labels = target.labels[rows]
    clean = target.source.inputs(party, rows)
    sent = [witness.features[0] for witness in witnesses.found.values() if witness.features]
    edited = [torch.stack(parts) for parts in zip(*sent, strict=True)]

    # Take back each edit without which the decision is still wrong.
    for place, columns in _groups(target, party)[:MAX_UNDONE]:
        undone = [values.clone() for values in edited]
        before = clean[place].reshape(len(rows), -1)
        undone[place].view(len(rows), -1)[:, columns] = before[:, columns]
        still_wrong = torch.as_tensor(_decisions(target, party, rows, undone) != labels)
        edited[place][still_wrong] = undone[place][still_wrong]

    decisions = _decisions(target, party, rows, edited)
    examples = []
    for index in np.flatnonzero(decisions != labels).tolist():
        count, changes = _changes(
            client,
            [values[index] for values in clean],
            [values[index] for values in edited],
            rounded=target.victim.trees is None,
        )
        if count:
            example = Example(
                party=client.name,
                sample=rows[index],
                truth=classes[labels[index]],
                flipped_to=classes[decisions[index]],
                columns=count,
                changes=changes,
            )
            examples.append(example)
    return examples


def _groups(target: Target, party: int) -> list[tuple[int, np.ndarray]]:
    """The columns that change together, a category's or one number, and their input's place."""
    groups = []
    for place, columns in enumerate(target.source.columns(party, False)):
        groups += [(place, category.columns) for category in columns.categories]
        groups += [(place, np.array([number])) for number in columns.numbers]
    return groups


def _decisions(target: Target, party: int, rows: np.ndarray, inputs: list[Tensor]) -> np.ndarray:
    """Straight through the model, with none of the attack's machinery."""
    victim = target.victim
    with full_precision():
        joined = victim.embeddings[rows]
        own = target.source.bottoms[party](*inputs)
        joined[:, victim.columns([party])] = own.reshape(len(rows), -1).float()
        if victim.deployed is not None:
            return victim.deployed.decisions(joined)
        return np.asarray(victim.top(joined).argmax(1).cpu())


def _changes(
    client: Client, clean: list[Tensor], edited: list[Tensor], rounded: bool
) -> tuple[int, list[dict[str, Cell]]]:
    """How many columns changed, and each change or else their summary.

    Numbers for trees are not `rounded`, since that could take one back across its threshold.
    """
    clean_row = _flat(clean)
    edited_row = _flat(edited)
    before = _cells(client, clean_row, rounded)
    after = _cells(client, edited_row, rounded)
    changed = [name for name in before if before[name] != after[name]]
    if clean[0].ndim > 1 or len(changed) > MAX_LISTED:
        moves = np.abs(np.nan_to_num(edited_row - clean_row))
        summary = f"moved by up to {moves.max():.3g}"
        column = f"{np.count_nonzero(moves):,} of its {len(moves):,} values"
        return len(changed), [{"column": column, "before": "", "after": summary}]
    listed = [{"column": name, "before": before[name], "after": after[name]} for name in changed]
    return len(changed), listed


def _flat(inputs: list[Tensor]) -> np.ndarray:
    return torch.cat([values.flatten().double() for values in inputs]).cpu().numpy()


def _cells(client: Client, row: np.ndarray, rounded: bool) -> dict[str, Cell]:
    """As they stand in the user's file, where that is known."""
    cells = {name: values[0] for name, values in client.cells(row[None]).items()}
    if not cells:
        numbered = [f"column {number}" for number in range(1, len(row) + 1)]
        names = client.holds if len(client.holds) == len(row) else numbered
        cells = dict(zip(names, row, strict=True))
    return {name: _written(cell, rounded) for name, cell in cells.items()}


def _written(cell: Any, rounded: bool) -> Cell:
    """A number stays a number, which a CSV file does not escape as it does text."""
    if isinstance(cell, str):
        return str(cell) or EMPTY
    if np.isnan(cell):
        return EMPTY
    if not rounded:
        number = float(cell if cell % 1 == 0 else str(np.float32(cell)))
    else:
        number = float(f"{cell:.0f}" if abs(cell) >= 1000 else f"{cell:.4g}")
    return int(number) if number.is_integer() else number
