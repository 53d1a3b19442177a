"""One call for the full audit of a user's own model."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from vfl_repro.auditing.evasion import _per_client
from vfl_repro.auditing.findings import record_of
from vfl_repro.auditing.identity import describe, identity_of
from vfl_repro.auditing.inference import _client, _prepared
from vfl_repro.auditing.plan import PLAN_KEYS, Plan, Scope, read_threat
from vfl_repro.auditing.run import Audit
from vfl_repro.auditing.saving import save
from vfl_repro.auditing.steps import Steps
from vfl_repro.auditing.subject import Fix, Subject, auditable
from vfl_repro.data.splits import stratified_order
from vfl_repro.data.types import Client, Split, VerticalData
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.evasion.defenses.harden import hardened_own, note_on
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.deliverables import Deliverables
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim, own_victim
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.own import Validated, validate
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.architectures import OwnArchitecture, require_modules
from vfl_repro.records.record import Record, plain
from vfl_repro.support import cache
from vfl_repro.support.files import destination
from vfl_repro.support.runtime import choose_device

HELD_OUT = 0.2  # of the training rows, on which a defence is chosen and not trained
NO_TRAINING = "It needs a training. Pass training_features and training_labels."


@torch.inference_mode(False)
@torch.enable_grad()
def audit_federation(
    bottoms: Sequence[nn.Module] | Mapping[str, nn.Module],
    top: Callable[[Any], Any],
    features: Sequence[Any] | Mapping[str, Any],
    labels: Any,
    *,
    training_features: Sequence[Any] | Mapping[str, Any] | None = None,
    training_labels: Any = None,
    threat: Threat | Mapping[str, Any] | None = None,
    defense: TrainingDefense | None = None,
    outputs: str | None = None,
    client_names: Sequence[str] | None = None,
    output_dir: str | Path | None = None,
    export: str | Path | None = None,
    device: str = "auto",
    **settings: Any,
) -> Record:
    """Find which party can do what to your model, what can be proved, and which change helps.

    The model and its test samples are given as to `audit`, and stay as they are. With the training
    rows, copies are also trained, to measure leaks and to try defences. `threat` is a dict of
    changes to the audit's defaults, such as `{"trusted": ["bank"]}`, or a whole `Threat`.

    `settings` are the config keys checks, fixes, betas, minutes, precision, pool, examples, seed
    and require. `metrics["passed"]` says whether the requirements hold. With `output_dir`, the
    record and report.html are written there.
    """
    started = time.perf_counter()
    for key in settings.keys() - PLAN_KEYS:
        hint = did_you_mean(key, PLAN_KEYS)
        raise UserError(f"{key} is not a setting. Use any of: {', '.join(PLAN_KEYS)}.{hint}")
    plan = Plan(**settings)
    folder = None if output_dir is None else Path(output_dir)
    steps = Steps(plan.minutes)
    path = destination("export", export, folder)
    keys, bottoms, features, training = _per_client(bottoms, features, training_features)
    numbers = [f"client {number}" for number in range(1, len(bottoms) + 1)]
    names = list(map(str, keys or numbers if client_names is None else client_names))
    if len({len(x) for x in (bottoms, features, names, training) if x is not None}) > 1:
        raise UserError(
            f"There are {len(bottoms)} bottom models, {len(features)} feature arrays and "
            f"{len(names)} client names. Give one of each per client, also for training_features."
        )
    scope = Scope(threat, names, built_in=False)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    chosen = choose_device(device)
    how = {"outputs": outputs, "training": training, "training_labels": training_labels}
    own = validate(bottoms, top, features, labels, names=names, device=chosen, **how)
    given = list(bottoms), top, training, training_labels
    clients = tuple(map(_named, names, features, own.test.features))
    subject = _OwnModel(own, clients, given, scope, plan.seed)
    identity = identity_of({"defense": defense or Server()}, own, subject.plain, scope.threat)

    record = examine(subject, scope, plan, defense, steps, path)
    record.metrics = plain(record.metrics)
    record.identity = identity
    record.data_checksum = cache.digest(own.test.features, own.test.labels)
    config = {key: getattr(plan, key) for key in PLAN_KEYS} | {"threat": asdict(scope.threat)}
    record.config = plain({"study": "audit", **config, "defense": defense and describe(defense)})
    record.choices = {"defense": "none" if defense is None else type(defense).__name__}
    record.seconds = round(time.perf_counter() - started, 3)
    if folder is not None:
        save(folder, record)
    return record


def examine(
    subject: Subject, scope: Scope, plan: Plan, defense: Any, steps: Steps, export: Path | None
) -> Record:
    """The command and the Python call both end up here."""
    defense = auditable(defense)
    if export and defense is not None and defense.protects != "decisions":
        raise UserError(
            "export takes a defence against evasion, or none. A defence against a leak acts while "
            "the model trains, so make that change in your own training, and leave export out."
        )
    deliverables = Deliverables(export, None)
    audit = Audit(subject, scope, plan, defense, steps)
    deliverables.check(audit.target.victim)
    audit.run()
    record = record_of(audit)
    deliverables.write(record, audit.target.victim, scope.threat, Server(), subject.architecture)
    return record


def _named(name: str, given: Any, share: Any) -> Client:
    return Client(name) if isinstance(share, tuple) else _client(name, given, share)


class _OwnModel(Subject):
    def __init__(
        self, own: Validated, clients: tuple[Client, ...], given: Any, scope: Scope, seed: int
    ) -> None:
        self.own = own
        self.clients = clients
        self.given = given
        self.seed = seed
        usual = asdict(read_threat(None)[0].for_model(built_in=False))
        self.threat = {k: v for k, v in asdict(scope.threat).items() if v != usual[k]}
        self.plain = own_victim(own, clients)
        self.class_names = tuple(own.class_names or map(str, range(self.plain.classes)))
        self.device = self.plain.embeddings.device
        self.notes = list(own.notes)
        if own.training is None:
            self.notes.append(
                "Stand-in: the ranges are those of the test samples, which are narrower than in "
                "training, so the exposure may be understated. Pass training_features."
            )

    @cached_property
    def _training(self) -> tuple[Split, Split]:
        """The rows that a defence trains on, and those held out."""
        shares = self.own.training
        labels = self.own.training_labels
        if shares is None or labels is None:
            raise UserError(NO_TRAINING)
        order = stratified_order(labels, self.seed)
        held, kept = np.split(order, [max(1, round(HELD_OUT * len(order)))])
        first, second = (
            Split(tuple(_rows(share, rows) for share in shares), labels[rows])
            for rows in (kept, held)
        )
        return first, second

    def victim(self, defense: Hardening | None, fix: Fix | None = None) -> Victim:
        if defense is None:
            return self.plain
        train = self._training[0]
        self.notes += [] if fix else [note_on(defense, retrained=True)]
        own = replace(self.own, training=list(train.features), training_labels=train.labels)
        return hardened_own(own, self.plain, defense)

    def validation(self) -> Split:
        return self._training[1]

    def trainable(self) -> tuple[TrainedModel, VerticalData]:
        bottoms, top, features, labels = self.given
        if features is None or labels is None:
            raise UserError(NO_TRAINING)
        require_modules([*bottoms, top])
        names = [client.name for client in self.clients]
        outputs = self.own.outputs
        nets, data = _prepared(
            list(bottoms), top, list(features), labels, names, outputs, self.seed
        )
        network = SimpleNamespace(bottoms=nets, top=top)
        return OwnArchitecture(network, outputs, seed=self.seed), data

    def command(self, fix: Fix, threat: Mapping[str, Any]) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in fix.settings.items())
        package = re.sub(r"(evasion|inference)\..*", r"\1", fix.kind.__module__)
        changes = f", threat={self.threat | dict(threat)!r}" if threat else ""
        return f"audit_federation(..., defense={package}.{fix.kind.__name__}({settings}){changes})"


def _rows(share: Any, rows: np.ndarray) -> Any:
    return tuple(one[rows] for one in share) if isinstance(share, tuple) else share[rows]
