"""What a run hands over beside its record: the model, and the evidence.

What each success sent, kept so that it can be replayed outside the oracle.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.evasion.edits import Edits
from vfl_repro.evasion.reach import Space
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Box, Threat
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.models.exported import save_model
from vfl_repro.models.hardened import with_clip
from vfl_repro.records.record import Record
from vfl_repro.support.files import sha256
from vfl_repro.support.tensor_files import prepare, save_tensors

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
        victim = space.victim
        source = space.source
        rows = samples["sample"][samples["outcome"] == "broken"].to_numpy()
        found = [self.found[row] for row in rows.tolist()]
        corrupted = torch.zeros(len(rows), len(victim.widths), dtype=torch.bool)
        embeddings = victim.embeddings[rows.tolist()]
        for number, witness in enumerate(found):
            corrupted[number, list(witness.members)] = True
            embeddings[number] = witness.embedding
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


class Deliverables:
    """Each is a file's path, or None. They are checked when this is made, before any training."""

    def __init__(self, export: Path | None, evidence: Path | None) -> None:
        paths = {"export": export, "evidence": evidence}
        self.paths = {kind: path for kind, path in paths.items() if path is not None}
        for kind, path in self.paths.items():
            prepare(path, kind)
        self.witnesses = None if evidence is None else Witnesses()

    def check(self, victim: Victim) -> None:
        assert victim.source is not None
        nets = [getattr(bottom, "net", bottom) for bottom in victim.source.bottoms]
        nets.append(getattr(victim.top.model, "net", victim.top.model))
        if "export" in self.paths and not all(isinstance(net, nn.Module) for net in nets):
            raise UserError("export needs bottoms and a top that are torch modules, not functions.")

    def write(
        self, record: Record, victim: Victim, threat: Threat, server: Server, architecture: Any
    ) -> None:
        if not self.paths:
            return
        space = Space(victim, threat)
        bottoms = space.source.bottoms
        top = victim.top.model
        if "export" in self.paths:
            assert isinstance(top, nn.Module)
            about = {"architecture": architecture, "clients": record.details["client_names"]}
            top = with_clip(top, *space.ranges) if space.clips else top
            save_model(self.paths["export"], bottoms, top, victim.top.outputs, about)
        if self.witnesses is not None:
            self.witnesses.save(self.paths["evidence"], space, record.tables["samples"])
        record.details["outputs"] = {kind: sha256(path) for kind, path in self.paths.items()}
        if type(server) is not Server:
            record.notes.append(
                f"{type(server).__name__} acts when the server answers, so it is no part of an "
                "exported model or of a replay. Their results are those without it."
            )
