"""One evasion run, from a subject to its record, and the time that it would take."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from vfl_repro.bandits import Bandit
from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.defenses.defended import (
    origin_under,
    require_exportable,
    trained_afresh,
    under_hardenings,
)
from vfl_repro.evasion.defenses.dropping import Dropping, only_hardens, remaining
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.deliverables import Deliverables
from vfl_repro.evasion.rounds.campaign import Campaign
from vfl_repro.evasion.rounds.metrics import plain_accuracy
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim, victim_of
from vfl_repro.federation.batches import take
from vfl_repro.federation.combined import Combined, split_off
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.trained import MIN_EPOCHS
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
    whole = subject
    defense = None
    if isinstance(study.defense, Hardening | Dropping | Combined):
        subject, defense = remaining(whole, _in_model(study.defense).against(threat, whole.names))
        threat = _threat_left(study.defense, threat, whole.names)
        server = Server()
    else:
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
    if "export" in deliverables.paths:
        require_exportable(defense)

    frozen = whole.frozen(study.split)
    plain = victim_of(frozen, whole.clients)
    if subject is whole and defense is None:
        victim = plain
        model_notes = list(frozen.notes)
    else:
        victim, model_notes = _changed(subject, defense, study)
    notes = [*subject.notes, *model_notes]
    deliverables.check(victim)
    record = campaign.run(victim, context.tracker, subject.class_names, deliverables.witnesses)
    if victim is not plain or threat.reach == "any":
        record.metrics["undefended_accuracy"] = plain_accuracy(plain)
    if study.regression:
        record.metrics["regression_accuracy"] = regression_accuracy(subject.data)
    record.details["decision"] = subject.decision.described(subject.class_names)
    deliverables.write(record, victim, threat, server, origin=origin_under(subject, defense))
    record.notes = [*notes, *record.notes, *_notes_on_splits(study, subject)]
    return record


def _in_model(defense: TrainingDefense) -> TrainingDefense:
    for part in defense.parts:
        if part.filters or not part.can_be_audited:
            raise UserError(
                f"study=evasion cannot combine {part.title}: it takes only defences that the "
                "trained model holds, and no filter. Leave that one out."
            )
    return defense


def _threat_left(defense: TrainingDefense, threat: Threat, names: Sequence[str]) -> Threat:
    dropping, _ = split_off(defense, Dropping)
    left = dropping.threat_left(threat, names) if dropping else threat
    if left is None:
        raise UserError(
            "Every client that is not trusted is dropped, so nobody could attack. Keep one, or "
            "use study=audit."
        )
    return left


def _changed(
    subject: Subject, defense: TrainingDefense | None, study: "EvasionStudy"
) -> tuple[Victim, list[str]]:
    """The model under a defence, whose dropped clients `subject` already lacks."""
    if defense is None:
        frozen = subject.frozen(study.split)
        return victim_of(frozen, subject.clients), list(frozen.notes)
    if only_hardens(defense):
        victim, notes = under_hardenings(subject, defense, study.split)
        if subject.has_weights:
            return victim, [*subject.frozen(study.split).notes, *notes]
        return victim, [*subject.fresh().notes(), *notes]
    rows = subject.test_rows() if study.split == "test" else subject.held_out_rows()
    # As in an audit with the default seed, so that the bandit's seeds all meet one model.
    return trained_afresh(subject, defense, seed=0, rows=rows)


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
