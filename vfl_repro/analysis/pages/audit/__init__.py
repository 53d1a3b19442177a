"""The page of an audit, for the person who signs off the model."""

from typing import Any

from vfl_repro.analysis.pages.audit import verdict, words
from vfl_repro.analysis.pages.audit.words import Row, known
from vfl_repro.records.record import Record

HEADLINE = {
    "clean_accuracy": "Accuracy",
    "robust_accuracy": "  right, and not broken by these attacks",
    "certified_accuracy": "  right, and proved safe",
    "leak_auc": "Label leak (AUC)",
    "leak_accuracy": "Label leak (share of labels)",
    "leak_r2": "Feature leak (R²)",
    "cell_accuracy": "Gradient leak (share of cells)",
}
COMPARED = tuple(HEADLINE)
CURVES = ()
SHOWN_CLASSES = 5


def spoken(record: Record) -> list[str]:
    """The top of the page, for a terminal."""
    heading = f"{verdict.VERDICTS[record.metrics['verdict']]}. {verdict.summary(record)}"
    answers = [f"{question} {answer}" for question, answer in verdict.answers(record).items()]
    met = [f"Requirement met: {one['text']}" for one in record.details["gate"] if one["passed"]]
    return [heading, *(f"Warning: {one}" for one in verdict.warnings(record)), *answers, *met]


def content(record: Record) -> dict[str, Any]:
    """What page.html.j2 shows."""
    tables = {name: table.to_dict("records") for name, table in record.tables.items()}
    findings = [
        row | {"classes": _classes(record, row, "none"), "fixed": _classes(record, row, row["fix"])}
        for row in tables["findings"]
    ]
    examples: dict[int, list[Row]] = {}
    for row in tables["examples"]:
        examples.setdefault(row["example"], []).append(row)
    return {
        **{"title": "Audit of a federated model", "record": record, "words": words},
        "heading": verdict.VERDICTS[record.metrics["verdict"]],
        "summary": verdict.summary(record),
        "warnings": verdict.warnings(record),
        "answers": verdict.answers(record),
        "findings": findings,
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
