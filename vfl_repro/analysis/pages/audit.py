"""The page of an audit, for the people who sign off the model, and two audits side by side."""

from typing import Any

import pandas as pd

from vfl_repro.analysis.pages import Section, audit_summary, audit_words
from vfl_repro.analysis.pages.audit_risks import grouped, rows_of
from vfl_repro.analysis.pages.audit_summary import Summary, warnings
from vfl_repro.analysis.pages.audit_words import LABELS, MEANINGS, Row, known, percent, ranged
from vfl_repro.records.declaration import Declared
from vfl_repro.records.record import Record

SHOWN_CLASSES = 5
FIGURES = ("status", "value", "low", "high")


def spoken(record: Record) -> list[str]:
    """The summary, for a terminal."""
    return Summary(record).lines()


def content(record: Record) -> dict[str, Any]:
    """What audit.html.j2 shows."""
    summary = Summary(record)
    order = [partner.name for partner in summary.partners]
    cells = rows_of(record, "exposure")
    examples: dict[int, list[Row]] = {}
    for row in rows_of(record, "examples"):
        examples.setdefault(row["example"], []).append(row)
    untrusted = record.details["untrusted"]
    return {
        "title": "Audit of a federated model",
        "record": record,
        "words": audit_words,
        "limits": audit_summary,
        "summary": summary,
        "plan": summary.plan,
        "groups": grouped(summary.risks),
        "classes": {risk.row["id"]: _classes(record, risk.row) for risk in summary.risks},
        "declared": Declared.of(record),
        "titles": {risk.row["id"]: risk.title for risk in summary.risks},
        "decisions": _grid([cell for cell in cells if cell["check"] == "evasion"], order),
        "secrets": _grid([cell for cell in cells if cell["check"] != "evasion"], order),
        "examples": list(examples.values()),
        "fixes": rows_of(record, "fixes"),
        "trusted": [name for name in record.details["client_names"] if name not in untrusted],
    }


def _classes(record: Record, finding: Row) -> list[Row]:
    """Where the classes are uneven, those that fare the worst. Two directions say it all of two."""
    table = record.tables["classes"]
    own = table[(table["id"] == finding["id"]) & (table["defense"] == "none")]
    if not record.details["uneven"] or (len(own) == 2 and known(finding.get("hidden"))):
        return []
    return own.sort_values("robust", kind="stable").head(SHOWN_CLASSES).to_dict("records")


def _grid(cells: list[dict[str, Any]], order: list[str]) -> dict[str, Any]:
    """Parties in this `order`, and then coalitions, against threats."""
    rows: dict[tuple[int, str], dict[str, Row]] = {}
    for cell in sorted(cells, key=lambda x: (x["size"], x["size"] or order.index(x["who"]))):
        rows.setdefault((cell["size"], cell["who"]), {})[cell["threat"]] = cell
    return {"threats": list(dict.fromkeys(cell["threat"] for cell in cells)), "rows": rows}


class Changes:
    """Findings are paired by their check, reach and size of coalition."""

    def __init__(self, before: Record, after: Record) -> None:
        self.before = before
        self.after = after
        first = {row["id"]: row for row in rows_of(before, "findings")}
        second = {row["id"]: row for row in rows_of(after, "findings")}
        self.pairs = [(first.get(key), second.get(key)) for key in {**first, **second}]
        self.same_parties = before.details["untrusted"] == after.details["untrusted"]
        self.same_threshold = _threshold(before) == _threshold(after)

    def warnings(self) -> list[str]:
        sides = {"first": self.before, "second": self.after}
        found = [f"The {n} audit: {text}" for n, x in sides.items() for text in warnings(x)]
        if self.before.data_checksum != self.after.data_checksum:
            found.append("The two audits are of different data.")
        if not self.same_parties:
            found.append("The two audits distrust different parties, so they are not compared.")
        if not self.same_threshold:
            found.append("The two audits decide differently, so their decisions are not compared.")
        return found

    def _change(self, old: Row | None, new: Row | None) -> str:
        """Better or worse only where the two intervals do not overlap."""
        if not (old and new and known(old["value"]) and known(new["value"])):
            return "not tested in both"
        if not self.same_parties or any(old[key] != new[key] for key in ("assumption", "metric")):
            return "not comparable"
        if new["check"] in ("evasion", "backdoor") and not self.same_threshold:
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


def _threshold(record: Record) -> tuple[str, float] | None:
    """With its class. Without one the likeliest class wins, whichever is called positive."""
    decision = record.details.get("decision") or {}
    return (decision["positive"], decision["threshold"]) if decision.get("threshold") else None


def _cell(row: Row | None) -> str:
    if row is None or not known(row["value"]):
        return LABELS["not tested"]
    found = ranged(row["metric"], row["value"], row["low"], row["high"])
    return f"{LABELS[row['status']]}: {found} {MEANINGS.get(row['metric'], '')}".strip()
