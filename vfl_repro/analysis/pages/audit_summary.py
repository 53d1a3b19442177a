"""The summary of an audit, which prints on one sheet, and which the terminal tells too."""

from collections.abc import Iterable

from vfl_repro.analysis.pages.audit_plan import PlanView
from vfl_repro.analysis.pages.audit_risks import (
    Risk,
    grouped,
    leaders_of,
    partners_of,
    positive_of,
    risks_of,
    rows_of,
)
from vfl_repro.analysis.pages.audit_words import (
    SOURCES,
    STATUSES,
    Row,
    brief,
    known,
    listed,
    percent,
    quoted,
    ranged,
    share_in,
)
from vfl_repro.records.notes import PARTIAL_DATA, STAND_IN, as_note
from vfl_repro.records.record import Record

VERDICTS = {
    "broken": "Broken",
    "not tested": "Incomplete",
    "not broken": "Not broken by these attacks",
    "proved safe": "Proved safe",
}
SHOWN_PARTNERS = 7
SHOWN_MISSES = 2
NO_PLAN_STOPS_IT = "No plan was found that stops this at a cost that could be accepted."
SHOWN_DIGITS = 12  # of a hash


def warnings(record: Record) -> list[str]:
    found = list(record.details["warnings"])
    if record.metrics["out_of_time"]:
        resume = "Run it again to go on" if record.details["resumable"] else "Raise minutes"
        found.insert(0, f"The time budget ran out, so this audit is unfinished. {resume}.")
    return found


def counted(rows: Iterable[Row]) -> str:
    """How many findings have each status."""
    statuses = [row["status"] for row in rows]
    return ", ".join(f"{statuses.count(one)} {one}" for one in STATUSES if one in statuses)


