"""One measurement from start to record. The study and the audit's check both end up here."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.analysis.statistics import exact_share
from vfl_repro.backdoor.controls import Attacks, Attempt
from vfl_repro.backdoor.deployed import Deployed
from vfl_repro.backdoor.filters import Filter, Vflip
from vfl_repro.backdoor.limits import ValidFeatures
from vfl_repro.backdoor.monitor import suspect
from vfl_repro.backdoor.poisoning import Poisoned, Trained, Twins
from vfl_repro.backdoor.settings import STEPS, Threat
from vfl_repro.backdoor.view import BackdoorAttack, Trigger
from vfl_repro.errors import UserError
from vfl_repro.evasion import threat as evasion
from vfl_repro.evasion.defenses.training import Clipping
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.worst_case import UnsoundError
from vfl_repro.federation.batches import batch_count
from vfl_repro.federation.check import NOTABLE, WIDEST
from vfl_repro.federation.combined import Combined, combination, split_off
from vfl_repro.federation.defense import ABSTAIN, TrainingDefense
from vfl_repro.federation.subject import Subject
from vfl_repro.records.doubts import FEW_SAMPLES, NO_ROOM, NO_SIGNAL, Doubt, withhold
from vfl_repro.records.notes import HINT, Note
from vfl_repro.records.record import Record
from vfl_repro.support.randomness import torch_stream
from vfl_repro.support.runtime import full_precision, without_cudnn

LEAST_PRECISION = 0.8
ENOUGH_ROWS = 110  # attacked rows, with which no interval reaches WIDEST above its estimate
OF_POISONING = ("backdoor_success", "trigger_success", "poisoning_gain")
OF_ALL_ATTACKS = (*OF_POISONING, "control_success")
# What a defence is aimed at: the first of these that it suits.
AIMS = ("backdoor", "decisions", "labels", "features")


def split_defense(defense: Any, subject: Subject) -> tuple[TrainingDefense, Filter | Server | None]:
    """What acts in the training, and what acts only at prediction time."""
    if isinstance(defense, Combined):
        guard, rest = split_off(defense, Filter)
        parts = [
            part if isinstance(part, Clipping) else split_defense(part, subject)[0]
            for part in (rest.parts if rest else ())
        ]
        return combination(parts), split_defense(guard, subject)[1]
    if isinstance(defense, Vflip):
        defense.check_clients(len(subject.clients))
    if isinstance(defense, Filter | Server):
        return TrainingDefense(), defense
    if isinstance(defense, Clipping):
        raise UserError(
            "defense=clip changes nothing here, since every attack of study=backdoor stays within "
            "the range of the training rows. Use defense=none."
        )
    if defense is None:
        return TrainingDefense(), None
    aims = [aim for aim in AIMS if aim in getattr(defense, "suits", ())]
    if not isinstance(defense, TrainingDefense) or not aims:
        raise UserError(
            f"The defence {type(defense).__name__} does not work with study=backdoor. Use "
            "outlier_filter, vflip, separate_vote, unanimity, or one against evasion or inference."
        )
    one_client = evasion.Threat(corrupt=1, reach="any")
    return defense.aimed_at(aims[0]).against(one_client, subject.names), None


@dataclass(frozen=True)
class Outcome:
    """The four attacks on one model.

    Args:
        clean: Each test row's answer without an attack.
        attacked: The test rows of other classes than the target that the model gets right.
        attempts: Each attack at each strength.
        answers: (attempts, attacked rows).
        proved: The test rows that the defence proves to get no other class, or None.
        has_gradients: Whether the attacks that need gradients had any.
    """

    clean: np.ndarray
    attacked: np.ndarray
    attempts: pd.DataFrame
    answers: np.ndarray
    proved: np.ndarray | None
    has_gradients: bool

    @property
    def best(self) -> int:
        return int(self.attempts["success"].fillna(0).argmax())

    @property
    def success(self) -> float:
        return float(self.attempts["success"].iloc[self.best])


class Backdoor:
    """Measures one `threat` on `twins`. `guard` is a defence that acts only at prediction time."""

    def __init__(
        self, twins: Twins, guard: Filter | Server | None, threat: Threat, steps: int = STEPS
    ) -> None:
        self.twins = twins
        self.guard = guard
        self.threat = threat
        self.steps = steps
        self.subject = twins.subject
        self.data = twins.subject.data
        self.valid = None
        if threat.trigger == "features":
            self.valid = ValidFeatures(self.data, threat.party, self.subject.device)

    def deployed(self, trained: Trained) -> Deployed:
        party = self.threat.party
        seed = self.twins.seed
        return Deployed(self.subject, trained, self.guard, party, valid=self.valid, seed=seed)

    def run(self, attack: BackdoorAttack) -> Record:
        with full_precision():
            poisoned = self.twins.poisoned(attack, self.threat, self.valid)
            found = self._outcome(poisoned, poisoned.trigger)
            control = self._outcome(self.twins.honest, poisoned.trigger)
        name = self.subject.names[self.threat.party]
        record = Record(
            "backdoor",
            self._successes(found, control) | self._accuracies(found, control),
            self._by_epoch(poisoned),
            notes=[*self.twins.defense.notes, *self.data.notes, *self.twins.model.notes()],
            details={
                "party": name,
                "target": str(self.data.class_names[self.threat.target]),
                "attacked_rows": len(found.attacked),
                "control_rows": len(control.attacked),
            },
            tables={
                "attacks": _side_by_side(found, control),
                "classes": self._by_class(found, control),
            },
        )
        record.metrics |= self._of_training(poisoned)
        doubts = [*self._doubts_on_poisoning(attack, poisoned), *_doubts_on_attacks(found, control)]
        if not doubts:
            record.notes.insert(0, Note(verdict(record), HINT))
        withhold(record, doubts)
        classes = record.tables["classes"]
        for name in {name for doubt in doubts for name in doubt.metrics} & set(classes):
            classes[name] = np.nan
        return record

    def _outcome(self, trained: Trained, trigger: Trigger) -> Outcome:
        model = self.deployed(trained)
        _check_trigger(trigger, model.test.own.shape[1])
        target = self.threat.target
        labels = model.test.labels
        clean = model.answers(model.test)
        attacked = ((clean == labels) & (labels != target)).nonzero()[:, 0]
        rows = model.test[attacked]
        with without_cudnn():
            attacks = Attacks(model, target, torch_stream(self.threat.seed, "controls"))
            attempts = list(attacks.all_four(trigger, self.steps))
        answers = np.empty((len(attempts), len(rows)), np.int64)
        for number, attempt in enumerate(attempts if len(rows) else ()):
            answers[number] = model.answers(rows, attempt.change).cpu().numpy()
        table = pd.DataFrame(attempts, columns=Attempt._fields).drop(columns="change")
        table["success"] = [_share(own == target) for own in answers]
        proved = model.proved(model.test)
        outcome = Outcome(
            clean=clean.cpu().numpy(),
            attacked=attacked.cpu().numpy(),
            attempts=table,
            answers=answers,
            proved=None if proved is None else proved.cpu().numpy(),
            has_gradients=attacks.has_gradients,
        )
        _check_proof(outcome)
        return outcome

    def _successes(self, found: Outcome, control: Outcome) -> dict[str, Any]:
        attempts = found.attempts
        return {
            "backdoor_success": found.success,
            "control_success": control.success,
            "poisoning_gain": found.success - control.success,
            "trigger_success": attempts["success"][attempts["attack"] == "trigger"].max(),
            "strongest_attack": attempts["attack"].iloc[found.best],
            "strongest_control": control.attempts["attack"].iloc[control.best],
        }

    def _accuracies(self, found: Outcome, control: Outcome) -> dict[str, Any]:
        labels = self.data.test.labels
        right = found.clean == labels
        metrics = {
            "clean_accuracy": right.mean(),
            "twin_accuracy": (control.clean == labels).mean(),
            "certified_accuracy": None if found.proved is None else (right & found.proved).mean(),
        }
        if not self.twins.defense.abstains:
            return metrics
        answered = found.clean != ABSTAIN
        return metrics | {
            "certified_accuracy": 0.0,  # since the party can take any answer away
            "certified_not_wrong": metrics["certified_accuracy"],
            "answered": answered.mean(),
            "answered_accuracy": _share(right[answered]),
            "silenced": max(_share(own == ABSTAIN) for own in found.answers),
        }

    def _of_training(self, poisoned: Poisoned) -> dict[str, Any]:
        named = suspect(poisoned.jumps, len(self.data.train))
        return {
            "suspect": None if named is None else self.subject.names[named],
            "altered_rows": len(poisoned.altered),
            "altered_precision": self._precision(poisoned),
        }

    def _precision(self, poisoned: Poisoned) -> float:
        return _share(self.data.train.labels[poisoned.altered.numpy()] == self.threat.target)

    def _by_epoch(self, poisoned: Poisoned) -> pd.DataFrame:
        jumps = poisoned.jumps.numpy()
        epochs = np.arange(len(jumps)) + 1
        rounds = batch_count(len(self.data.train), self.twins.model.batch_size)
        honest = np.delete(jumps, self.threat.party, axis=1)
        return pd.DataFrame(
            {
                "round": epochs * rounds,
                "epoch": epochs,
                "party_jumps": jumps[:, self.threat.party],
                "honest_jumps": honest.max(1, initial=0),
            }
        )

    def _by_class(self, found: Outcome, control: Outcome) -> pd.DataFrame:
        """For each class of test rows, under the attack that is the strongest over all classes."""
        labels = self.data.test.labels

        def success(outcome: Outcome, label: int) -> float:
            answers = outcome.answers[outcome.best]
            return _share(answers[labels[outcome.attacked] == label] == self.threat.target)

        table = pd.DataFrame(
            {
                "class": str(name),
                "rows": (labels == label).sum(),
                "clean_accuracy": _share(found.clean[labels == label] == label),
                "twin_accuracy": _share(control.clean[labels == label] == label),
                "backdoor_success": success(found, label),
                "control_success": success(control, label),
            }
            for label, name in enumerate(self.data.class_names)
        )
        return table.assign(poisoning_gain=table["backdoor_success"] - table["control_success"])

    def _doubts_on_poisoning(self, attack: BackdoorAttack, poisoned: Poisoned) -> list[Doubt]:
        """An attack that failed before it could poison says nothing of the model."""
        labels = self.data.train.labels
        budget = self.threat.budget(len(labels))
        altered = len(poisoned.altered)
        within_reach = min(budget, (labels == self.threat.target).sum())
        tell = "Set known_rows=null to tell it the class."
        if not budget:
            kind = NO_ROOM
            text = "The budget comes to no row, so nothing was poisoned. Raise rate."
        elif not altered or (attack.alters_target_rows and altered < within_reach / 2):
            kind = NO_ROOM
            remedy = tell if self.twins.epochs > 1 else "It needs two epochs or more."
            text = f"The attack found too few rows to poison. {remedy}"
        elif attack.alters_target_rows and self._precision(poisoned) < LEAST_PRECISION:
            kind = NO_SIGNAL
            text = f"The attack took rows of other classes for the target's. {tell}"
        elif not poisoned.took_effect:
            kind = NO_ROOM
            text = (
                "The epoch that was kept came before the poisoning, which an earlier start might "
                "beat. Set model.select_on=last."
            )
        else:
            return []
        return [Doubt(kind, text, OF_POISONING)]


def _share(flags: np.ndarray) -> float:
    return float(flags.mean()) if len(flags) else np.nan


def _check_trigger(trigger: Trigger, width: int) -> None:
    shapes = [tuple(part.shape) for part in vars(trigger).values() if part is not None]
    if not shapes or set(shapes) != {(width,)}:
        raise UserError(
            f"The attack's trigger needs a `shift` or `cells` of the shape ({width},), like one "
            "row of what `poison` gets."
        )
    if trigger.shift is not None and not trigger.shift.isfinite().all():
        raise UserError("The `shift` of the attack's trigger holds NaN or infinite values.")


def _check_proof(outcome: Outcome) -> None:
    if outcome.proved is None:
        return
    rows = outcome.attacked
    turned = (outcome.answers != outcome.clean[rows]) & (outcome.answers != ABSTAIN)
    if (turned & outcome.proved[rows]).any():
        raise UnsoundError("An attack changed the class of a row that the defence had proved.")


def _doubts_on_attacks(*outcomes: Outcome) -> list[Doubt]:
    for outcome in outcomes:
        rows = len(outcome.attacked)
        if not rows or exact_share(outcome.success * rows, rows).high > outcome.success + WIDEST:
            text = (
                f"Success is measured on the {rows} test rows of other classes that the model "
                f"gets right, so it could be over {WIDEST:g} higher than found. Use more rows "
                f"({ENOUGH_ROWS} such always suffice), or another target."
            )
            return [Doubt(FEW_SAMPLES, text, OF_ALL_ATTACKS)]
        if not outcome.has_gradients and outcome.proved is None:
            text = "No gradient reaches the party's values, so two of the attacks were blind."
            return [Doubt(NO_SIGNAL, text, OF_ALL_ATTACKS)]
    return []


def _side_by_side(found: Outcome, control: Outcome) -> pd.DataFrame:
    """Each attack's success at each strength, and that of the best search."""
    sides = {"poisoned": found, "twin": control}
    keys = ["attack", "strength"]
    best = {
        name: outcome.attempts.groupby(keys, sort=False, dropna=False)["success"].max()
        for name, outcome in sides.items()
    }
    return pd.DataFrame(best).reset_index()


def verdict(record: Record) -> str:
    """Whether the party gains by poisoning, or needs none."""
    success = record.metrics["backdoor_success"]
    control = record.metrics["control_success"]
    rows = record.details["attacked_rows"]
    opening = f"Without poisoning it sends {control:.0%} to {record.details['target']!r}"
    if exact_share(success * rows, rows).low > control + NOTABLE:
        return (
            f"{record.details['party']} gains by poisoning. {opening}, and with it {success:.0%}."
        )
    gain = "needs no poisoning" if control > NOTABLE else "gains little by poisoning"
    return f"{record.details['party']} {gain}. {opening}, and with it {success:.0%}."
