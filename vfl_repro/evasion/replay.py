"""Sending a run's evidence through a model, with none of the attack's machinery."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.evasion.deliverables import OUTCOMES
from vfl_repro.evasion.exact.room import Room, reach
from vfl_repro.evasion.rounds.metrics import client_numbers
from vfl_repro.federation.decision import Decision
from vfl_repro.federation.own.arrays import read_inputs
from vfl_repro.federation.own.bottoms import OwnClient
from vfl_repro.federation.own.copies import unwrapped
from vfl_repro.federation.own.findings import Findings
from vfl_repro.federation.own.joins import with_join
from vfl_repro.federation.own.top import adapt_top, as_deployed, read_outputs
from vfl_repro.federation.own.validator import Deployed
from vfl_repro.models.trees.libraries import trees_in
from vfl_repro.models.trees.stored import TreeLayer, stored_decision, top_for
from vfl_repro.models.trees.top import TIE, TreeTop
from vfl_repro.records.upgrade import upgrade_evidence
from vfl_repro.support.runtime import full_precision, seeded
from vfl_repro.support.tensor_files import load_tensors

CPU = torch.device("cpu")
FEWEST_ROWS = 127  # a model's form is found by trying it, which a few rows would mislead


@torch.no_grad()
def replay(
    evidence: str | Path,
    bottoms: Sequence[nn.Module] | None,
    top: Any,
    *,
    outputs: str | None = None,
    join: str = "concat",
) -> pd.DataFrame:
    """What a model predicts for the inputs in a run's `evidence`, a folder or its file.

    The model is given as to `audit`. Edited features go through `bottoms`, and embeddings straight
    to `top`. Trees get each edited row through their own library. Answers to their splits are
    checked against the honest clients' columns, and their leaves are added up. The model decides
    at the run's threshold, or else at its own if it is an export.

    The evidence's tensors:

    - `sample`, `label`, `outcome`: each pool sample's row in the split, its class, and 0 for wrong,
      1 broken, 2 undecided or 3 proved.
    - `corrupted`, `embeddings`: the clients that first broke a sample, and what the top received.
    - `features.CLIENT.INPUT`: under `features`, each client's features for it, counted from 1.

    Args:
        evidence: The folder that a run's `evidence` named, or the file in it.
        bottoms: A module for each client, in a list or a dict. None for trees on their columns.
        top: A module, a function, a scikit-learn model with `predict_proba`, or trees.
        outputs: "logits" (the default for a module) or "probabilities" (for a function).
        join: As for `audit`.

    Returns:
        A row for each sample that the run broke: `sample`, `label`, the corrupted `clients`, this
        model's `prediction`, and whether it is `flipped`.
    """
    tensors, stored = load_tensors(evidence, "evidence")
    about = upgrade_evidence(stored)
    decision = Decision(**about["decision"]) if about["decision"] else stored_decision(top)
    top = with_join(top, join)
    given = bottoms.values() if isinstance(bottoms, Mapping | nn.ModuleDict) else bottoms
    nets = [] if given is None else list(given)
    shapes = [tuple(shape) for shape in about["shapes"]]
    on_columns = "titles" in about
    if len(nets) != len(shapes) and not on_columns:
        raise UserError(f"The evidence is for {len(shapes)} clients, but got {len(nets)} bottoms.")
    broken = tensors["outcome"] == OUTCOMES.index("broken")
    table = pd.DataFrame({name: tensors[name][broken].numpy() for name in ("sample", "label")})
    members = [np.flatnonzero(corrupted).tolist() for corrupted in tensors["corrupted"]]
    table["clients"] = [client_numbers(clients) for clients in members]
    classes = np.zeros(0, np.int64)
    if on_columns and not table.empty:
        classes = _through_trees(top, tensors, about, decision)
    elif not table.empty:
        rows = np.arange(max(len(table), FEWEST_ROWS)) % len(table)
        with seeded(0), full_precision():
            joined = tensors["embeddings"][rows]
            if about["reach"] == "features":
                joined = _embed(nets, tensors, about["inputs"], rows)
            classes = _predict(top, joined, shapes, outputs, decision)
    table["prediction"] = classes[: len(table)]
    return table.assign(flipped=table["prediction"] != table["label"])


def _through_trees(
    model: Any, tensors: dict[str, Tensor], about: Any, decision: Decision
) -> np.ndarray:
    """For trees on the clients' own columns."""
    rows = tensors["embeddings"].numpy()
    top = top_for(model, about["titles"], rows).at(decision)
    if "leaves" not in tensors:
        return top.classes(top.replay(rows))
    ensemble = top.ensemble
    widths = [width for (width,) in about["shapes"]]
    classes = []
    witnesses = (tensors[name].numpy() for name in ("embeddings", "corrupted", "leaves"))
    for row, corrupted, places in zip(*witnesses, strict=True):
        room = Room.closed(row[None])
        room.answered[:] = np.repeat(corrupted, widths)
        fits = len(places) == len(ensemble.roots)
        if not fits or not np.isin(ensemble.roots + places, reach(ensemble, room).leaves).all():
            raise UserError(
                "The evidence holds answers to the splits of other trees. Replay it on the trees "
                "that were attacked, or attack these."
            )
        leaves = ensemble.roots + places
        if np.array_equal(leaves, ensemble.leaves(row[None])[0]):
            classes.append(top.classes(top.replay(row[None]))[0])
        else:
            classes.append(_class_of_sum(top, ensemble.base + ensemble.value[leaves].sum(0)))
    return np.array(classes)


def _class_of_sum(top: TreeTop, scores: np.ndarray) -> int:
    """A tie goes to the first class, or at a threshold to the positive."""
    positive = top.decision.positive
    if positive is None:
        return int(np.argmax(scores >= scores.max() - TIE))
    is_flagged = scores[positive] - scores[1 - positive] >= top.border - TIE
    return positive if is_flagged else 1 - positive


def _embed(
    nets: Sequence[Any], tensors: dict[str, Tensor], inputs: Any, rows: np.ndarray
) -> Tensor:
    """`inputs` has the names of each bottom's inputs, which are None if they go by position."""
    parts = []
    for number, (net, names) in enumerate(zip(nets, inputs, strict=True), 1):
        keys = [f"features.{number}.{place + 1}" for place in range(len(names))]
        arrays = [tensors[key][rows].numpy() for key in keys]
        share = tuple(arrays) if names[0] is None else dict(zip(names, arrays, strict=True))
        read = read_inputs(share, f"Client {number}'s features", len(rows), True)
        client = OwnClient(unwrapped(net), read, f"Client {number}", device=CPU, found=Findings())
        parts.append(client.embeddings())
    return torch.cat(parts, dim=1).float()


def _predict(
    top: Any, joined: Tensor, shapes: list[tuple[int, ...]], outputs: str | None, decision: Decision
) -> np.ndarray:
    is_object = callable(top) or hasattr(top, "predict_proba")
    if isinstance(top, str | PathLike | TreeLayer) or (not is_object and trees_in(top)):
        rows = joined.numpy()
        trees = top_for(top, None, rows).at(decision)
        return trees.classes(trees.replay(rows))
    found = Findings()
    top = unwrapped(top) if callable(top) else getattr(top, "predict_proba", top)
    probed = joined[:FEWEST_ROWS]
    adapted = adapt_top(top, shapes, probed, labels=None, found=found)
    stated = outputs or ("logits" if isinstance(top, nn.Module) else "probabilities")
    meaning = read_outputs(adapted, probed, stated, found)
    deployed = Deployed(as_deployed(top, adapted, probed), meaning, decision=decision)
    return deployed.decisions(joined)
