"""An audit's findings by whose risk they are, and its partners by what they can do to us.

"We" run the server and hold the labels.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from vfl_repro.analysis.pages.audit_words import STATUSES, Row, assumption, known
from vfl_repro.records.declaration import Check, Declared
from vfl_repro.records.record import Record

GROUPS = {
    "us": "Risks to us, from partners",
    "partners": "Risks to partners, from our server",
    "people": "Risks to the people in the data",
}


def rows_of(record: Record, table: str) -> list[dict[str, Any]]:
    return record.tables[table].to_dict("records") if table in record.tables else []


def positive_of(record: Record) -> str | None:
    """The class that the model is there to catch, if it has one."""
    return (record.details.get("decision") or {}).get("positive")


def harm_of(row: Row) -> tuple[float, float]:
    """A share, and the upper end of its interval. A hidden case counts before other flips."""
    for name in ("hidden", "flipped"):
        if known(row.get(name)):
            return row[name], row[f"{name}_high"]
    severity = row["severity"] if known(row.get("severity")) else 0
    return severity, severity


def most_exposed(cells: Sequence[Row], least_change: Collection[str]) -> list[str]:
    """Of single parties under one threat, those that do the most harm.

    Of equals, those in `least_change` come first: they need the smallest nudge.
    """
    broken = [cell for cell in cells if cell["status"] == "broken"]
    most = max((harm_of(cell)[0] for cell in broken), default=0)
    if not most:  # nobody hides a case, so the false alarms decide
        broken = [{**cell, "hidden": None} for cell in broken]
        most = max((harm_of(cell)[0] for cell in broken), default=0)
    leaders = [cell["who"] for cell in broken if harm_of(cell)[1] >= most]
    return [name for name in least_change if name in leaders] or leaders


@dataclass(frozen=True)
class Risk:
    """One finding, as the summary and the details both show it.

    Args:
        row: Its row in the table `findings`.
        check: What it is a finding of.
        threat: For flipped decisions, how they are attacked, in a few words.
        size: For flipped decisions, that of the coalition.
        exposed: For flipped decisions, the parties that do the most harm alone.
        source: Whether a leak's training was "recorded" or "retrained", if the record says.
    """

    row: Row
    check: Check
    threat: str = ""
    size: int = 0
    exposed: Sequence[str] = ()
    source: str | None = None

    @property
    def status(self) -> str:
        return str(self.row["status"])

    @property
    def title(self) -> str:
        return f"{self.row['who']} {self.threat}" if self.threat else self.check.title

    @property
    def phrase(self) -> str:
        """The title within a sentence. A party's name keeps its capitals."""
        is_named = self.threat and not self.row["who"].startswith(("Any ", "No party"))
        return self.title if is_named else self.title[0].lower() + self.title[1:]


def risks_of(record: Record) -> list[Risk]:
    """The most harmful first. One that holds only under a condition follows those that do not."""
    declared = Declared.of(record)
    rows = rows_of(record, "findings")
    risks = [_risk(record, row, declared.check(row["check"])) for row in rows]

    def order(risk: Risk) -> tuple[object, ...]:
        harm = round(harm_of(risk.row)[0], 2)  # so that of equals, the one that takes least leads
        is_conditional = bool(risk.check.aside)
        return STATUSES.index(risk.status), is_conditional, -harm, not risk.threat, risk.size

    return sorted(risks, key=order)


def _risk(record: Record, row: Row, check: Check) -> Risk:
    reach, _, size = row["id"].partition(" ")
    if check.name != "evasion" or not size:
        return Risk(row, check, source=record.details.get("leak_source", {}).get(check.name))
    threat = assumption(record.details["threat"] | {"reach": reach}, short=True)
    cells = [cell for cell in single_cells(record) if cell["threat"] == threat]
    least_change = [party["party"] for party in _ranked(record) if party["tied"]]
    exposed = most_exposed(cells, least_change) if size == "1" else []
    return Risk(row, check, threat=threat, size=int(size), exposed=exposed)


def single_cells(record: Record) -> list[dict[str, Any]]:
    """Those of the table `exposure` that are about one party."""
    return [cell for cell in rows_of(record, "exposure") if not cell["size"]]


def _ranked(record: Record) -> list[dict[str, Any]]:
    return [party for party in rows_of(record, "parties") if known(party.get("change"))]


def grouped(risks: Sequence[Risk]) -> dict[str, list[Risk]]:
    """By the heading of their group, for the groups that have any."""
    groups = {
        heading: [risk for risk in risks if risk.check.risk_to == name]
        for name, heading in GROUPS.items()
    }
    return {heading: members for heading, members in groups.items() if members}


def leaders_of(risks: Sequence[Risk]) -> dict[tuple[str, ...], list[str]]:
    """For each set of parties that some finding names as the most exposed, those threats."""
    threats: dict[tuple[str, ...], list[str]] = {}
    for risk in risks:
        if risk.exposed:
            threats.setdefault(tuple(risk.exposed), []).append(risk.threat)
    return threats


@dataclass(frozen=True)
class Partner:
    """`about` is its row in the table `parties`, and `cells` its exposure, by threat."""

    name: str
    about: Row
    cells: dict[str, Row]


def partners_of(record: Record, risks: Sequence[Risk]) -> list[Partner]:
    """Those that the findings name come first, and then those that need the smallest nudge."""
    about = {party["party"]: party for party in rows_of(record, "parties")}
    leaders = [name for names in leaders_of(risks) for name in names]
    names = dict.fromkeys([*leaders, *about, *record.details["untrusted"]])
    cells: dict[str, dict[str, Row]] = {name: {} for name in names}
    for cell in single_cells(record):
        cells[cell["who"]][cell["threat"]] = cell
    return [Partner(name, about.get(name, {}), cells[name]) for name in names]
