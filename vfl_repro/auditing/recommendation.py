"""Adds the partners' worth and the plan to an audit's record, and writes the export."""

from typing import Any

import pandas as pd

from vfl_repro.analysis.pages.audit_words import listed
from vfl_repro.auditing.advice import Advice
from vfl_repro.auditing.findings import id_of, record_of
from vfl_repro.auditing.fixes import dropping, spelt
from vfl_repro.auditing.plan import WHOLE, Plan
from vfl_repro.auditing.run import Audit
from vfl_repro.auditing.skill import skill_of
from vfl_repro.evasion.study import EVASION
from vfl_repro.records.declaration import Fix
from vfl_repro.records.record import Record

Row = dict[str, Any]
TRIED = ["id", "fix", "gain", "cost", "chosen", "note"]
WORTH = ["party", "worth", "worth_low", "worth_high"]
UNPROTECTED = 0.1  # a class of which less stays right under attack


def add_advice(record: Record, advice: Advice) -> None:
    """The export is the plan's model, or without a plan the audited one."""
    _add_worth(record, advice)
    record.tables["fixes"] = pd.DataFrame(_tried(advice), columns=TRIED)
    record.metrics["plan_command"] = None
    record.details["plan"] = {"reason": advice.no_plan}
    audit = advice.audit
    if advice.plan and advice.second:
        _Recommendation(record, advice, advice.plan, advice.second).add()
        return
    _fill_findings(record, [{"fix_note": advice.no_plan}] * len(record.tables["findings"]))
    audit.export(record)
    if audit.study.export and audit.study.fixes and audit.study.defense is None:
        record.notes.append("There is no plan, so the export is the audited model, unchanged.")


def _add_worth(record: Record, advice: Advice) -> None:
    record.details["worth_gap"] = advice.worth_gap
    rows = [(name, *worth) for name, worth in advice.worth.items()]
    worth = pd.DataFrame(rows, columns=WORTH)
    ranking = record.tables.get("parties")
    if ranking is not None and len(ranking):
        record.tables["parties"] = ranking.merge(worth, how="left", on="party")
    elif rows:
        record.tables["parties"] = worth


def _tried(advice: Advice) -> list[Row]:
    plan = advice.plan or Plan()
    rows = []
    for tried in advice.search.tried:
        chosen = plan.fixes if tried.against == WHOLE else [plan.chosen.get(tried.against)]
        rows.append(
            {
                "id": tried.against,
                "fix": spelt(tried.fixes),
                "gain": tried.gain,
                "cost": tried.cost,
                "chosen": list(tried.fixes) == chosen,
                "note": tried.flaw,
            }
        )
    return rows


def _fill_findings(record: Record, additions: list[Row]) -> None:
    """One for each finding. Only the broken ones take theirs."""
    findings = record.tables["findings"]
    pairs = zip(findings.to_dict("records"), additions, strict=True)
    rows = [row | added if row["status"] == "broken" else row for row, added in pairs]
    record.tables["findings"] = pd.DataFrame(rows, columns=findings.columns)


class _Recommendation:
    """A plan, with the `second` audit of its model."""

    def __init__(self, record: Record, advice: Advice, plan: Plan, second: Audit) -> None:
        self.record = record
        self.audit = advice.audit
        self.trials = advice.trials
        self.plan = plan
        self.second = second
        self.after = record_of(second)
        self.command = self.audit.context.command_for(plan.fixes)
        self.skill_before = skill_of(self.audit.target, self.audit.scope)
        self.skill_after = skill_of(second.target, second.scope)

    def add(self) -> None:
        record = self.record
        findings = record.tables["findings"]
        _fill_findings(record, [self._outcome(row) for row in findings.to_dict("records")])
        classes = self.after.tables["classes"].assign(defense=spelt(self.plan.fixes))
        if len(classes):
            record.tables["classes"] = pd.concat(
                [record.tables["classes"], classes], ignore_index=True
            )
        record.tables["plan_findings"] = self.after.tables["findings"]
        record.metrics["plan_command"] = self.command
        record.details["plan"] = self._details()
        self.second.export(self.after)
        if "outputs" in self.after.details:
            record.details["outputs"] = self.after.details["outputs"]
            record.details["plan"]["exported"] = str(self.audit.study.export)
            record.notes.append("The export is the plan's model, and not the audited one.")

    def _details(self) -> Row:
        table = self.record.tables["findings"]
        is_met = (table["status"] == "broken") | table["id"].isin(list(self.plan.chosen))
        findings = table[is_met].to_dict("records")
        steps = [
            {
                "fix": fix.name,
                "advice": fix.advice,
                "against": [row["id"] for row in findings if fix in self._fixes_against(row)],
            }
            for fix in self.plan.fixes
        ]
        alone = self.trials.alone()
        return {
            "reason": None,
            "steps": steps,
            "dropped": list(self.plan.dropped),
            "before": self.skill_before.summary,
            "after": self.skill_after.summary,
            "alone": alone and alone.test.summary,
            "auc_cost": self.skill_before.auc_lost_by(self.skill_after),
            "recall_cost": self.skill_before.recall_lost_by(self.skill_after),
            "verdict": self.after.metrics["verdict"],
            "notes": [note for note in self.after.notes if note not in self.record.notes],
            "exported": None,
        }

    def _fixes_against(self, finding: Row) -> list[Fix]:
        """The plan's steps that bear on a finding, the most specific first."""
        check = finding["check"]
        concern = self.record.details["headline"] if check == EVASION.name else check
        own = [self.plan.chosen[concern]] if concern in self.plan.chosen else []
        by_party = self.audit.study.known_checks[check].by_party
        return own + dropping(self.plan.dropped if by_party else ())

    def _outcome(self, finding: Row) -> Row:
        """A finding's step of the plan, and its figure in the second audit."""
        fixes = self._fixes_against(finding)
        if not fixes:
            return {"fix_note": "No change for it fits into the plan."}
        before = self.skill_before
        after = self.skill_after
        row: Row = {
            "fix": spelt(fixes[:1]),
            "advice": fixes[0].advice,
            "cost": before.right.mean() - after.right.mean(),
            "balanced_cost": before.balanced_accuracy - after.balanced_accuracy,
            "command": self.command,
        }
        later = self.after.tables["findings"].set_index("id")
        if finding["id"] not in later.index:
            return row | {"fix_note": "The plan leaves no such partners."}
        found = later.loc[finding["id"]]
        row["fix_note"] = found["note"]
        if found["status"] == "not tested" or self._is_doubted(finding):
            return row
        figures = ("value", "low", "high", "baseline", "proved")
        row |= {f"fix_{name}": found[name] for name in figures}
        classes = self.after.tables["classes"]
        exposed = classes[(classes["id"] == finding["id"]) & (classes["robust"] < UNPROTECTED)]
        if len(exposed):
            row["unprotected"] = listed(list(exposed["name"]))
        return row

    def _is_doubted(self, finding: Row) -> bool:
        """In the second audit, where it may be broken all the same."""
        second = self.second
        if finding["check"] != EVASION.name:
            return any(found.is_doubted for found in second.findings.get(finding["check"], []))
        threats = [threat for threat in second.main_threats if id_of(threat) == finding["id"]]
        return any(second.surveys[threat].doubts for threat in threats)
