"""Sending a run's evidence through a model, with none of the attack's machinery."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.evasion.deliverables import OUTCOMES
from vfl_repro.evasion.rounds.metrics import client_numbers
from vfl_repro.federation.batches import EVALUATION_BATCH
from vfl_repro.federation.own.arrays import read_inputs
from vfl_repro.federation.own.bottoms import OwnClient
from vfl_repro.federation.own.copies import unwrapped
from vfl_repro.federation.own.findings import Findings
from vfl_repro.federation.own.labels import predictions
from vfl_repro.federation.own.top import adapt_top, read_outputs
from vfl_repro.support.runtime import full_precision, seeded
from vfl_repro.support.tensor_files import load_tensors

CPU = torch.device("cpu")
FEWEST_ROWS = 127  # a model's form is found by trying it, which a few rows would mislead


@torch.no_grad()
def replay(
    evidence: str | Path,
    bottoms: Sequence[nn.Module],
    top: Callable[[Any], Any],
    *,
    outputs: str | None = None,
) -> pd.DataFrame:
    """What a model predicts for the inputs in a run's `evidence`, a folder or its file.

    The model is given as to `audit`. Edited features go through `bottoms`, and embeddings straight
    to `top`. Returns a row for each sample that the run broke: `sample`, `label`, the corrupted
    `clients`, this model's `prediction`, and whether it is `flipped`.
    """
    tensors, about = load_tensors(evidence, "evidence")
    broken = tensors["outcome"] == OUTCOMES.index("broken")
    table = pd.DataFrame({name: tensors[name][broken].numpy() for name in ("sample", "label")})
    table["clients"] = [client_numbers(np.flatnonzero(x).tolist()) for x in tensors["corrupted"]]
    table["prediction"] = np.zeros(0, np.int64) if table.empty else 0
    nets = list(bottoms.values() if isinstance(bottoms, Mapping | nn.ModuleDict) else bottoms)
    if len(nets) != len(about["shapes"]):
        raise UserError(
            f"The evidence is for {len(about['shapes'])} clients, but got {len(nets)} bottoms."
        )
    if not table.empty:
        rows = np.arange(max(len(table), FEWEST_ROWS)) % len(table)
        found = Findings()
        with seeded(0), full_precision():
            joined = tensors["embeddings"][rows]
            if about["reach"] == "features":
                joined = _embed(nets, tensors, about["inputs"], rows, found)
            classes = _predict(top, joined, [*map(tuple, about["shapes"])], outputs, found)
        table["prediction"] = classes[: len(table)]
    return table.assign(flipped=table["prediction"] != table["label"])


def _embed(
    nets: Sequence[Any], tensors: dict[str, Tensor], inputs: Any, rows: np.ndarray, found: Findings
) -> Tensor:
    parts = []
    for number, (net, names) in enumerate(zip(nets, inputs, strict=True), 1):
        arrays = [tensors[f"features.{number}.{k + 1}"][rows].numpy() for k in range(len(names))]
        share = tuple(arrays) if names[0] is None else dict(zip(names, arrays, strict=True))
        read = read_inputs(share, f"Client {number}'s features", len(rows), True)
        parts.append(OwnClient(unwrapped(net), read, f"Client {number}", CPU, found).embeddings())
    return torch.cat(parts, dim=1).float()


def _predict(
    top: Any, joined: Tensor, shapes: list[tuple[int, ...]], outputs: str | None, found: Findings
) -> np.ndarray:
    top = unwrapped(top) if callable(top) else getattr(top, "predict_proba", top)
    adapted = adapt_top(top, shapes, joined[:FEWEST_ROWS], None, found)
    stated = outputs or ("logits" if isinstance(top, nn.Module) else "probabilities")
    meaning = read_outputs(adapted, joined[:FEWEST_ROWS], stated, found)
    scores = torch.cat([adapted(batch) for batch in joined.split(EVALUATION_BATCH)])
    return predictions(scores.numpy(), meaning)
