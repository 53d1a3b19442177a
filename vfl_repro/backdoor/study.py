"""study=backdoor: does cheating in training give a party more than it has anyway?"""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vfl_repro.backdoor.settings import STEPS, Place, Threat
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.inference.study import find_party
from vfl_repro.records.declaration import Check, Context, Curve, Fix, Metric, Probes, Study
from vfl_repro.records.record import Record
from vfl_repro.support.files import destination, sha256
from vfl_repro.support.settings import Count, Name, Proportion, Seed

if TYPE_CHECKING:
    from vfl_repro.federation.check import Examination, Finding
    from vfl_repro.federation.subject import Subject

TRAININGS = 3  # about what an undefended run costs

SUCCESSES = (
    Metric(
        "backdoor_success",
        "Backdoor: share sent to the target by the strongest attack",
        worse="higher",
        baseline="control_success",
        compared=True,
    ),
    Metric("control_success", "  without poisoning", compared=True),
)
METRICS = (
    *SUCCESSES,
    Metric("poisoning_gain", "  gained by poisoning", worse="higher", compared=True),
    Metric("trigger_success", "  by the planted trigger alone", worse="higher"),
    Metric("strongest_attack", "Strongest attack"),
    Metric("strongest_control", "  without poisoning"),
    Metric("clean_accuracy", "Accuracy", worse="lower", baseline="twin_accuracy", compared=True),
    Metric("twin_accuracy", "  without poisoning"),
    Metric("certified_accuracy", "  proved, whatever the party does", worse="lower", compared=True),
    Metric("certified_not_wrong", "  proved never to get another class", worse="lower"),
    Metric("answered", "Share of the rows that are answered", worse="lower"),
    Metric("answered_accuracy", "  accuracy on those", worse="lower"),
    Metric("silenced", "  right answers that these attacks take away"),
    Metric("suspect", "The monitor's suspect"),
    Metric("altered_rows", "Training rows altered", at_most=None),
    Metric("altered_precision", "  share of those in the target class"),
)
CURVES = (
    Curve("party_jumps", "Rows of the party that jump", x="epoch", xlabel="Epoch"),
    Curve("honest_jumps", "Most rows of an honest party that jump", x="epoch", xlabel="Epoch"),
)


def _measure(examination: "Examination", party: int) -> "Finding":
    from vfl_repro.backdoor.checks import measure

    return measure(examination, party)


BACKDOOR = Check(
    name="backdoor",
    title="Planting a backdoor",
    assumption="knows one training row of a class, alters 1% of the rows, and later adds a trigger",
    harm="a party that cheats can steer decisions to a class of its choice",
    sentences={
        "backdoor_success": "{party} turns {found} of the other classes' correct decisions into "
        "one class."
    },
    metrics=SUCCESSES,  # not the gain, which is least for the class that is easiest to reach
    fixes=(
        Fix(
            "outlier_filter",
            "vfl_repro.backdoor.OutlierFilter",
            "Replace embeddings that are far from their party's mean",
        ),
        Fix(
            "vflip",
            "vfl_repro.backdoor.Vflip",
            "Replace embeddings that most other parties fail to predict",
        ),
        Fix(
            "separate_vote",
            "vfl_repro.backdoor.SeparateVote",
            "Train each party's model apart, and add up their votes",
        ),
    ),
    measure=_measure,
    is_dear=True,
)


def find_target(target: Name, data: VerticalData) -> int:
    """The class with this number, counted from 0, or with this name."""
    names = [str(name) for name in data.class_names]
    if isinstance(target, str) and target in names:
        target = names.index(target)
    if isinstance(target, str) or target not in range(len(names)):
        listed = ", ".join(f"{number} ({name})" for number, name in enumerate(names[:12]))
        raise UserError(
            f"There is no target={target}. Give a class's name, or its number from 0 to "
            f"{len(names) - 1}: {listed}{', …' * (len(names) > 12)}."
            f"{did_you_mean(str(target), names)}"
        )
    of_target = data.train.labels == target
    if of_target.all() or not of_target.any():
        raise UserError(
            f"A backdoor needs training rows both of the class {names[target]!r} and of others. "
            "Choose another target."
        )
    return target


@dataclass(frozen=True)
class BackdoorStudy(Study):
    """The fields are the config keys of the same names; see docs/backdoor.md."""

    name = "backdoor"
    metrics = METRICS
    curves = CURVES
    audit_checks = (BACKDOOR,)

    party: Any = 1
    target: Name = 0
    rate: Proportion = 0.01
    trigger: Place = "embedding"
    known_rows: Count | None = 1
    steps: Count = STEPS
    backdoor_attack: Any = None
    defense: Any = None
    export: Any = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        destination("export", self.export, Path())

    def check_data(self, data: VerticalData) -> None:
        self._threat(data)

    def _threat(self, data: VerticalData) -> Threat:
        return Threat(
            party=find_party(self.party, data.clients),
            target=find_target(self.target, data),
            rate=self.rate,
            trigger=self.trigger,
            known_rows=self.known_rows,
            seed=self.seed,
        )

    def run(self, subject: "Subject", context: Context) -> Record:
        from vfl_repro.backdoor.poisoning import Twins
        from vfl_repro.backdoor.run import Backdoor, split_defense
        from vfl_repro.backdoor.view import BackdoorAttack
        from vfl_repro.backdoor.votes import export, require_exportable
        from vfl_repro.evasion.defenses.dropping import with_party_left

        attack = context.part("backdoor_attack", self.backdoor_attack, BackdoorAttack)
        threat = self._threat(subject.data)
        subject, rest, party = with_party_left(subject, self.defense, threat.party)
        threat = replace(threat, party=party)
        defense, guard = split_defense(rest, subject)
        path = destination("export", self.export, context.folder, context.in_sweep)
        if path:
            require_exportable(defense)
        twins = Twins(subject, defense, self.seed)
        context.tracker.start()
        record = Backdoor(twins, guard, threat, self.steps).run(attack)
        if path:
            export(subject, twins.honest.defense, twins.honest.federation, path)
            record.details["outputs"] = {"export": sha256(path)}
        context.log_rounds(record.rounds)
        return record

    def cost(self, subject: "Subject", context: Context, probes: Probes) -> float:
        from vfl_repro.backdoor.run import split_defense
        from vfl_repro.evasion.defenses.dropping import remaining
        from vfl_repro.federation.exchange import Listener

        subject, rest = remaining(subject, self.defense)
        defense, _ = split_defense(rest, subject)
        model = defense.scheduled(subject.fresh(), subject.data)
        short = copy.copy(model)
        short.epochs = 1

        def one_epoch() -> None:
            # With a listener no cached weights are used.
            subject.with_model(short).trained([copy.deepcopy(defense)], [Listener()])

        seconds = probes.once(type(defense), lambda: probes.timed(one_epoch))
        return TRAININGS * model.epochs_for(subject.data) * seconds


STUDY = BackdoorStudy
