"""An audit's one plan in plain words: its steps, its price and what it leaves open."""

from collections.abc import Sequence
from dataclasses import replace

from vfl_repro.analysis.pages.audit_risks import Risk, positive_of, rows_of
from vfl_repro.analysis.pages.audit_words import Row, known, listed, percent, quoted
from vfl_repro.records.record import Record

BEFORE_PLANS = "This record is from a release that made none. It tried each change alone."


class PlanView:
    """What the record says of the plan, and of the second audit, which was of the plan's model."""

    def __init__(self, record: Record, risks: Sequence[Risk]) -> None:
        self.record = record
        self.risks = risks
        self.stored = record.details.get("plan") or {"reason": BEFORE_PLANS}
        self.reason = self.stored["reason"]
        self.exists = not self.reason
        self.command = record.metrics.get("plan_command")
        self.exported = self.stored.get("exported")
        self._after = {row["id"]: row for row in rows_of(record, "plan_findings")}

    def after(self, risk: Risk) -> Row | None:
        """The same finding in the second audit. None if too few partners are left for it."""
        # A check that did not run has one row, under its own name, which says why.
        row = self._after.get(risk.row["id"]) or self._after.get(risk.check.name, {})
        left = len(self.record.details["untrusted"]) - len(self.stored["dropped"])
        needed = risk.size or int(risk.check.by_party)
        if left < needed and row.get("status") != "broken":
            return None
        if row.get("id") == risk.row["id"]:
            return row
        return {**risk.row, "status": "not tested", "note": row.get("note")}

    @property
    def steps(self) -> list[str]:
        dropped = list(map(quoted, self.stored["dropped"]))
        drops = [f"Do without {listed(dropped, most=len(dropped))}"] if dropped else []
        return drops + [step["advice"] for step in self.stored["steps"] if step["fix"] != "drop"]

    @property
    def price(self) -> str:
        """What the model gives up, with no attack."""
        before = self.stored["before"]
        after = self.stored["after"]
        parts = []
        for name, title in self._titles.items():
            if known(before.get(name)) and known(after.get(name)):
                text = f"{title} goes from {_figure(name, before)} to {_figure(name, after)}"
                parts.append(text + _change(name, self.stored.get(f"{name}_cost")) + ".")
        return " ".join(parts)

    @property
    def _titles(self) -> dict[str, str]:
        positive = positive_of(self.record)
        if positive is None:
            return {"auc": "AUC", "accuracy": "Accuracy"}
        recall = f"Recall of {quoted(positive)}"
        return {"auc": "AUC", "recall": recall, "false_alarms": "The rate of false alarms"}

    @property
    def alone(self) -> str:
        """The choice that every plan has to beat."""
        alone = self.stored.get("alone")
        is_the_plan = set(self.stored.get("dropped", ())) == set(self.record.details["untrusted"])
        if not alone or (self.exists and is_the_plan):
            return ""
        before = self.stored["before"]
        figures = []
        for name in self._titles:
            if known(alone.get(name)):
                now = "" if self.exists else f" (now {_figure(name, before)})"
                title = "AUC" if name == "auc" else name.replace("_", " ")
                figures.append(f"{title} {_figure(name, alone)}{now}")
        return f"Dropping all partners would give {listed(figures)}." if figures else ""

    @property
    def still_open(self) -> str:
        """Whatever the second audit broke or did not test, also if the first found it safe."""
        sentences = []
        for status in ("broken", "not tested"):
            threats: dict[str, list[Risk]] = {}
            for risk in self.risks:
                if (after := self.after(risk)) and after["status"] == status:
                    threats.setdefault(risk.threat or risk.title, []).append(
                        replace(risk, row=after)
                    )
            # What one party can do, a larger coalition can too.
            smallest = [min(risks, key=lambda risk: risk.size) for risks in threats.values()]
            if smallest:
                sentences.append(f"{status.capitalize()}: {'; '.join(x.phrase for x in smallest)}.")
        if sentences and (reason := self.why_undefended()):
            sentences.append(reason)
        return " ".join(sentences) or "Nothing that this audit covers."

    def why_undefended(self) -> str | None:
        """Why the plan took none of the fixes against the main threat."""
        headline = self.record.details["headline"]
        tried = [row for row in rows_of(self.record, "fixes") if row["id"] == headline]
        measured = [row for row in tried if known(row["gain"])]
        dropped = self.stored.get("dropped", ())
        keeps_partners = len(dropped) < len(self.record.details["untrusted"])
        if self.stored["reason"] == BEFORE_PLANS:
            return None
        if not (measured and keeps_partners) or any(row["chosen"] for row in tried):
            return None
        strongest = max(measured, key=lambda row: row["gain"])
        flaw = strongest["note"] if known(strongest["note"]) else ""
        return f"No fix for flipped decisions fits, not even {strongest['fix']}. {flaw}".strip()

    def step_against(self, risk: Risk) -> str | None:
        """A drop is no answer to a finding that the partners who stay can still break."""
        advice = risk.row.get("advice")
        if not known(advice):
            return None
        drops = [step["advice"] for step in self.stored["steps"] if step["fix"] == "drop"]
        after = self.after(risk)
        if advice in drops and after and after["status"] == "broken":
            return "No step holds back the partners that stay."
        return f"The step against it: {advice}."

    def lines(self) -> list[str]:
        """For a terminal."""
        if not self.exists:
            return [f"There is no plan. {self.reason} {self.alone}".strip()]
        exported = self.exported and f"Its model is in {self.exported}."
        still_open = f"What stays open. {self.still_open}"
        details = filter(None, [self.price, self.alone, still_open, exported, self.command])
        return [f"The plan: {'. '.join(self.steps)}.", *(f"  {line}" for line in details)]


def _figure(name: str, figures: Row) -> str:
    return f"{figures[name]:.3f}" if name == "auc" else percent(figures[name])


def _change(name: str, cost: Sequence[float] | None) -> str:
    """The interval of the change. A cost is a loss, so its sign turns."""
    if not cost or not all(map(known, cost)):
        return ""
    _, least, most = cost
    if name == "auc":
        return f" (a change of {-most:+z.3f} to {-least:+z.3f})".replace("-", "−")
    return f" (a change of {-100 * most:+z.0f} to {-100 * least:+z.0f} points)".replace("-", "−")
