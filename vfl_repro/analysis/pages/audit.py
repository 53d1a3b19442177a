"""The page of an audit, for the person who signs off the model, and two audits side by side."""

from typing import Any

import pandas as pd

from vfl_repro.analysis.pages import Section, audit_words
from vfl_repro.analysis.pages.audit_words import (
    LABELS,
    STATUSES,
    Row,
    assumption,
    caveat,
    change,
    helps,
    known,
    listed,
    percent,
    quoted,
    ranged,
)
from vfl_repro.records.declaration import Declared
from vfl_repro.records.record import Record

VERDICTS = {
    "broken": "Broken",
    "not tested": "Incomplete",
    "not broken": "Not broken by these attacks",
    "proved safe": "Proved safe",
}
SHOWN_CLASSES = 5
FIGURES = ("status", "value", "low", "high")
MEANINGS = {
    "robust_accuracy": "stay right",
    "leak_auc": "AUC",
    "leak_accuracy": "of labels read",
    "leak_r2": "rebuilt",
    "cell_accuracy": "of cells recovered",
    "leak_tpr": "of members found",
    "backdoor_success": "sent to the target",
}


def findings_of(record: Record) -> list[Row]:
    return record.tables["findings"].to_dict("records")


def summary(record: Record) -> str:
    """How many of the findings have each status."""
    statuses = record.tables["findings"]["status"].tolist()
    counts = [
        f"{statuses.count(status)} {LABELS[status].lower()}"
        for status in STATUSES
        if status in statuses
    ]
    return f"Of {len(statuses)} threats: {', '.join(counts)}."


def warnings(record: Record) -> list[str]:
    found = list(record.details["warnings"])
    if record.metrics["out_of_time"]:
        resume = "Run it again to go on" if record.details["resumable"] else "Raise minutes"
        found.insert(0, f"The time budget ran out, so this audit is unfinished. {resume}.")
    return found


def answers(record: Record) -> dict[str, str]:
    rows = findings_of(record)
    found = {
        "Who can hurt us?": _who(record),
        "How badly?": " ".join([_how_badly(record, rows), *_leaks(record, rows)]),
        "What is proved?": _proof(record, rows),
        "What should we change?": _advice(record, rows),
        "What was not tested?": _untested(record, rows),
    }
    return {question: answer for question, answer in found.items() if answer}


def _who(record: Record) -> str:
    if "parties" not in record.tables or record.tables["parties"].empty:
        return f"The parties were not ranked. {record.details['ranking_gap'] or ''}"
    parties = record.tables["parties"].to_dict("records")
    tied = record.metrics["most_exposed_tied"]
    first = parties[0]
    if not any(party["flipped"] for party in parties):
        return "No attack through one party alone flipped a decision, so none can be ranked first."
    if first["change"] > 1:
        effect = f"their whole range flips {percent(first['flipped'])}"
    else:
        effect = f"{change(first['change'])} of their range flips half"
    leader = quoted(first["party"])
    sender = leader if tied else "it"
    needs = f"Moving the values that {sender} sends by {effect} of the correct decisions"
    if tied:
        return f"It is a tie: {listed(list(map(quoted, tied)))} are about equally exposed. {needs}."
    if len(parties) == 1:
        return f"{leader}, the only party that is not trusted. {needs}."
    second = parties[1]
    rival = f"The next, {quoted(second['party'])}, needs {change(second['change'])}."
    return f"{leader}, most of all. {needs}. {rival}"


def _headline(record: Record, rows: list[Row]) -> Row | None:
    row = next((row for row in rows if row["id"] == record.details["headline"]), None)
    return row if row and row["status"] != "not tested" else None


def _how_badly(record: Record, rows: list[Row]) -> str:
    text = f"The model gets {percent(record.metrics['clean_accuracy'])} of its decisions right."
    if (row := _headline(record, rows)) is None:
        return text
    left = ranged("", row["value"], row["low"], row["high"])
    return f"{text} With {_threat(record, row)}, these attacks leave {left} right."


def _within(who: str) -> str:
    return who[0].lower() + who[1:] if who.startswith("Any ") else who


