"""What each success sent, kept so that it can be replayed outside the oracle."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vfl_repro.evasion.reach import Box
from vfl_repro.evasion.reach.edits import Edits
from vfl_repro.evasion.reach.space import Space
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.support.tensor_files import save_tensors

OUTCOMES = ("wrong", "broken", "undecided", "proved")


class Witness(NamedTuple):
    """The joined embedding that the top received, and any inputs that the `members` edited."""

    members: Sequence[int]
    embedding: Tensor
    features: list[list[Tensor]] | None


class Witnesses:
    """Each test sample's first success."""

    def __init__(self) -> None:
        self.found: dict[int, Witness] = {}

    def keep(
        self,
        victim: Victim,
        members: Sequence[int],
        rows: np.ndarray,
        success: np.ndarray,
        allowed: Box,
        points: Tensor,
    ) -> None:
        new = [place for place in np.flatnonzero(success) if rows[place] not in self.found]
        if not new:
            return
        places = torch.as_tensor(np.array(new), device=points.device)
        sent = allowed.received(victim.embeddings[rows])[places]
        sent[:, victim.columns(members)] += allowed.offsets(places, points[places, None]).squeeze(1)
        edited = allowed.features(places, points[places]) if isinstance(allowed, Edits) else None
        for number, row in enumerate(rows[new].tolist()):
            features = edited and [[x[number] for x in inputs] for inputs in edited]
            self.found[row] = Witness(members, sent[number], features)

    def save(self, path: Path, space: Space, samples: pd.DataFrame) -> None:
        """`samples` is the record's table. Only the broken ones have inputs."""
        victim, source = space.victim, space.source
        rows = samples["sample"][samples["outcome"] == "broken"].to_numpy()
        found = [self.found[row] for row in rows.tolist()]
        corrupted = torch.zeros(len(rows), len(victim.widths), dtype=torch.bool)
        embeddings = victim.embeddings[rows.tolist()]
        for number, witness in enumerate(found):
            corrupted[number, list(witness.members)], embeddings[number] = True, witness.embedding
        tensors = {name: torch.tensor(samples[name].tolist()) for name in ("sample", "label")}
        tensors["outcome"] = torch.tensor(samples["outcome"].map(OUTCOMES.index).tolist())
        tensors |= {"corrupted": corrupted, "embeddings": embeddings}
        if space.threat.reach == "features":
            shares = [source.inputs(client, rows) for client in range(len(victim.widths))]
            for number, witness in enumerate(found):
                for member, edited in zip(witness.members, witness.features or (), strict=True):
                    for whole, row in zip(shares[member], edited, strict=True):
                        whole[number] = row
            for client, inputs in enumerate(shares, 1):
                tensors |= {f"features.{client}.{k}": x for k, x in enumerate(inputs, 1)}
        pairs = zip(source.bottoms, victim.widths, strict=True)
        about = {
            "reach": space.threat.reach,
            "shapes": [x.shape if isinstance(x, OwnBottom) else [width] for x, width in pairs],
            "inputs": [x.names if isinstance(x, OwnBottom) else [None] for x in source.bottoms],
        }
        save_tensors(path, "evidence", tensors, about)
