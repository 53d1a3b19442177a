"""What a run hands over beside its record: the model, and the evidence.

The evidence is what each success sent, kept so that it can be replayed outside the oracle.
"""

from collections.abc import Sequence
from dataclasses import replace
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
from vfl_repro.evasion.victim import Source, Victim
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.models.exported import save_model
from vfl_repro.models.hardened import with_clip
from vfl_repro.models.trees.stored import TreeLayer
from vfl_repro.models.trees.top import trees_of
from vfl_repro.records.record import Record
from vfl_repro.support.files import sha256
from vfl_repro.support.tensor_files import prepare, save_tensors

OUTCOMES = ("wrong", "broken", "undecided", "proved")  # numbered so in the evidence


class Witness(NamedTuple):
    """The joined embedding that the top received, and any inputs that the `members` edited.

    Where they answered the splits of trees freely, `leaves` has the node reached in each tree.
    """

    members: Sequence[int]
    embedding: Tensor
    features: list[list[Tensor]] | None
    leaves: np.ndarray | None = None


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
        """`points` has a perturbation for each of the test samples `rows`, within `allowed`."""
        new = [place for place in np.flatnonzero(success) if rows[place] not in self.found]
        if not new:
            return
        places = torch.as_tensor(np.array(new), device=points.device)
        clean = victim.embeddings[rows]
        sent = allowed.sent(clean, victim.columns(members), places, points[places, None]).squeeze(1)
        edited = allowed.features(places, points[places]) if isinstance(allowed, Edits) else None
        for number, row in enumerate(rows[new].tolist()):
            features = None
            if edited is not None:
                features = [[values[number] for values in inputs] for inputs in edited]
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
            tensors |= _features_sent(source, rows, found)
        if space.threat.reach == "any" and victim.answers_splits:
            tensors["leaves"] = _leaves_reached(victim, embeddings, found)
        about: dict[str, Any] = {"reach": space.threat.reach, "shapes": [], "inputs": []}
        about["decision"] = victim.decision.stored()
        for bottom, width in zip(source.bottoms, victim.widths, strict=True):
            about["shapes"].append(bottom.shape if isinstance(bottom, OwnBottom) else [width])
            about["inputs"].append(bottom.names if isinstance(bottom, OwnBottom) else [None])
        if victim.trees and victim.answers_splits:
            layout = victim.trees.layout
            about["titles"] = layout and [column.title for column in layout.columns]
        save_tensors(path, "evidence", tensors, about)


def _leaves_reached(victim: Victim, embeddings: Tensor, found: list[Witness]) -> Tensor:
    """(witnesses, trees), each counted from its tree's root."""
    assert victim.trees is not None
    ensemble = victim.trees.ensemble
    leaves = ensemble.leaves(embeddings.cpu().numpy())
    for number, witness in enumerate(found):
        if witness.leaves is not None:
            leaves[number] = witness.leaves
    return torch.as_tensor(leaves - ensemble.roots)


def _features_sent(source: Source, rows: np.ndarray, found: list[Witness]) -> dict[str, Tensor]:
    """Every client's inputs for these test samples, edited where their witnesses say so."""
    shares = [source.inputs(client, rows) for client in range(len(source.bottoms))]
    for number, witness in enumerate(found):
        for member, edited in zip(witness.members, witness.features or (), strict=True):
            for whole, row in zip(shares[member], edited, strict=True):
                whole[number] = row
    return {
        f"features.{client}.{place}": values
        for client, inputs in enumerate(shares, 1)
        for place, values in enumerate(inputs, 1)
    }


def _as_exported(space: Space) -> nn.Module:
    """The top, with the clip that the threat assumed. Trees take it into their splits."""
    top = space.victim.top.model
    trees = trees_of(top)
    if trees is None:
        assert isinstance(top, nn.Module)
        return with_clip(top, *space.ranges) if space.clips else top
    if space.clips:
        low, high = (end.cpu().numpy() for end in space.ranges)
        trees = replace(trees, ensemble=trees.ensemble.clipped(low, high))
    return TreeLayer(trees)


class Deliverables:
    """The files that a run is to write, each a path or None. They are checked before training."""

    def __init__(self, export: Path | None, evidence: Path | None) -> None:
        paths = {"export": export, "evidence": evidence}
        self.paths = {kind: path for kind, path in paths.items() if path is not None}
        for kind, path in self.paths.items():
            prepare(path, kind)
        self.witnesses = None if evidence is None else Witnesses()

    def check(self, victim: Victim) -> None:
        """Refuse before the attack a model that cannot be exported."""
        assert victim.source is not None
        nets = [getattr(bottom, "net", bottom) for bottom in victim.source.bottoms]
        trees = trees_of(victim.top.model)
        if trees is None:
            nets.append(getattr(victim.top.model, "net", victim.top.model))
        elif "export" in self.paths and trees.doubt:
            raise UserError(f"These trees cannot be exported as they are deployed. {trees.doubt}")
        if "export" in self.paths and not all(isinstance(net, nn.Module) for net in nets):
            raise UserError("export needs bottoms and a top that are torch modules, not functions.")

    def write(
        self, record: Record, victim: Victim, threat: Threat, server: Server, origin: dict[str, Any]
    ) -> None:
        """Write the files, and put their hashes into the record."""
        if not self.paths:
            return
        space = Space(victim, threat)
        bottoms = space.source.bottoms
        if "export" in self.paths:
            about = {**origin, "clients": record.details["client_names"]}
            top = _as_exported(space)
            save_model(self.paths["export"], bottoms, top, victim.top.outputs, about=about)
        if self.witnesses is not None:
            self.witnesses.save(self.paths["evidence"], space, record.tables["samples"])
        record.details["outputs"] = {kind: sha256(path) for kind, path in self.paths.items()}
        if not server.is_undefended:
            record.notes.append(
                f"{type(server).__name__} acts when the server answers, so it is no part of an "
                "exported model or of a replay. Their results are those without it."
            )
