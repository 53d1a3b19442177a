"""What a run hands over beside its record: the model, and the evidence."""

from pathlib import Path
from typing import Any

from torch import nn

from vfl_repro.errors import UserError
from vfl_repro.evasion.reach.space import Space
from vfl_repro.evasion.rounds.evidence import Witnesses
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim
from vfl_repro.models.exported import save_model
from vfl_repro.models.hardened import with_clip
from vfl_repro.records.record import Record
from vfl_repro.support.files import sha256
from vfl_repro.support.tensor_files import prepare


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
        bottoms, top = space.source.bottoms, victim.top.model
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
