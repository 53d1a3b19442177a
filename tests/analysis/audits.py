"""The made-up record of a large audit, with every part that its page can show."""

from dataclasses import asdict

import pandas as pd

from vfl_repro.analysis.pages.audit_words import assumption
from vfl_repro.auditing.findings import COLUMNS
from vfl_repro.auditing.scope import read_threat
from vfl_repro.records.declaration import built_in_checks
from vfl_repro.records.record import Record

PARTIES = (
    "profile",
    "age and recent repayment",
    "earlier repayment",
    "recent bills",
    "earlier bills",
    "recent payments",
    "earlier payments",
)
THREAT = asdict(read_threat(None)[0]) | {"corrupt": 2, "clip": True}
LEAKS = {
    "gradients": "cell_accuracy",
    "features": "leak_r2",
    "membership": "leak_tpr",
    "labels": "leak_auc",
    "backdoor": "backdoor_success",
}
STEPS = (
    "Clip each value to its range in training",
    "Train against a proof of the worst case",
    "Send the parties no gradients",
    "Have each party send one number",
    "Add noise to the weights' gradients",
)
COMMAND = (
    "vfl-repro study=audit dataset=credit data_root=/data/credit positive=default threshold=0.3 "
    "'defense=[certified_training,no_gradients,narrow,clipped_noise]' defense.narrow.width=1 "
    "defense.clipped_noise.sigma=0.1 threat.clip=true"
)


def share(name, value):
    return {name: value, f"{name}_low": 0.97 * value, f"{name}_high": 0.03 + 0.97 * value}


def flips(reach, hidden, **place):
    threat = THREAT | {"reach": reach}
    row = {"check": "evasion", "status": "broken", "metric": "robust_accuracy", "samples": 200}
    row |= {"assumption": assumption(threat), "threat": assumption(threat, short=True)}
    row |= {"value": 0.4, "low": 0.3, "high": 0.5, "proved": 0.1, "severity": 0.5}
    row |= {"recall": 0.55, "certified_recall": 0.2 * (1 - hidden)}
    return row | share("flipped", 0.5) | share("hidden", hidden) | share("alarmed", 0.45) | place


def leak(name, value, **place):
    check = built_in_checks()[name]
    row = {"id": name, "check": name, "threat": name, "status": "broken", "metric": LEAKS[name]}
    row |= {"who": check.who, "assumption": check.assumption, "party": PARTIES[0], "samples": 200}
    row |= {"value": value, "low": value - 0.02, "high": value, "baseline": 0.6, "severity": value}
    return row | place


def findings(harm):
    rows = [
        flips(reach, harm * most, id=f"{reach} {size}", who=who)
        for size, who in ((2, "Any 2 parties together"), (1, "Any one party"))
        for reach, most in (("bounded", 0.6), ("features", 0.8), ("any", 1))
    ]
    rows += [leak(name, 1 - number / 20) for number, name in enumerate(LEAKS)]
    return table(rows, "findings")


def table(rows, name):
    return pd.DataFrame(rows, columns=COLUMNS[name].split())


def large_audit(parties=PARTIES):
    """The second party hides the most by lying, and the first needs the smallest nudge."""
    cells = []
    for number, party in enumerate(parties):
        place = {"who": party, "size": 0}
        cells += [flips("any", 1, **place), flips("bounded", 0.6 / (1 + number), **place)]
        cells += [flips("features", 0.8 if number == 1 else 0.2, **place)]
        cells += [leak(name, 0.9, **place) for name in LEAKS if name != "membership"]
    ranking = [
        {"party": party, "change": 0.04 * rank, "low": 0.03, "high": 0.3, "tied": rank == 1}
        | {"worth": 0.002, "worth_low": -0.011, "worth_high": 0.015}
        for rank, party in enumerate(parties, 1)
    ]
    plan = {
        "reason": None,
        "steps": [
            {"fix": "drop", "advice": "Train without them", "against": []},
            *({"fix": "a fix", "advice": advice, "against": []} for advice in STEPS),
        ],
        "dropped": list(parties[-2:]),
        "before": {"auc": 0.781, "recall": 0.55, "accuracy": 0.8},
        "after": {"auc": 0.769, "recall": 0.52, "accuracy": 0.79},
        "alone": {"auc": 0.622, "recall": 0.21, "accuracy": 0.7},
        "auc_cost": [0.012, 0.004, 0.02],
        "recall_cost": [0.03, -0.01, 0.07],
        "verdict": "broken",
        "exported": "outputs/2026-12-31/04-30-00/hardened",
    }
    missed = "robust_recall must be >= 0.5, and is 0 with Any 2 parties together, sending anything."
    details = {
        "client_names": list(parties),
        "untrusted": list(parties),
        "threat": THREAT,
        "test_samples": 7500,
        "uneven": True,
        "decision": {"positive": "default", "threshold": 0.3},
        "headline": "any 2",
        "warnings": [],
        "gate": [{"metric": "robust_recall", "passed": False, "text": missed}],
        "leak_source": {"labels": "recorded", "features": "retrained"},
        "model_checksum": "0123456789abcdef" * 4,
        "plan": plan,
    }
    metrics = {"verdict": "broken", "out_of_time": False, "passed": False, "plan_command": COMMAND}
    metrics |= {"clean_accuracy": 0.8, "recall": 0.55, "certified_recall": 0.0}
    tables = {
        "findings": findings(1.0),
        "plan_findings": findings(0.3),
        "exposure": table(cells, "exposure"),
        "classes": table([], "classes"),
        "parties": pd.DataFrame(ranking),
    }
    record = Record("audit", metrics, pd.DataFrame(), details=details, tables=tables)
    record.choices = {"dataset": "credit", "model": "small", "defense": "none"}
    record.data_checksum = "fedcba9876543210" * 4
    record.date = "2026-12-31T04:30:00+00:00"
    return record
