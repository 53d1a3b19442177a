"""One call that audits a user's own trained model."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.auditing.identity import describe, identity_of
from vfl_repro.auditing.saving import save
from vfl_repro.bandits import Bandit, EmpiricalMaxTS
from vfl_repro.data.types import Client
from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.attacks.nes import Nes
from vfl_repro.evasion.defenses.harden import hardened_own, note_on
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.deliverables import Deliverables
from vfl_repro.evasion.rounds.campaign import Campaign
from vfl_repro.evasion.rounds.metrics import plain_accuracy
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.settings import Settings
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import own_victim
from vfl_repro.federation.own import validate
from vfl_repro.records.record import Record, plain
from vfl_repro.support import cache
from vfl_repro.support.files import destination
from vfl_repro.support.runtime import choose_device


@torch.inference_mode(False)  # the white-box attack and some defences need gradients
def audit(
    bottoms: Sequence[nn.Module],
    top: Callable[[Any], Any],
    features: Sequence[Any],
    labels: Any,
    *,
    threat: Threat | None = None,
    attack: Attack | None = None,
    bandit: Bandit | None = None,
    defense: Server | Hardening | None = None,
    outputs: str | None = None,
    client_names: Sequence[str] | None = None,
    training_features: Sequence[Any] | None = None,
    output_dir: str | Path | None = None,
    device: str = "auto",
    training_labels: Any = None,
    export: str | Path | None = None,
    evidence: str | Path | None = None,
    **settings: Any,
) -> Record:
    """Find which clients are the most exposed, how often an attack succeeds, and at what cost.

    `bottoms` has a module, and `features` an array or frame of test samples, for each client; a
    bottom with several inputs gets a tuple or dict of them. `labels` are class numbers from 0.
    `top` takes the embeddings: a module, by default giving logits, or any function, by default
    giving probabilities; `outputs` says otherwise. The model is probed first, and one `UserError`
    lists all that would make a number wrong. Modules are copied, so yours stay as they are.
    Defences that calibrate need `training_features`. With `output_dir`, the run record and its
    report are written there. A defence in training also needs `training_labels`, and trains a
    copy of the model. `export` and `evidence` are folders for `load_model` and `replay`.

    `settings` are the config keys rounds, batch_size, seed, attack_seed, pool, resample,
    pool_seed, measure_arms, store, fast, chunk, certify, cross_check and bracket.
    """
    started = time.perf_counter()
    if unknown := sorted(settings.keys() - asdict(Settings()).keys()):
        raise UserError(f"Unknown settings {unknown}. Use: {', '.join(asdict(Settings()))}.")
    threat = (threat or Threat()).for_model(built_in=False)
    chosen = Settings(**settings)
    bandit = bandit or EmpiricalMaxTS()
    attack = attack or Nes()
    defense = defense or Server()
    parts = {"bandit": bandit, "attack": attack, "defense": defense}
    config = {name: describe(part) for name, part in parts.items()}
    keys, bottoms, features, training_features = _per_client(bottoms, features, training_features)
    numbers = [f"client {number}" for number in range(1, len(bottoms) + 1)]
    names = list(map(str, keys or numbers if client_names is None else client_names))
    trained_on = features if training_features is None else training_features
    if not len(bottoms) == len(features) == len(names) == len(trained_on):
        raise UserError(
            f"There are {len(bottoms)} bottom models, {len(features)} feature arrays and "
            f"{len(names)} client names. Give one of each per client, also for training_features."
        )
    # Copies, since a run leaves its state in these.
    hardening = defense.against(threat, names) if isinstance(defense, Hardening) else None
    server = Server() if isinstance(defense, Hardening) else copy.deepcopy(defense)
    campaign = Campaign(names, copy.deepcopy(bandit), copy.deepcopy(attack), server, threat, chosen)
    folder = None if output_dir is None else Path(output_dir)
    deliverables = Deliverables(
        destination("export", export, folder), destination("evidence", evidence, folder)
    )
    if output_dir is not None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)

    own = validate(
        bottoms,
        top,
        features,
        labels,
        names=names,
        device=choose_device(device),
        outputs=outputs,
        training=training_features,
        training_labels=training_labels,
    )
    given = own_victim(own, [Client(name) for name in names])
    identity = identity_of(parts, own, given, threat)
    victim = given if hardening is None else hardened_own(own, given, hardening)
    deliverables.check(victim)
    record = campaign.run(victim, class_names=own.class_names, witnesses=deliverables.witnesses)
    if hardening is not None:
        record.notes.insert(0, note_on(hardening, retrained=True))
    if victim is not given or threat.reach == "any":
        record.metrics["undefended_accuracy"] = plain_accuracy(given)
    deliverables.write(record, victim, threat, server, None)

    record.metrics = plain(record.metrics)
    record.identity = identity
    record.notes = [*own.notes, *record.notes]
    record.data_checksum = cache.digest(own.test.features, own.test.labels)
    record.config = plain({"study": "evasion", "threat": asdict(threat), **asdict(chosen)}) | config
    record.choices = {name: type(part).__name__ for name, part in parts.items()}
    record.seconds = round(time.perf_counter() - started, 3)
    if output_dir is not None:
        save(Path(output_dir), record)
    return record


def _per_client(bottoms: Any, *others: Any) -> list[Any]:
    """Lists in the clients' order. With `bottoms` by name, the others may be by name too."""
    names = list(bottoms) if isinstance(bottoms, Mapping | nn.ModuleDict) else None
    lists: list[Any] = []
    for given in (bottoms, *others):
        if isinstance(given, Mapping | nn.ModuleDict):
            if names is None or set(given) != set(names):
                raise UserError(
                    "To give clients by name, use the same keys for the bottoms and the features."
                )
            given = [given[name] for name in names]
        elif given is not None and not isinstance(
            given, Sequence | nn.ModuleList | np.ndarray | Tensor
        ):
            raise UserError(
                f"Got one {type(given).__name__} where a list is needed. Give one bottom model and "
                "one array of features per client."
            )
        lists.append(given)
    return [names, *lists]
