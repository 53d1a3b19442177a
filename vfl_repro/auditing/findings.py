"""A finished or stopped audit as a record: its findings, its other tables and its metrics."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.analysis.pages.audit_risks import most_exposed
from vfl_repro.analysis.pages.audit_words import STATUSES, assumption, coalition
from vfl_repro.auditing import examples, gate
from vfl_repro.auditing.checksum import checksum_of
from vfl_repro.auditing.examiner import highest
from vfl_repro.auditing.judge import Judge
from vfl_repro.auditing.run import Audit
from vfl_repro.auditing.scope import NOBODY_LEFT
from vfl_repro.auditing.skill import skill_of
from vfl_repro.auditing.steps import OUT_OF_TIME
from vfl_repro.auditing.survey import STANDING, Survey
from vfl_repro.auditing.target import BROKEN, PROVED
from vfl_repro.data.positives import is_uneven
from vfl_repro.errors import UserError
from vfl_repro.evasion import directions, fixed
from vfl_repro.evasion.rounds import cautions
from vfl_repro.evasion.study import EVASION
from vfl_repro.evasion.threat import Threat
from vfl_repro.federation.check import Finding, balanced_accuracy
from vfl_repro.records.declaration import Check, Declared, built_in_checks
from vfl_repro.records.doubts import MISSING_CLASS, Doubt, doubts_on_classes, withhold
from vfl_repro.records.record import Record

Row = dict[str, Any]
FIGURES = "metric value low high baseline samples"
SHARES = "flipped flipped_low flipped_high proved"
# Each of these metrics has three columns: its value, and the ends of its interval.
COLUMN_OF = {
    "recall": "recall",
    "hidden_rate": "hidden",
    "robust_recall": "robust_recall",
    "certified_recall": "certified_recall",
    "false_alarm_rate": "false_alarms",
    "alarmed_rate": "alarmed",
}
DIRECTIONS = " ".join(f"{name} {name}_low {name}_high" for name in COLUMN_OF.values()) + " caught"
COLUMNS = {
    "findings": f"status who party assumption check severity {FIGURES} {SHARES} {DIRECTIONS} fix "
    "advice fix_value fix_low fix_high fix_baseline fix_proved cost balanced_cost unprotected "
    "command fix_note note id",
    "exposure": f"who size check threat status {FIGURES} {SHARES} {DIRECTIONS} note",
    "classes": f"id defense name total accuracy samples {SHARES} robust",
}
BALANCED = ("balanced_accuracy", "balanced_robust_accuracy", "balanced_certified_accuracy")


def record_of(audit: Audit) -> Record:
    on_classes = _doubts_on_classes(audit)
    gathered = _Tables(audit, on_classes)
    tables = gathered.frames()
    measured = _Metrics(audit)
    tasks = audit.steps.log
    record = Record(
        "audit",
        measured.values,
        pd.DataFrame({"round": np.arange(len(tasks)) + 1, "task": tasks}),
        notes=list(dict.fromkeys([*audit.notes, *fixed.notes_on(audit.scope.threat.fixed)])),
        details=_details(audit),
        tables=tables,
    )
    doubts = [*on_classes, *measured.doubts]
    withhold(record, doubts)
    gaps = {name: doubt.text for doubt in doubts for name in doubt.metrics} | measured.gaps
    record.details["gaps"] = gaps
    verdicts = Judge(audit, record, gathered.evasion_cell, on_classes).verdicts()
    record.details["gate"] = verdicts
    record.metrics["verdict"] = tables["findings"]["status"].iloc[0]
    record.metrics["out_of_time"] = audit.out_of_time
    record.metrics["passed"] = all(verdict["passed"] for verdict in verdicts) if verdicts else None
    return record


def _doubts_on_classes(audit: Audit) -> list[Doubt]:
    labels = audit.target.labels
    class_names = audit.subject.class_names
    doubts = doubts_on_classes(labels, class_names, BALANCED)
    right = audit.target.right(audit.scope.threat)
    survey = audit.surveys[audit.scope.threat]
    doubts += survey.doubts_on_positives(class_names)
    if len(np.unique(labels[right])) == 1 < len(class_names) and not survey.catches_nobody:
        name = class_names[labels[right][0]]
        text = f"The model gets only rows of the class {name!r} right, so their safety says little."
        doubts.append(Doubt(MISSING_CLASS, text))
    return doubts


def _details(audit: Audit) -> Row:
    scope = audit.scope
    labels = audit.target.labels
    ours = built_in_checks()
    own_checks = [check for check in audit.party_checks if check != ours.get(check.name)]
    own_metrics = [metric for check in own_checks for metric in check.metrics]
    return {
        "model_checksum": checksum_of(audit.target.victim),
        "client_names": scope.names,
        "untrusted": [scope.names[party] for party in scope.untrusted],
        "dropped": scope.dropped,
        "threat": asdict(scope.among(scope.threat, scope.untrusted)),
        "test_samples": len(labels),
        "uneven": is_uneven(labels),
        "decision": audit.subject.decision.described(audit.subject.class_names),
        "headline": id_of(scope.threat),
        "leak_source": audit.sources.of(audit.findings),
        "resumable": audit.steps.resumable,
        "ranking_gap": _ranking_gap(audit),
        "warnings": cautions.skill(audit.target.attacker(scope.threat), "a low share of flips"),
        "declared": Declared(metrics=own_metrics, checks=own_checks).stored(),
    }


def id_of(threat: Threat) -> str:
    return f"{threat.reach} {threat.corrupt}"


def _ranking_gap(audit: Audit) -> str | None:
    if audit.ranking is not None:
        return None
    return _gap(audit, "ranking", "evasion") if audit.scope.untrusted else NOBODY_LEFT


def _gap(audit: Audit, part: str, check: str) -> str | None:
    """Why a part is not complete."""
    if reason := audit.left_out(check):
        return reason
    return None if part in audit.finished else audit.failures.get(part, OUT_OF_TIME)


class _Tables:
    """Gathers the rows of the record's tables."""

    def __init__(self, audit: Audit, on_classes: list[Doubt]) -> None:
        self.audit = audit
        # Whatever stands, the model as a whole is not shown to be safe without these classes.
        self.lacking = [doubt.text for doubt in on_classes if doubt.kind == MISSING_CLASS]
        self.rows: dict[str, list[Row]] = {name: [] for name in COLUMNS}

    def frames(self) -> dict[str, pd.DataFrame]:
        audit = self.audit
        findings = [self._evasion_finding(threat) for threat in audit.main_threats]
        if not audit.checks_evasion:
            findings.append(_untested(EVASION, audit.left_out(EVASION.name)))
        self.rows["exposure"] += map(self.evasion_cell, dict.fromkeys(audit.all_threats))
        findings += map(self._party_finding, audit.party_checks)
        findings.sort(key=lambda row: (STATUSES.index(row["status"]), -row.get("severity", 0)))
        self.rows["findings"] = findings
        tables = {
            name: pd.DataFrame(rows, columns=COLUMNS[name].split())
            for name, rows in self.rows.items()
        }
        tables["examples"] = pd.DataFrame(audit.examples or [], columns=examples.COLUMNS)
        if audit.ranking is not None:
            tables["parties"] = audit.ranking
        return tables

    def evasion_cell(self, threat: Threat) -> Row:
        survey = self.audit.surveys[threat]
        names = self.audit.scope.names
        attackers = [names[party] for party in self.audit.scope.attackers(threat)]
        unseen = "" if survey.looks else OUT_OF_TIME
        row: Row = {
            "who": coalition(attackers, threat.corrupt),
            "size": 0 if len(attackers) <= 1 else threat.corrupt,
            "check": EVASION.name,
            "threat": assumption(vars(threat), short=True),
            "status": survey.status,
            "metric": "robust_accuracy",
            "note": survey.remarks or unseen,
        }
        if self.lacking and survey.status != "broken":
            row["status"] = "not tested"
            row["note"] = " ".join([*self.lacking, row["note"]]).strip()
        if row["status"] == "not tested":
            return row
        row["baseline"] = len(survey.correct) / len(survey.labels)
        row |= survey.accuracy(*STANDING)._asdict() | _shares(survey) | _directions(survey)
        if survey.doubts:  # what is broken stays so, but anything else may fall too
            row["low"] = 0.0
        return row

    def _evasion_finding(self, threat: Threat) -> Row:
        survey = self.audit.surveys[threat]
        row = self.evasion_cell(threat)
        row["id"] = id_of(threat)
        row["assumption"] = assumption(vars(threat))
        if survey.status == "broken":
            row["severity"] = survey.severity
            row["party"] = self._most_exposed(survey)
        if survey.status != "not tested":
            self._add_classes(survey, row["id"], "none")
        return row

    def _most_exposed(self, survey: Survey) -> str | None:
        """Of "any one party", those that the page names too."""
        if survey.threat.corrupt > 1 or not survey.parts:
            return None
        cells = [self.evasion_cell(part.threat) for part in survey.parts]
        ranking = self.audit.ranking
        tied = [] if ranking is None else list(ranking["party"][ranking["tied"]])
        return ", ".join(most_exposed(cells, tied))

    def _add_classes(self, survey: Survey, finding: str, defense: str) -> list[Row]:
        right = survey.target.right(survey.threat)
        rows = [
            {
                "id": finding,
                "defense": defense,
                "name": self.audit.subject.class_names[label],
                "total": (survey.labels == label).sum(),
                "accuracy": right[survey.labels == label].mean(),
                "robust": survey.accuracy(*STANDING, label=label).value,
                **_shares(survey, label),
            }
            for label in np.unique(survey.labels).tolist()
        ]
        self.rows["classes"] += rows
        return rows

    def _party_finding(self, check: Check) -> Row:
        audit = self.audit
        gap = _gap(audit, check.name, check.name)
        row = _untested(check, gap)
        if gap == NOBODY_LEFT:
            return row | {"status": "proved safe"}
        cells = {found.party: _party_cell(found) for found in audit.findings.get(check.name, [])}
        untrusted = [audit.scope.names[party] for party in audit.scope.untrusted]
        for name in untrusted if check.by_party else ():
            place = {"who": name, "size": 0, "threat": check.name}
            self.rows["exposure"].append(row | cells.get(name, {}) | place)

        worst = audit.worst_finding(check.name)
        if worst and (worst.status == "broken" or not gap):
            row |= cells[worst.party]
            row["party"] = worst.party if check.by_party else ""
            row["severity"] = worst.severity
            if gap:
                row["note"] = f"{row['note']} Not every party was measured. {gap}".strip()
            if check.who == Check.who and len(untrusted) == 1:
                row["who"] = worst.party
        return row


