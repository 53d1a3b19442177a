"""study=evasion: a bandit picks clients to corrupt, and an attack perturbs their embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vfl_repro.bandits import Arms
from vfl_repro.bandits.study import COMPETITIVE, REGRET
from vfl_repro.data.positives import Threshold, class_named
from vfl_repro.evasion.directions import BY_ATTACKS, BY_PROOFS, DIRECTIONS
from vfl_repro.evasion.fixed import require_known
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.threat import Threat
from vfl_repro.records.declaration import (
    Check,
    Context,
    Curve,
    Dashboard,
    Fix,
    Metric,
    Probes,
    Study,
)
from vfl_repro.records.record import Record
from vfl_repro.support.files import FILES, destination
from vfl_repro.support.settings import from_keys

if TYPE_CHECKING:
    from vfl_repro.data.types import VerticalData
    from vfl_repro.federation.subject import Subject

METRICS = (
    Metric("clean_accuracy", "Clean accuracy", worse="lower", compared=True),
    Metric("undefended_accuracy", "Clean accuracy with no defence"),
    Metric("majority_rate", "Share of the largest class"),
    Metric("regression_accuracy", "Accuracy of a logistic regression"),
    Metric(
        "asr",
        "Attack success rate (ASR), all rounds",
        worse="higher",
        baseline="asr_floor",
        compared=True,
    ),
    Metric("final_asr", "ASR, last tenth of the rounds", worse="higher", compared=True),
    Metric("asr_floor", "ASR with no perturbation", compared=True),
    Metric("asr_all", worse="higher"),
    Metric("pool_accuracy", "Clean accuracy on the samples under attack"),
    Metric(
        "robust_accuracy",
        "Robust accuracy: no attack flips it, through any clients",
        worse="lower",
        compared=True,
    ),
    Metric("balanced_robust_accuracy", "Its mean over the classes", worse="lower"),
    Metric(
        "certified_accuracy",
        "Certified accuracy: proved for all clients",
        worse="lower",
        compared=True,
    ),
    *DIRECTIONS,
    Metric("asr_bound", "Proved bound on the ASR of any set of clients", worse="higher"),
    Metric("exact_asr", "Trees: ASR of the best attack that there is", worse="higher"),
    Metric("exact_clients", "Through these clients"),
    Metric("queries", "Queries spent", at_most=None),
    Metric("regret", "Cumulative regret", compared=True, at_most=None),
    Metric("best_clients", "Most exposed of the clients tried"),
    Metric("best_client_names", "Their names"),
    Metric("best_asr", "Their ASR", worse="higher"),
    Metric("best_asr_interval", "Its 95% interval"),
    Metric("best_median_queries", "Median queries that they need", at_most=None),
    Metric("best_ties", "Other sets of clients tied with them"),
)
BY_ROUND = Curve("asr", "Attack success rate", averaged=True)
BY_BUDGET = Curve(
    "asr", "Attack success rate", x="budget", xlabel="Query budget", table="budget", log_x=True
)

CLIP = Fix("clip", "vfl_repro.evasion.Clipping", "Clip each value to its range in training")
VOTE = Fix("bounded_vote", "vfl_repro.evasion.BoundedVote", "Give each party one bounded vote")
LEAVES = Fix(
    "robust_leaves", "vfl_repro.evasion.RobustLeaves", "Fit the leaves against the worst case"
)
# The audit measures this check by itself, since it has a finding for each threat and not party.
EVASION = Check(
    name="evasion",
    title="Flipping decisions",
    assumption="tampers with its messages",
    metrics=(
        Metric(
            "robust_accuracy",
            "  right, and not broken by these attacks",
            worse="lower",
            compared=True,
        ),
        Metric("robust_accuracy_low", worse="lower"),
        Metric("balanced_robust_accuracy", worse="lower"),
        Metric("certified_accuracy", "  right, and proved safe", worse="lower", compared=True),
        Metric("certified_accuracy_low", worse="lower"),
        Metric("balanced_certified_accuracy", worse="lower"),
        *BY_ATTACKS,
        *BY_PROOFS,
    ),
    fixes=(
        VOTE,
        Fix(
            "certified_training",
            "vfl_repro.evasion.CertifiedTraining",
            "Train against a proof of the worst case",
        ),
        Fix(
            "adversarial_training",
            "vfl_repro.evasion.AdversarialTraining",
            "Train against attacks",
        ),
        CLIP,
    ),
)
EVASION = replace(EVASION, on_trees=replace(EVASION, fixes=(LEAVES, VOTE)))


@dataclass(frozen=True)
class EvasionStudy(RoundSettings, Study):
    """The fields are the config keys of the same names; see docs/configuration.md."""

    name = "evasion"
    metrics = METRICS
    curves = (BY_ROUND, REGRET, COMPETITIVE, BY_BUDGET)
    audit_checks = (EVASION,)

    threat: Any = None
    bandit: Any = None
    attack: Any = None
    defense: Any = None
    positive: Any = None
    threshold: Threshold | None = None
    split: Literal["test", "validation"] = "test"
    regression: bool = False
    export: Any = None
    evidence: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind in FILES:
            destination(kind, getattr(self, kind), Path())
        if isinstance(self.threat, Mapping):
            object.__setattr__(self, "threat", from_keys(Threat, self.threat, "threat"))

    @property
    def round_settings(self) -> RoundSettings:
        return RoundSettings(**{key.name: getattr(self, key.name) for key in fields(RoundSettings)})

    def destinations(self, context: Context) -> dict[str, Any]:
        """The paths of the export and the evidence, where they are asked for."""
        return {
            kind: destination(kind, getattr(self, kind), context.folder, context.in_sweep)
            for kind in FILES
        }

    def check_data(self, data: "VerticalData") -> None:
        untrusted = self.threat.corruptible([client.name for client in data.clients])
        Arms(len(untrusted), self.threat.corrupt)
        self.threat.check_target(len(data.class_names))
        require_known(self.threat.fixed, data.clients)
        if self.positive is not None:
            class_named(self.positive, data.class_names)

    def run(self, subject: "Subject", context: Context) -> Record:
        from vfl_repro.evasion.run import attack_subject

        require_known(self.threat.fixed, subject.clients)
        return attack_subject(self, subject, context)

    def cost(self, subject: "Subject", context: Context, probes: Probes) -> float:
        from vfl_repro.evasion.run import estimate_seconds

        return estimate_seconds(self, subject, probes)

    @classmethod
    def dashboard(cls) -> Dashboard:
        return Dashboard(
            curves={
                "Attack success rate": ["asr"],
                "Arm played": ["arm"],
                "Competitive set (E-TS)": ["competitive"],
                "Cumulative regret (when every arm is measured)": ["regret"],
                "Queries spent": ["queries"],
            },
            results={
                "Attack success rate": ["result/asr", "result/final_asr", "result/best_asr"],
                "Success with no perturbation": ["result/asr_floor"],
                "Clean accuracy": ["result/clean_accuracy", "result/undefended_accuracy"],
            },
        )


STUDY = EvasionStudy
