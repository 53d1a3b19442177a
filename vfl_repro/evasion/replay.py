"""Sending a run's evidence through a model, with none of the attack's machinery."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.evasion.deliverables import OUTCOMES
from vfl_repro.evasion.rounds.metrics import client_numbers
from vfl_repro.federation.own.arrays import read_inputs
from vfl_repro.federation.own.bottoms import OwnClient
from vfl_repro.federation.own.copies import unwrapped
from vfl_repro.federation.own.findings import Findings
from vfl_repro.federation.own.joins import with_join
from vfl_repro.federation.own.top import adapt_top, as_deployed, read_outputs
from vfl_repro.federation.own.validator import Deployed
from vfl_repro.support.runtime import full_precision, seeded
from vfl_repro.support.tensor_files import load_tensors

CPU = torch.device("cpu")
FEWEST_ROWS = 127  # a model's form is found by trying it, which a few rows would mislead


@torch.no_grad()
def replay(
    evidence: str | Path,
    bottoms: Sequence[nn.Module],
    top: Any,
    *,
    outputs: str | None = None,
    join: str = "concat",
) -> pd.DataFrame:
    """What a model predicts for the inputs in a run's `evidence`, a folder or its file.

    The model is given as to `audit`. Edited features go through `bottoms`, and embeddings straight
    to `top`.

    Args:
        evidence: The folder that a run's `evidence` named, or the file in it.
        bottoms: A module for each client, in a list or a dict.
        top: A module, a function, or a scikit-learn model with `predict_proba`.
        outputs: "logits" (the default for a module) or "probabilities" (for a function).
        join: As for `audit`.

    Returns:
        A row for each sample that the run broke: `sample`, `label`, the corrupted `clients`, this
        model's `prediction`, and whether it is `flipped`.
    """
    top = with_join(top, join)
    tensors, about = load_tensors(evidence, "evidence")
    nets = list(bottoms.values() if isinstance(bottoms, Mapping | nn.ModuleDict) else bottoms)
    shapes = [tuple(shape) for shape in about["shapes"]]
    if len(nets) != len(shapes):
        raise UserError(f"The evidence is for {len(shapes)} clients, but got {len(nets)} bottoms.")
    broken = tensors["outcome"] == OUTCOMES.index("broken")
    table = pd.DataFrame({name: tensors[name][broken].numpy() for name in ("sample", "label")})
    members = [np.flatnonzero(corrupted).tolist() for corrupted in tensors["corrupted"]]
    table["clients"] = [client_numbers(clients) for clients in members]
    classes = np.zeros(0, np.int64)
    if not table.empty:
        rows = np.arange(max(len(table), FEWEST_ROWS)) % len(table)
        with seeded(0), full_precision():
            joined = tensors["embeddings"][rows]
            if about["reach"] == "features":
                joined = _embed(nets, tensors, about["inputs"], rows)
            classes = _predict(top, joined, shapes, outputs)
    table["prediction"] = classes[: len(table)]
    return table.assign(flipped=table["prediction"] != table["label"])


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
    top: Any, joined: Tensor, shapes: list[tuple[int, ...]], outputs: str | None
) -> np.ndarray:
    found = Findings()
    top = unwrapped(top) if callable(top) else getattr(top, "predict_proba", top)
    probed = joined[:FEWEST_ROWS]
    adapted = adapt_top(top, shapes, probed, labels=None, found=found)
    stated = outputs or ("logits" if isinstance(top, nn.Module) else "probabilities")
    meaning = read_outputs(adapted, probed, stated, found)
    return Deployed(as_deployed(top, adapted, probed), meaning).decisions(joined)
