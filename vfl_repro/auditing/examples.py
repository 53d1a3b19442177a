"""Real edits to a party's own data that flip a decision, with as few columns as it takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vfl_repro.auditing.plan import Scope
from vfl_repro.auditing.target import QUICK, Target
from vfl_repro.data.types import Client
from vfl_repro.evasion.deliverables import Witnesses
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.worst_case import Standing
from vfl_repro.support.runtime import full_precision

SAMPLES = 32
SHARES = (0.1, 0.3, 1.0)  # of what the threat allows, the smallest first
MAX_UNDONE, MAX_LISTED = 512, 8  # columns
COLUMNS = ["example", "party", "sample", "truth", "flipped_to", "column", "before", "after"]


class Example(NamedTuple):
    about: dict[str, Any]
    columns: int
    changes: list[dict[str, str]]


def find_examples(
    target: Target, scope: Scope, parties: Sequence[int], count: int, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """A row for each edited column. The parties take turns, and so do the classes."""
    threat = replace(scope.threat, reach="features")
    found = list[list[Example]]()
    for party in parties:
        alone = scope.among(threat, [party])
        sizes = (replace(alone, share=share * alone.share) for share in SHARES)
        if len(found) < count:
            edits = [one for size in sizes for one in _edits(target, size, party, classes)]
            found += [edits] if edits else []
    chosen: list[Example] = []
    while len(chosen) < count and found:
        edits = found[len(chosen) % len(found)]
        shown = [one.about["truth"] for one in chosen]
        best = min(edits, key=lambda one: (shown.count(one.about["truth"]), one.columns))
        chosen.append(best)
        others = (
            [x for x in edits if x.about["sample"] != best.about["sample"]] for edits in found
        )
        found = list(filter(None, others))
    numbered = enumerate(chosen, 1)
    return [{"example": n} | one.about | change for n, one in numbered for change in one.changes]


@torch.no_grad()
def _edits(target: Target, threat: Threat, party: int, classes: Sequence[str]) -> list[Example]:
    attacker = target.on(target.correct(threat)[:SAMPLES], threat)
    attacker.witnesses = witnesses = Witnesses()
    standing = Standing(attacker, threat, np.ones(len(attacker.pool), bool), None)
    target.attack(standing, (*QUICK, "square"))
    if not witnesses.found:
        return []
    rows = np.array(list(witnesses.found))
    client = target.victim.clients[party]
    inputs = (one.features[0] for one in witnesses.found.values() if one.features)
    clean = target.source.inputs(party, rows)
    labels = target.labels[rows]
    edited = [torch.stack(parts) for parts in zip(*inputs, strict=True)]
    for place, columns in _groups(target, party)[:MAX_UNDONE]:
        undone = [one.clone() for one in edited]
        before = clean[place].reshape(len(rows), -1)
        undone[place].view(len(rows), -1)[:, columns] = before[:, columns]
        still = torch.as_tensor(_decisions(target, party, rows, undone) != labels)
        edited[place][still] = undone[place][still]
    decisions = _decisions(target, party, rows, edited)
    examples = []
    for n in np.flatnonzero(decisions != labels).tolist():
        about = {"party": client.name, "sample": rows[n], "truth": classes[labels[n]]}
        about["flipped_to"] = classes[decisions[n]]
        count, changes = _changes(client, [x[n] for x in clean], [x[n] for x in edited])
        examples += [Example(about, count, changes)] if count else []
    return examples


def _groups(target: Target, party: int) -> list[tuple[int, np.ndarray]]:
    """Each input's columns that change together: a number, or a category's."""
    return [
        (place, group)
        for place, columns in enumerate(target.source.columns(party, False))
        for group in (*(one.columns for one in columns.categories), *columns.numbers[:, None])
    ]


def _decisions(target: Target, party: int, rows: np.ndarray, inputs: list[Tensor]) -> np.ndarray:
    """Straight through the model, with none of the attack's machinery."""
    victim = target.victim
    with full_precision():
        joined = victim.embeddings[rows]
        own = target.source.bottoms[party](*inputs)
        joined[:, victim.columns([party])] = own.reshape(len(rows), -1).float()
        return np.asarray(victim.top(joined).argmax(1).cpu())


def _changes(
    client: Client, clean: list[Tensor], edited: list[Tensor]
) -> tuple[int, list[dict[str, str]]]:
    """How many columns changed, and each change or else their summary."""
    rows = [torch.cat([x.flatten().double() for x in one]).cpu().numpy() for one in (clean, edited)]
    before, after = (_cells(client, row) for row in rows)
    changed = [name for name in before if before[name] != after[name]]
    if clean[0].ndim > 1 or len(changed) > MAX_LISTED:
        moves = np.abs(np.nan_to_num(rows[1] - rows[0]))
        summary = f"moved by up to {moves.max():.3g}"
        column = f"{np.count_nonzero(moves):,} of its {len(moves):,} values"
        return len(changed), [{"column": column, "before": "", "after": summary}]
    listed = [{"column": name, "before": before[name], "after": after[name]} for name in changed]
    return len(changed), listed


def _cells(client: Client, row: np.ndarray) -> dict[str, str]:
    """As they stand in the user's file, where that is known."""
    cells = {name: values[0] for name, values in client.cells(row[None]).items()}
    if not cells:
        numbered = [f"column {number}" for number in range(1, len(row) + 1)]
        names = client.holds if len(client.holds) == len(row) else numbered
        cells = dict(zip(names, row, strict=True))
    return {name: _written(cell) for name, cell in cells.items()}


def _written(cell: Any) -> str:
    if isinstance(cell, str):
        return str(cell) or "(empty)"
    return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.4g}"
