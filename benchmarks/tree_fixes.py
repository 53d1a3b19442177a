"""Trees on Credit: what the fix costs and gains, and what the nodes give away of the labels."""

from functools import partial
from pathlib import Path

from sklearn.metrics import roc_auc_score

from benchmarks.common import Row, overrides, timed
from vfl_repro.evasion import RobustLeaves, Threat
from vfl_repro.evasion.defenses.harden import hardened
from vfl_repro.evasion.exact.room import Room
from vfl_repro.evasion.exact.solver import Solver
from vfl_repro.evasion.victim import Victim, victim_of
from vfl_repro.federation.check import Examination, balanced_accuracy
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import Subject
from vfl_repro.inference.nodes import measure_nodes
from vfl_repro.studies.configs import compose
from vfl_repro.studies.job import Job

BANK = "LIMIT_BAL,SEX,EDUCATION,MARRIAGE,AGE,PAY_0,PAY_2,PAY_3,PAY_4,PAY_5,PAY_6"
BILLS = ",".join(f"BILL_AMT{month}" for month in range(1, 7))
PAYMENTS = ",".join(f"PAY_AMT{month}" for month in range(1, 7))
# Each task's columns, and the parties that are trusted.
TASKS = {
    "payments": (f"dataset.columns={{bank:[{BANK},{BILLS}],shop:[{PAYMENTS}]}}", ["bank"]),
    "any one of six": ("", ["age and recent repayment"]),
    "any one of seven": ("", []),
}


def credit(columns: str) -> Subject:
    config, choices = compose(overrides(f"dataset=credit model=trees {columns}"))
    return Job(config, Path(), choices).subject()


def run() -> list[Row]:
    rows = []
    for task, (columns, trusted) in TASKS.items():
        subject = credit(columns)
        threat = Threat(reach="any", corrupt=1, trusted=trusted)
        parties = threat.corruptible(subject.names)
        leak = measure_nodes(Examination(subject, TrainingDefense(), parties, seed=0), parties[-1])
        plain = measure(victim_of(subject.frozen(), subject.clients), threat)
        leaks = {"leak_auc": leak.value, "low": leak.low, "high": leak.high, "alone": leak.baseline}
        rows.append({"task": task, "defense": "none", **plain, **leaks})
        defense = RobustLeaves().against(threat, subject.names)
        victim, seconds = timed(partial(hardened, subject, defense))
        fixed = measure(victim, threat)
        rows.append({"task": task, "defense": "robust_leaves", **fixed, "seconds": seconds})
    return rows


def measure(victim: Victim, threat: Threat) -> Row:
    """On every row. A robust one is proved against each untrusted party, whatever it answers."""
    assert victim.trees is not None
    rows = victim.embeddings.numpy()
    labels = victim.labels
    scores = victim.trees(rows)
    right = scores.argmax(1) == labels
    robust = right.copy()
    for party in threat.corruptible([client.name for client in victim.clients]):
        room = Room.closed(rows)
        room.answered[victim.columns([party]).numpy()] = True
        robust &= Solver(victim.trees).solve(room, labels, targeted=False).proved
    return {
        "accuracy": right.mean(),
        "balanced": balanced_accuracy(right, labels),
        "auc": roc_auc_score(labels, scores[:, 1] - scores[:, 0]),
        "robust": robust.mean(),
        "robust_defaults": robust[labels == 1].mean(),
    }