def _leaks(record: Record, rows: list[Row]) -> list[str]:
    declared = Declared.of(record)
    harms: dict[str, list[str]] = {}
    for row in rows:
        check = declared.check(row["check"])
        if row["status"] == "broken" and check.harm:
            harms.setdefault(check.when, []).append(check.harm)
    return [f"{when}, {listed(found)}." for when, found in harms.items()]


def _proof(record: Record, rows: list[Row]) -> str:
    certified = record.metrics["certified_accuracy"]
    threat = record.details["threat"]
    if certified is None or (row := _headline(record, rows)) is None:
        return "Nothing is proved under the main threat."
    against = _threat(record, row)
    if not certified:
        return f"No decision is proved safe from {against}."
    text = f"{percent(certified)} of all decisions are right and proved safe from {against}."
    if threat["reach"] == "any" and threat["clip"]:
        text += " That holds only if the server clips each value to its range in training."
    return f"{text} The proof is about the given weights, not a training in which a party cheats."


def _advice(record: Record, rows: list[Row]) -> str:
    broken = [row for row in rows if row["status"] == "broken"]
    best: dict[str, Row] = {}
    for row in filter(helps, broken):
        best.setdefault(row["check"], row)
    steps = [
        f"Against {_threat(record, row)}: {row['advice'].lower()}.{caveat(row)}"
        for row in best.values()
    ]
    if left := [row for row in broken if not helps(row)]:
        reasons = dict.fromkeys(str(row["fix_note"]) for row in left if known(row["fix_note"]))
        if not steps and len(reasons) == 1:
            return next(iter(reasons))
        others = f", and {len(left) - 1} more" if len(left) > 1 else ""
        steps.append(f"No change was found against {_threat(record, left[0])}{others}.")
    if len(best) > 1:
        steps.append("Each change was measured alone.")
    return "\n".join(steps)


def _threat(record: Record, row: Row) -> str:
    if row["check"] != "evasion":
        return Declared.of(record).check(row["check"]).title.lower()
    threat = record.details["threat"] | {"reach": row["id"].split()[0]}
    return f"{_within(row['who'])} {assumption(threat, short=True)}"


def _untested(record: Record, rows: list[Row]) -> str:
    titles = (
        Declared.of(record).check(row["check"]).title.lower()
        for row in rows
        if row["status"] == "not tested"
    )
    checks = list(dict.fromkeys(titles))
    here = f"{listed(checks).capitalize()}: the findings say why. " if checks else ""
    outside = "a server that hijacks the training, and poisoned labels, are outside this audit."
    if all(row["check"] != "backdoor" for row in rows):  # a record from before that check
        return f"{here}Backdoors, {outside}"
    return here + outside.capitalize()


def spoken(record: Record) -> list[str]:
    """The top of the page, for a terminal."""
    heading = f"{VERDICTS[record.metrics['verdict']]}. {summary(record)}"
    lines = [f"{question} {answer}" for question, answer in answers(record).items()]
    met = [
        f"Requirement met: {verdict['text']}"
        for verdict in record.details["gate"]
        if verdict["passed"]
    ]
    return [heading, *(f"Warning: {warning}" for warning in warnings(record)), *lines, *met]


def content(record: Record) -> dict[str, Any]:
    """What audit.html.j2 shows."""
    tables = {name: table.to_dict("records") for name, table in record.tables.items()}
    findings = [
        row | {"classes": _classes(record, row, "none"), "fixed": _classes(record, row, row["fix"])}
        for row in tables["findings"]
    ]
    examples: dict[int, list[Row]] = {}
    for row in tables["examples"]:
        examples.setdefault(row["example"], []).append(row)
    return {
        "title": "Audit of a federated model",
        "record": record,
        "words": audit_words,
        "heading": VERDICTS[record.metrics["verdict"]],
        "summary": summary(record),
        "warnings": warnings(record),
        "answers": answers(record),
        "findings": findings,
        "declared": Declared.of(record),
        "by_id": {row["id"]: row for row in findings},
        "decisions": _grid(
            record, [row for row in tables["exposure"] if row["check"] == "evasion"]
        ),
        "secrets": _grid(record, [row for row in tables["exposure"] if row["check"] != "evasion"]),
        "parties": tables.get("parties", []),
        "examples": list(examples.values()),
        "fixes": tables["fixes"],
        "trusted": [
            x for x in record.details["client_names"] if x not in record.details["untrusted"]
        ],
    }