def _untested(check: Check, reason: str | None) -> Row:
    return {
        "id": check.name,
        "check": check.name,
        "who": check.who,
        "assumption": check.assumption,
        "status": "not tested",
        "note": reason,
    }


def _party_cell(finding: Finding) -> Row:
    row: Row = {"status": finding.status, "note": _remarks(finding)}
    if finding.status == "not tested":
        return row
    row |= {name: getattr(finding, name) for name in FIGURES.split()}
    # A leak that is broken stays so, but may be larger than the attacks found.
    row["high"] = max(finding.high, finding.at_worst)
    return row


def _remarks(finding: Finding) -> str:
    return " ".join([*(doubt.text for doubt in finding.doubts), *finding.notes])


def _shares(survey: Survey, label: int | None = None) -> Row:
    flipped = survey.share(BROKEN, label=label)
    return {
        "flipped": flipped.value,
        "flipped_low": flipped.low,
        "flipped_high": 1.0 if survey.doubts else flipped.high,
        "proved": survey.share(PROVED, label=label).value if survey.provable else np.nan,
        "samples": len(survey.attacked(label)),
    }


def _directions(survey: Survey) -> Row:
    """Under a doubt what is broken stays so, and the interval is open towards the worst."""
    if survey.positive is None:
        return {}
    row: Row = {"caught": len(survey.attacked(survey.positive))}
    for metric, estimate in survey.directions().items():
        name = COLUMN_OF[metric]
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
    if survey.doubts:
        row |= {"hidden_high": 1.0, "robust_recall_low": 0.0}
        row |= {"alarmed_high": 1.0} if "alarmed" in row else {}
    return row


