"""A finished or stopped audit as a record: its findings, its other tables and its metrics."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.analysis.pages.audit_words import STATUSES, assumption, coalition, listed
from vfl_repro.auditing import examples, gate
from vfl_repro.auditing.fixes import Remedy, highest
from vfl_repro.auditing.leaks import BATCH_SIZE, Leak, balanced_accuracy
from vfl_repro.auditing.run import LEAKS, Audit
from vfl_repro.auditing.steps import OUT_OF_TIME
from vfl_repro.auditing.survey import STANDING, Survey, is_uneven
from vfl_repro.auditing.target import BROKEN, PROVED
from vfl_repro.evasion.rounds import cautions
from vfl_repro.evasion.threat import Threat
from vfl_repro.records.record import Record

Row = dict[str, Any]
FIGURES = ["metric", "value", "low", "high", "baseline", "samples"]
SHARES = ["flipped", "flipped_low", "flipped_high", "proved"]
COLUMNS = {
    "findings": [
        *("status", "who", "party", "assumption", "check", "severity", *FIGURES, *SHARES),
        *("fix", "advice", "fix_value", "fix_low", "fix_high", "fix_baseline", "fix_proved"),
        *("cost", "balanced_cost", "unprotected", "command", "fix_note", "note", "id"),
    ],
    "exposure": ["who", "size", "check", "threat", "status", *FIGURES, *SHARES, "note"],
    "classes": ["id", "defense", "name", "total", "accuracy", "samples", *SHARES, "robust"],
    "fixes": ["id", "fix", "gain", "cost", "chosen", "note"],
}
WHO = {"labels": "Any one party", "features": "The server", "gradients": "The server"}
ASSUMPTIONS = {
    "labels": "keeps the gradients that it is sent in training",
    "features": "keeps a party's embeddings, and knows its bottom model or some of its rows",
    "gradients": f"is sent the gradients of the parties' weights, in batches of {BATCH_SIZE}",
}
UNPROTECTED = 0.1  # a class of which less stays right under attack
LEFT_OUT = "The setting checks leaves it out."


def record_of(audit: Audit) -> Record:
    rows: dict[str, list[Row]] = {name: [] for name in COLUMNS}
    for threat in audit.main_threats if "evasion" in audit.plan.checks else ():
        _add_evasion(rows, audit, threat)
    if "evasion" in audit.plan.checks:
        rows["exposure"] += [_cell(audit, threat) for threat in dict.fromkeys(audit.all_threats)]
    else:
        about = {"id": "evasion", "check": "evasion", "who": "Any one party", "note": LEFT_OUT}
        rows["findings"].append(
            about | {"status": "not tested", "assumption": "tampers with its messages"}
        )
    for check in LEAKS:
        _add_leak(rows, audit, check)
    rows["findings"].sort(key=lambda x: (STATUSES.index(x["status"]), -x.get("severity", 0)))
    tables = {name: pd.DataFrame(rows[name], columns=COLUMNS[name]) for name in COLUMNS}
    tables["examples"] = pd.DataFrame(audit.examples or [], columns=examples.COLUMNS)
    if audit.ranking is not None:
        tables["parties"] = audit.ranking

    metrics, gaps, doubts = _metrics(audit)
    verdicts = gate.judge(audit.plan.requirements, metrics, gaps, doubts, audit.out_of_time)
    metrics |= {
        "verdict": rows["findings"][0]["status"],
        "out_of_time": audit.out_of_time,
        "passed": all(one["passed"] for one in verdicts) if verdicts else None,
    }
    scope = audit.scope
    labels = audit.target.labels
    steps = audit.steps
    details = {
        "client_names": scope.names,
        "untrusted": [scope.names[one] for one in scope.untrusted],
        "threat": asdict(scope.threat),
        "test_samples": len(labels),
        "uneven": is_uneven(labels),
        "headline": _id(scope.threat),
        "gate": verdicts,
        "resumable": steps.resumable,
        "ranking_gap": None if audit.ranking is not None else _gap(audit, "ranking", "evasion"),
        "warnings": cautions.skill(audit.target.attacker(scope.threat), "a low share of flips"),
    }
    return Record(
        "audit",
        metrics,
        pd.DataFrame({"round": np.arange(len(steps.log)) + 1, "task": steps.log}),
        notes=list(dict.fromkeys([*audit.subject.notes, *scope.notes])),
        device=str(audit.subject.device),
        details=details,
        tables=tables,
    )


def _id(threat: Threat) -> str:
    return f"{threat.reach} {threat.corrupt}"


def _gap(audit: Audit, part: str, check: str) -> str | None:
    """Why a part is not complete."""
    if check not in audit.plan.checks:
        return LEFT_OUT
    return None if part in audit.finished else audit.failures.get(part, OUT_OF_TIME)


def _cell(audit: Audit, threat: Threat) -> Row:
    survey = audit.surveys[threat]
    names = audit.scope.names
    row = {
        "who": coalition([names[one] for one in threat.corruptible(names)], threat.corrupt),
        "size": 0 if len(threat.corruptible(names)) == 1 else threat.corrupt,
        "check": "evasion",
        "threat": assumption(vars(threat), short=True),
        "status": survey.status,
        "metric": "robust_accuracy",
        "note": " ".join(survey.cautions or [OUT_OF_TIME] * (not survey.looks)),
    }
    if survey.status == "not tested":
        return row
    accuracy = {"baseline": len(survey.correct) / len(survey.labels)}
    return row | survey.accuracy(*STANDING)._asdict() | accuracy | _shares(survey)


def _shares(survey: Survey, label: int | None = None) -> Row:
    flipped = survey.share(BROKEN, label=label)
    values = *flipped, survey.share(PROVED, label=label).value if survey.provable else np.nan
    return dict(zip(SHARES, values, strict=True)) | {"samples": len(survey.attacked(label))}


def _add_evasion(rows: dict[str, list[Row]], audit: Audit, threat: Threat) -> None:
    survey = audit.surveys[threat]
    remedy = audit.remedies.get(threat)
    row = _cell(audit, threat) | {"id": _id(threat), "assumption": assumption(vars(threat))}
    if survey.status == "broken":
        row |= {"severity": row["flipped"], "party": _leading(audit, survey)}
        row |= _remedy(rows, audit, row["id"], remedy)
    if survey.status != "not tested":
        rows["classes"] += _classes(audit, survey, row["id"], "none")
    if remedy and remedy.survey:
        proved = remedy.survey.accuracy(PROVED).value if remedy.survey.provable else np.nan
        row |= {"fix_proved": proved, "fix_note": " ".join(remedy.survey.cautions)}
        rows["classes"] += (classes := _classes(audit, remedy.survey, row["id"], row["fix"]))
        if exposed := [one["name"] for one in classes if one["robust"] < UNPROTECTED]:
            row["unprotected"] = listed(exposed)
    rows["findings"].append(row)


def _leading(audit: Audit, survey: Survey) -> str | None:
    """Of "any one party", those that flip the most. Of equals, those that need to change least."""
    if survey.threat.corrupt > 1 or not survey.parts:
        return None
    names = audit.scope.names
    ranking = audit.ranking
    shares = {
        names[party]: part.share(BROKEN)
        for party, part in zip(audit.scope.untrusted, survey.parts, strict=True)
        if part.status == "broken"
    }
    most = max(share.value for share in shares.values())
    leaders = [name for name, share in shares.items() if share.high >= most]
    tied = [] if ranking is None else ranking["party"][ranking["tied"]]
    return ", ".join([name for name in tied if name in leaders] or leaders)


def _classes(audit: Audit, survey: Survey, key: str, defense: str) -> list[Row]:
    labels = survey.labels
    right = survey.target.right(survey.threat)
    return [
        {"id": key, "defense": defense, "name": audit.subject.class_names[label]}
        | {"total": (labels == label).sum(), "accuracy": right[labels == label].mean()}
        | _shares(survey, label)
        | {"robust": survey.accuracy(*STANDING, label=label).value}
        for label in np.unique(labels).tolist()
    ]


def _leak_cell(check: str, leak: Leak) -> Row:
    about = {
        "check": check,
        "status": leak.status,
        "note": " ".join([leak.detail, *leak.notes]).strip(),
    }
    return about | {name: getattr(leak, name) for name in FIGURES}


def _add_leak(rows: dict[str, list[Row]], audit: Audit, check: str) -> None:
    gap = _gap(audit, check, check)
    leak = audit.worst_leak(check)
    measured = {one.party: _leak_cell(check, one) for one in audit.leaks.get(check, [])}
    for name in (audit.scope.names[party] for party in audit.scope.untrusted):
        cell = measured.get(name, {"check": check, "status": "not tested", "note": gap})
        rows["exposure"].append(cell | {"who": name, "size": 0, "threat": check})
    row: Row = {"id": check, "check": check, "status": "not tested", "note": gap}
    row |= {"who": WHO[check], "assumption": ASSUMPTIONS[check]}
    if leak and (leak.status == "broken" or not gap):
        row |= measured[leak.party] | {"party": leak.party, "severity": leak.severity}
        row["note"] += f" Not every party was measured. {gap}" if gap else ""
        row["note"] = row["note"].strip()
        if check == "labels" and len(audit.scope.untrusted) == 1:
            row["who"] = leak.party
    if row["status"] == "broken":
        remedy = audit.remedies.get(check)
        row |= _remedy(rows, audit, check, remedy)
        if remedy and remedy.leak:
            row |= {"fix_baseline": remedy.leak.baseline, "fix_note": " ".join(remedy.leak.notes)}
    rows["findings"].append(row)


def _remedy(rows: dict[str, list[Row]], audit: Audit, key: str, remedy: Remedy | None) -> Row:
    if audit.defense is not None:
        return {"fix_note": "No other change was tried, since this audit has a defence already."}
    if remedy is None:
        reason = OUT_OF_TIME if audit.plan.fixes else "The setting fixes is false."
        return {"fix_note": f"No change was tried. {reason}"}
    rows["fixes"] += [
        {"id": key, "fix": " ".join(one.fix.overrides), "gain": one.gain, "cost": one.cost}
        | {"chosen": one.fix is remedy.chosen, "note": one.flaw}
        for one in remedy.tried
    ]
    if remedy.failure or all(np.isnan(one.cost) for one in remedy.tried):
        reason = remedy.failure or " ".join(dict.fromkeys(str(x.flaw) for x in remedy.tried))
        return {"fix_note": f"No change could be measured. {reason}"}
    if remedy.chosen is None or remedy.after is None:
        return {"fix_note": "None of the changes that were tried helped enough for its cost."}
    return {
        **{"fix": " ".join(remedy.chosen.overrides), "advice": remedy.chosen.advice},
        **{f"fix_{name}": value for name, value in remedy.after._asdict().items()},
        **{"cost": remedy.cost, "balanced_cost": remedy.balanced_cost, "command": remedy.command},
    }


def _metrics(audit: Audit) -> tuple[Row, dict[str, str], dict[str, float]]:
    """The metrics, why some are missing or unfinished, and those that may be worse."""
    threat = audit.scope.threat
    labels = audit.target.labels
    ranking = audit.ranking
    right = audit.target.right(threat)
    survey = audit.surveys[threat]
    metrics: Row = dict.fromkeys([*gate.CHECK_OF, "most_exposed", "most_exposed_tied"])
    metrics["clean_accuracy"] = right.mean()
    metrics["balanced_accuracy"] = balanced_accuracy(right, labels)
    metrics["majority_rate"] = np.bincount(labels).max() / len(labels)
    if ranking is not None:
        tied = list(ranking["party"][ranking["tied"]])
        metrics["most_exposed"] = list(ranking["party"])
        metrics["most_exposed_tied"] = tied if len(tied) > 1 else []

    gaps = dict[str, str]()
    doubts = dict[str, float]()
    unfinished = OUT_OF_TIME if audit.is_unclear(survey, audit.plan.precision) else None
    for name, kinds in (("robust", STANDING), ("certified", (PROVED,))):
        keys = f"{name}_accuracy", f"{name}_accuracy_low", f"balanced_{name}_accuracy"
        gap = survey.failure or (survey.gave_up if name == "robust" else None)
        if name == "certified" and not survey.provable:
            gap = " ".join(survey.gaps)
        if survey.looks and not gap:
            value, low, high = survey.accuracy(*kinds)
            metrics |= dict(zip(keys, (value, low, survey.balanced(*kinds)), strict=True))
            metrics[f"{name}_accuracy_high"] = high
        if reason := gap or unfinished:
            gaps |= dict.fromkeys(keys, reason)
    for check in LEAKS:
        leaks = audit.leaks.get(check, [])
        if reason := _gap(audit, check, check):
            gaps |= dict.fromkeys(gate.METRICS[check], reason)
            continue
        metrics |= _worst(check, leaks)
        for leak in (one for one in leaks if one.doubt):
            doubts[leak.metric] = max(leak.doubt or 0, doubts.get(leak.metric, 0))
    return metrics, gaps, doubts


def _worst(check: str, leaks: list[Leak]) -> Row:
    """Each leak's highest over the parties, with that party's baseline."""
    found = {name: highest(leaks).metrics.get(name) for name in gate.METRICS[check]}
    for name, baseline in gate.BASELINES.items():
        if found.get(name) is not None:
            worst = max((leak.metrics for leak in leaks), key=lambda metrics: metrics[name])
            found |= {key: worst[key] for key in (name, baseline) if key}
    return found
