"""The dataset and model of a config, as the subject of an audit."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from hydra.core.hydra_config import HydraConfig

from vfl_repro.auditing.subject import Fix, Subject
from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.harden import hardened_own, hardened_victim, note_on
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.batches import arrays_of
from vfl_repro.federation.own import EvasionModel, Validated
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.models.exported import architecture
from vfl_repro.studies.evasion import plain_victim
from vfl_repro.studies.inference import trainable_model
from vfl_repro.studies.job import Job
from vfl_repro.support.runtime import choose_device

# Overrides that a recommended command leaves out.
NOT_REPEATED = re.compile(r"[+~]*(defense|require|minutes|export|fixes)\b")
VOTES_WIDTH = 96  # what defense=bounded_vote makes of model.width


class AuditedJob(Subject):
    def __init__(self, job: Job, data: VerticalData) -> None:
        self.job = replace(job, config=job.config | {"split": "test"})
        self.data = data
        self.clients = data.clients
        self.class_names = data.class_names
        self.device = choose_device(job.config["device"])
        self.notes = list(data.notes)
        self.model = job.build("model", EvasionModel)
        self.architecture = architecture(self.model, job.config["model"], data)

    @cached_property
    def _plain(self) -> tuple[Victim, Validated | None]:
        victim, notes, own = plain_victim(self.job, self.data, self.model)
        self.notes += notes
        return victim, own

    def victim(self, defense: Hardening | None, fix: Fix | None = None) -> Victim:
        if defense is None:
            return self._plain[0]
        model = self._model_for(fix)
        if isinstance(model, TrainedModel):
            self.notes += [] if fix else [*model.notes(), note_on(defense, retrained=False)]
            return hardened_victim(model, defense, self.data, self.data.test, self.device)
        plain, own = self._plain
        assert own is not None
        self.notes += [] if fix else [note_on(defense, retrained=True)]
        return hardened_own(own, plain, defense)

    def _model_for(self, fix: Fix | None) -> EvasionModel:
        if not (fix and fix.name == "bounded_vote" and self.job.choices.get("model") == "small"):
            return self.model
        if any(item.lstrip("+").startswith("model.width=") for item in self.job.overrides):
            return self.model
        config = self.job.config
        config = config | {"model": config["model"] | {"width": VOTES_WIDTH}}
        return replace(self.job, config=config).build("model", EvasionModel)

    def validation(self) -> Split:
        split = self.data.validation
        own = self._plain[1]
        if own is None:
            return split
        pairs = zip(split.features, own.test.features, strict=True)
        return Split(tuple(x.astype(arrays_of(like)[0].dtype) for x, like in pairs), split.labels)

    def trainable(self) -> tuple[TrainedModel, VerticalData]:
        if not isinstance(self.model, TrainedModel) and not hasattr(self.model, "network"):
            raise UserError(
                "This model comes trained, without a way to train it again. Use model=own, or "
                "model=architecture."
            )
        return trainable_model(self.job), self.data

    def command(self, fix: Fix, threat: Mapping[str, Any]) -> str:
        changed = {f"threat.{key}": value for key, value in threat.items()}
        added = [*fix.overrides, *(f"{key}={value}" for key, value in changed.items())]
        if "model" not in self.job.choices:  # a stored config.yaml, which has no groups to choose
            return f"Add to the command that made this config: {shlex.join(added)}"
        kept = [
            item
            for item in self.job.overrides
            if not NOT_REPEATED.match(item) and item.lstrip("+").partition("=")[0] not in changed
        ]
        return shlex.join(["vfl-repro", *_config_folders(), *kept, *added])


def _config_folders() -> list[str]:
    sources = HydraConfig.get().runtime.config_sources if HydraConfig.initialized() else []
    return [f"--config-dir={one.path}" for one in sources if one.provider == "command-line"]