class _Metrics:
    """The `values`, why some are missing or unfinished (`gaps`), and the `doubts` on others."""

    def __init__(self, audit: Audit) -> None:
        self.audit = audit
        checks = audit.study.known_checks.values()
        declared = [*gate.ACCURACIES, *(metric for check in checks for metric in check.metrics)]
        self.values: Row = dict.fromkeys(metric.name for metric in declared)
        self.gaps: dict[str, str] = {}
        self.doubts: list[Doubt] = []
        self._add_accuracies()
        self._add_ranking()
        self._add_evasion()
        for check in audit.party_checks:
            self._add_check(check)

    def _add_accuracies(self) -> None:
        labels = self.audit.target.labels
        right = self.audit.target.right(self.audit.scope.threat)
        self.values["clean_accuracy"] = right.mean()
        self.values["balanced_accuracy"] = balanced_accuracy(right, labels)
        self.values["majority_rate"] = np.bincount(labels).max() / len(labels)
        try:
            self.values["auc"] = skill_of(self.audit.target, self.audit.scope).auc
        except UserError as error:
            self.gaps["auc"] = str(error)

    def _add_ranking(self) -> None:
        ranking = self.audit.ranking
        if ranking is None:
            self.values |= {"most_exposed": None, "most_exposed_tied": None}
        else:
            tied = list(ranking["party"][ranking["tied"]])
            self.values["most_exposed"] = list(ranking["party"])
            self.values["most_exposed_tied"] = tied if len(tied) > 1 else []

    def _add_evasion(self) -> None:
        audit = self.audit
        survey = audit.surveys[audit.scope.threat]
        has_positive = survey.positive is not None
        self.doubts += (
            survey.doubts if has_positive else map(directions.without_directions, survey.doubts)
        )
        no_proof = None if survey.provable else survey.remarks
        self._add_accuracy("robust_accuracy", STANDING, survey.failure)
        self._add_accuracy("certified_accuracy", (PROVED,), no_proof or survey.failure)
        self._add_directions(survey)

    def _add_directions(self, survey: Survey) -> None:
        self.values |= directions.as_metrics(survey.directions())
        groups = {
            "robust_accuracy": directions.BY_ATTACKS,
            "certified_accuracy": directions.BY_PROOFS,
        }
        for accuracy, metrics in groups.items():
            names = [metric.name for metric in metrics]
            if self.values[accuracy] is None:
                self.values |= dict.fromkeys(names)
            if accuracy in self.gaps:
                self.gaps |= dict.fromkeys(names, self.gaps[accuracy])
        classes = survey.target.victim.classes
        for metric in directions.DIRECTIONS:
            if reason := directions.why_missing(metric.name, survey.positive, classes):
                self.gaps[metric.name] = reason

    def _add_accuracy(self, name: str, outcomes: tuple[int, ...], gap: str | None) -> None:
        audit = self.audit
        survey = audit.surveys[audit.scope.threat]
        if survey.looks and not gap:
            estimate = survey.accuracy(*outcomes)
            self.values[name] = estimate.value
            self.values[f"{name}_low"] = estimate.low
            self.values[f"{name}_high"] = estimate.high
            self.values[f"balanced_{name}"] = survey.balanced(*outcomes)
        unfinished = OUT_OF_TIME if audit.is_unclear(survey, audit.study.precision) else None
        if reason := gap or unfinished:
            self.gaps |= dict.fromkeys((name, f"{name}_low", f"balanced_{name}"), reason)

    def _add_check(self, check: Check) -> None:
        """Each metric at its worst over the parties, with that party's baseline."""
        if reason := _gap(self.audit, check.name, check.name):
            self.gaps |= {metric.name: reason for metric in check.metrics}
            return
        findings = self.audit.findings[check.name]
        baselines = {metric.baseline for metric in check.metrics}
        for metric in check.metrics:
            self.values[metric.name] = highest(findings).metrics.get(metric.name)
        for metric in check.metrics:
            values = [finding.metrics.get(metric.name) for finding in findings]
            if None in values:  # one party's figure is no bound on another's
                self.values[metric.name] = None
            elif metric.worse:
                choose: Any = max if metric.worse == "higher" else min
                worst = findings[values.index(choose(values))]
                self.values[metric.name] = worst.metrics[metric.name]
                if metric.baseline:
                    self.values[metric.baseline] = worst.metrics.get(metric.baseline)
            elif metric.name not in baselines and any(value != values[0] for value in values):
                self.gaps[metric.name] = "It differs between parties. Declare which is `worse`."
        for finding in findings:
            for doubt in finding.doubts:
                whose = f"For {finding.party}: " if check.by_party else ""
                self.doubts.append(replace(doubt, text=whose + doubt.text))