class Summary:
    """Every sentence here is made from the same `risks` as the findings below it."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.risks = risks_of(record)
        self.partners = partners_of(record, self.risks)
        self.plan = PlanView(record, self.risks)
        self.positive = positive_of(record)
        self.heading = VERDICTS[record.metrics["verdict"]]
        self.warnings = warnings(record)
        self.misses = [one["text"] for one in record.details["gate"] if not one["passed"]]

    @property
    def counts(self) -> str:
        text = f"Of {len(self.risks)} threats: {counted(risk.row for risk in self.risks)}."
        if not self.plan.exists:
            return text
        after = [self.plan.after(risk) for risk in self.risks]
        gone = f"{after.count(None)} no longer possible" if None in after else ""
        parts = filter(None, [counted(filter(None, after)), gone])
        return f"{text} With the plan: {', '.join(parts)}."

    @property
    def stamp(self) -> dict[str, str]:
        """What ties a printed sheet to one run."""
        record = self.record
        hashes = {"Model": record.details.get("model_checksum"), "Data": record.data_checksum}
        return {
            "Date": (record.date or "not recorded").partition("T")[0],
            "vfl-repro": record.versions["vfl-repro"],
            **{name: (value or "no hash")[:SHOWN_DIGITS] for name, value in hashes.items()},
        }

    @property
    def headline(self) -> str:
        """What the main threat does. Where one class is what matters, to that class."""
        main = next((x for x in self.risks if x.row["id"] == self.record.details["headline"]), None)
        if main is None or main.status == "not tested":
            return f"{self._skill} What the main threat does to its decisions was not tested."
        text = f"{self._skill} With {main.phrase}, {self._damage(main.row)} {self._proof}"
        return f"{text} {NO_PLAN_STOPS_IT}" if self.plan.why_undefended() else text

    @property
    def _rarest(self) -> Row | None:
        """Its row under the main threat, where classes are uneven and none is the positive one."""
        details = self.record.details
        rows = [
            row
            for row in rows_of(self.record, "classes")
            if row["id"] == details["headline"] and row["defense"] == "none"
        ]
        if self.positive is not None or not details["uneven"]:
            return None
        return min(rows, key=lambda row: row["total"], default=None)

    @property
    def _skill(self) -> str:
        metrics = self.record.metrics
        if self.positive is not None:
            cases = f"the {quoted(self.positive)} cases"
            threshold = self.record.details["decision"]["threshold"]
            at = f" at a threshold of {threshold:g}" if known(threshold) else ""
            if not known(metrics["recall"]):
                return f"It is not known how many of {cases} the model catches."
            return f"The model catches {percent(metrics['recall'])} of {cases}{at}."
        text = f"The model gets {percent(metrics['clean_accuracy'])} of its decisions right"
        if rarest := self._rarest:
            name = quoted(rarest["name"])
            text += f", and {percent(rarest['accuracy'])} in the rarest class, {name}"
        return text + "."

    def _damage(self, row: Row) -> str:
        if row["status"] == "proved safe":
            return "no attack can flip a correct decision in the test rows."
        if known(row.get("hidden")):
            text = f"these attacks hide {share_in(row, 'hidden')} of the caught cases"
            if known(row.get("alarmed")):
                alarmed = share_in(row, "alarmed")
                text += f", and turn {alarmed} of the rightly cleared ones into false alarms"
            return text + "."
        if (rarest := self._rarest) and rarest["samples"]:
            own = f"{share_in(rarest, 'flipped')} of that class's correct decisions"
            return f"these attacks flip {own}, and {share_in(row, 'flipped')} of all."
        left = ranged("", row["value"], row["low"], row["high"])
        return f"these attacks leave {left} of all decisions right."

    @property
    def _proof(self) -> str:
        metrics = self.record.metrics
        if self.positive is None:
            proved = metrics["certified_accuracy"]
            text = "{} of all decisions are right and proved safe from that"
            nothing = "No decision is proved safe from that."
        else:
            proved = metrics["certified_recall"]
            text = "{} of all such cases are caught and proved safe from that"
            nothing = "No caught case is proved safe from that."
        if not proved:
            return nothing
        threat = self.record.details["threat"]
        if threat["reach"] == "any" and threat["clip"]:
            text += ", if the server clips each value to its range in training"
        return text.format(percent(proved)) + "."

    @property
    def groups(self) -> dict[str, list[Risk]]:
        """The findings without the coalitions between one party and the largest."""
        sizes = (0, 1, self.record.details["threat"]["corrupt"])
        return grouped([risk for risk in self.risks if risk.size in sizes])

    @property
    def who(self) -> str:
        """The parties that the findings name as the most exposed, each with its threats."""
        if not self.partners:
            return "No untrusted party is left."
        if len(self.partners) == 1:
            return f"{quoted(self.partners[0].name)} is the only party that is not trusted."
        leaders = leaders_of(self.risks)
        if not leaders:
            singles = [risk.status for risk in self.risks if risk.size == 1]
            if not singles or "not tested" in singles:
                return "It is not known which partner can do the most harm to decisions."
            return "No attack through one partner alone flipped a decision."
        parts = [
            f"{listed(list(map(quoted, names)))}{', in a tie' * (len(names) > 1)} "
            f"({', '.join(threats)})"
            for names, threats in leaders.items()
        ]
        return f"Decisions are most exposed to {', and to '.join(parts)}."

    @property
    def columns(self) -> dict[str, str]:
        """Of the table of partners: the threats to us that were measured for some partner."""
        ours = [risk for risk in self.risks if risk.check.risk_to == "us" and risk.size < 2]
        titles = {
            risk.threat or risk.check.name: risk.threat.capitalize() or risk.check.title
            for risk in sorted(ours, key=lambda risk: not risk.threat)
        }
        measured = {
            threat
            for partner in self.partners
            for threat, cell in partner.cells.items()
            if cell["status"] != "not tested"
        }
        return {threat: title for threat, title in titles.items() if threat in measured}

    @property
    def sources(self) -> str:
        """On which training the leaks were measured."""
        sentences = []
        for source, words in SOURCES.items():
            if leaks := [risk.phrase for risk in self.risks if risk.source == source]:
                sentences.append(f"Measured on {words}: {listed(leaks)}.")
        if self.plan.exists and any(risk.source == "recorded" for risk in self.risks):
            sentences.append("The plan's leaks are of a retraining, so record its training too.")
        return " ".join(sentences)

    @property
    def limits_of_data(self) -> list[str]:
        """The notes which say that the data or the model is not the real thing."""
        return [
            note for note in self.record.notes if as_note(note).kind in (STAND_IN, PARTIAL_DATA)
        ]

    @property
    def outside(self) -> str:
        has_backdoors = any(risk.check.name == "backdoor" for risk in self.risks)
        backdoors = "" if has_backdoors else "backdoors, "  # in a record from before that check
        return f"Not covered: {backdoors}a server that hijacks the training, and poisoned labels."

    def lines(self) -> list[str]:
        """For a terminal: of each group, the worst finding."""
        lines = [f"{self.heading}. {self.counts}", self.headline]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        for heading, risks in grouped(self.risks).items():
            worst = risks[0]
            lines.append(f"{heading}: {counted(risk.row for risk in risks)}.")
            if worst.status == "broken":
                title = f"{worst.check.aside} {worst.title}".strip()
                lines.append(f"  {title}: {brief(worst.row)}.")
        lines += [self.who, self.sources, *self.plan.lines()]
        met = [one["text"] for one in self.record.details["gate"] if one["passed"]]
        return [*filter(None, lines), *(f"Requirement met: {text}" for text in met)]