def _classes(record: Record, finding: Row, defense: Any) -> list[Row]:
    """Where the classes are uneven, those that fare the worst."""
    table = record.tables["classes"]
    if not record.details["uneven"] or not known(defense):
        return []
    own = table[(table["id"] == finding["id"]) & (table["defense"] == defense)]
    return own.sort_values("robust", kind="stable").head(SHOWN_CLASSES).to_dict("records")


def _grid(record: Record, cells: list[Row]) -> dict[str, Any]:
    """Parties, the most exposed first, and then coalitions, against threats."""
    order = record.metrics["most_exposed"] or record.details["untrusted"]
    rows: dict[tuple[int, str], dict[str, Row]] = {}
    for cell in sorted(cells, key=lambda x: (x["size"], x["size"] or order.index(x["who"]))):
        rows.setdefault((cell["size"], cell["who"]), {})[cell["threat"]] = cell
    return {"threats": list(dict.fromkeys(cell["threat"] for cell in cells)), "rows": rows}


class Changes:
    """Findings are paired by their check, reach and size of coalition."""

    def __init__(self, before: Record, after: Record) -> None:
        self.before = before
        self.after = after
        first, second = ({row["id"]: row for row in findings_of(x)} for x in (before, after))
        self.pairs = [(first.get(key), second.get(key)) for key in {**first, **second}]
        self.same_parties = before.details["untrusted"] == after.details["untrusted"]

    def warnings(self) -> list[str]:
        sides = {"first": self.before, "second": self.after}
        found = [f"The {n} audit: {text}" for n, x in sides.items() for text in warnings(x)]
        if self.before.data_checksum != self.after.data_checksum:
            found.append("The two audits are of different data.")
        if not self.same_parties:
            found.append("The two audits distrust different parties, so they are not compared.")
        return found

    def _change(self, old: Row | None, new: Row | None) -> str:
        """Better or worse only where the two intervals do not overlap."""
        if not (old and new and known(old["value"]) and known(new["value"])):
            return "not tested in both"
        if not self.same_parties or any(old[key] != new[key] for key in ("assumption", "metric")):
            return "not comparable"
        if new["low"] <= old["high"] and old["low"] <= new["high"]:
            return "no clear change"
        return "better" if (new["value"] > old["value"]) == (new["check"] == "evasion") else "worse"

    def numbers(self) -> pd.DataFrame:
        rows = []
        for old, new in self.pairs:
            row = {key: (old or new or {})[key] for key in ("id", "who", "assumption", "metric")}
            for side, finding in (("before", old), ("after", new)):
                row |= {f"{side}_{key}": finding and finding[key] for key in FIGURES}
            rows.append(row | {"change": self._change(old, new)})
        return pd.DataFrame(rows)

    def section(self) -> Section:
        accuracies = (percent(x.metrics["clean_accuracy"]) for x in (self.before, self.after))
        rows = [("Accuracy with no attack", *accuracies, "")]
        for old, new in self.pairs:
            about = old or new or {}
            threat = f"{about['who']}, if it {about['assumption']}"
            rows.append((threat, _cell(old), _cell(new), self._change(old, new)))
        text = (
            "The first audit under runs is taken as before, and the second as after. A change is "
            "better or worse only where the two 95% intervals do not overlap."
        )
        table = pd.DataFrame(rows, columns=["Threat", "Before", "After", "Change"])
        return Section("Before and after", text, table=table)


def _cell(row: Row | None) -> str:
    if row is None or not known(row["value"]):
        return LABELS["not tested"]
    found = ranged(row["metric"], row["value"], row["low"], row["high"])
    return f"{LABELS[row['status']]}: {found} {MEANINGS.get(row['metric'], '')}".strip()
