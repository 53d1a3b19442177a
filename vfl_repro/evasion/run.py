"""One evasion run, from a subject to its record, and the time that it would take."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from vfl_repro.bandits import Bandit
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.defenses.harden import hardened, note_on
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.deliverables import Deliverables
from vfl_repro.evasion.rounds.campaign import Campaign
from vfl_repro.evasion.rounds.metrics import plain_accuracy
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.victim import victim_of
from vfl_repro.federation.batches import take
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.trained import MIN_EPOCHS
from vfl_repro.models.exported import origin_of
from vfl_repro.models.reference import regression_accuracy
from vfl_repro.records.declaration import Context, Probes
from vfl_repro.records.notes import PROTOCOL, Note
from vfl_repro.records.record import Record

if TYPE_CHECKING:
    from vfl_repro.evasion.study import EvasionStudy

PROBE_ROWS = 128
TRAINING_PASSES = 4  # forward passes that one training step costs, about


def attack_subject(study: "EvasionStudy", subject: Subject, context: Context) -> Record:
    subject.decide(study.positive, study.threshold)
    threat = study.threat.for_model(subject.is_built_in)
    if isinstance(study.defense, Hardening):
        hardening = study.defense.against(threat, subject.names)
        server = Server()
    else:
        hardening = None
        server = context.part("defense", study.defense or Server(), Server)
    campaign = Campaign(
        subject.names,
        bandit=context.part("bandit", study.bandit, Bandit),
        attack=context.part("attack", study.attack, Attack),
        server=server,
        threat=threat,
        settings=study.round_settings,
    )
    deliverables = Deliverables(**study.destinations(context))

    frozen = subject.frozen(study.split)
    notes = [*subject.notes, *frozen.notes]
    victim = plain = victim_of(frozen, subject.clients)
    if hardening is not None:
        victim = hardened(subject, hardening, study.split)
        notes.append(note_on(hardening, subject))
    deliverables.check(victim)
    record = campaign.run(victim, context.tracker, subject.class_names, deliverables.witnesses)
    if victim is not plain or threat.reach == "any":
        record.metrics["undefended_accuracy"] = plain_accuracy(plain)
    if study.regression:
        record.metrics["regression_accuracy"] = regression_accuracy(subject.data)
    record.details["decision"] = subject.decision.described(subject.class_names)
    deliverables.write(record, victim, threat, server, origin=origin_of(subject))
    record.notes = [*notes, *record.notes, *_notes_on_splits(study, subject)]
    return record


def _notes_on_splits(study: "EvasionStudy", subject: Subject) -> list[str]:
    notes = []
    if study.split != "test":
        notes.append("For tuning: the samples come from the validation split.")
    if not subject.has_weights and subject.fresh().select_on == "test":
        text = "As in the E-TS authors' code: the epoch kept is the best on the test set."
        notes.append(Note(text, PROTOCOL))
    return notes


def estimate_seconds(study: "EvasionStudy", subject: Subject, probes: Probes) -> float:
    """If no attack ends early. Work that earlier jobs have shared with this one counts once."""
    model = subject.fresh()
    per_pass, per_query = probes.once("speeds", lambda: _seconds_per_row(subject))
    seconds = 0.0
    if (trained := f"trained {model.seed}") not in probes.found:
        probes.found[trained] = True
        passes = len(subject.data.train) * (model.epochs or MIN_EPOCHS) * TRAINING_PASSES
        seconds = (probes.loading + passes * per_pass) * probes.scale

    samples = round(len(subject.data.test) * probes.scale)
    pool = min(study.pool or samples, samples)
    attacked = study.rounds * min(study.batch_size, pool)
    if study.defense:
        per_query *= getattr(study.defense, "votes", 1)
    else:
        store = repr([model.seed, study.threat, type(study.attack), vars(study.attack), pool])
        stored = probes.found.get(store, 0)
        arms = math.comb(len(subject.clients), study.threat.corrupt)
        attacked = min(attacked, arms * pool - stored)
        probes.found[store] = stored + attacked
    return seconds + attacked * study.threat.queries * per_query


@torch.no_grad()
def _seconds_per_row(subject: Subject) -> tuple[float, float]:
    """Through the whole untrained model, and through its top."""
    train = subject.data.train
    federation = subject.fresh().build(subject.data).eval().to(subject.device)
    features = take(train.features, np.arange(PROBE_ROWS) % len(train), subject.device)
    joined = torch.cat(federation.embed(features), dim=1)

    def per_row(work: Callable[[], torch.Tensor]) -> float:
        return min(Probes.timed(lambda: work().sum().item()) for _ in range(3)) / PROBE_ROWS

    return per_row(lambda: federation(features)), per_row(lambda: federation.top(joined))
