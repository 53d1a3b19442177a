"""The answers at the top of an audit's page: who, how badly, with what proof, and what to do."""

from vfl_repro.analysis.pages.audit import words
from vfl_repro.analysis.pages.audit.words import Row, known, listed, percent, quoted, ranged
from vfl_repro.records.record import Record

VERDICTS = {
    "broken": "Broken",
    "not tested": "Incomplete",
    "not broken": "Not broken by these attacks",
    "proved safe": "Proved safe",
}


def findings_of(record: Record) -> list[Row]:
    return record.tables["findings"].to_dict("records")


def summary(record: Record) -> str:
    """How many of the findings have each status."""
    statuses = record.tables["findings"]["status"].tolist()
    counts = [
        f"{statuses.count(status)} {words.LABELS[status].lower()}"
        for status in words.STATUSES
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
        "How badly?": " ".join([_how_badly(record, rows), *_leaks(rows)]),
        "What is proved?": _proof(record, rows),
        "What should we change?": _advice(record, rows),
        "What was not tested?": _untested(rows),
    }
    return {question: answer for question, answer in found.items() if answer}


def _who(record: Record) -> str:
    if "parties" not in record.tables or record.tables["parties"].empty:
        return f"The parties were not ranked. {record.details['ranking_gap'] or ''}"
    parties, tied = record.tables["parties"].to_dict("records"), record.metrics["most_exposed_tied"]
    first = parties[0]
    if not any(one["flipped"] for one in parties):
        return "No attack through one party alone flipped a decision, so none can be ranked first."
    if first["change"] > 1:
        effect = f"their whole range flips {percent(first['flipped'])}"
    else:
        effect = f"{words.change(first['change'])} of their range flips half"
    leader = quoted(first["party"])
    sender = leader if tied else "it"
    needs = f"Moving the values that {sender} sends by {effect} of the correct decisions"
    if tied:
        return f"It is a tie: {listed(list(map(quoted, tied)))} are about equally exposed. {needs}."
    if len(parties) == 1:
        return f"{leader}, the only party that is not trusted. {needs}."
    second = parties[1]
    rival = f"The next, {quoted(second['party'])}, needs {words.change(second['change'])}."
    return f"{leader}, most of all. {needs}. {rival}"


def _headline(record: Record, rows: list[Row]) -> Row | None:
    row = next((one for one in rows if one["id"] == record.details["headline"]), None)
    return row if row and row["status"] != "not tested" else None


def _how_badly(record: Record, rows: list[Row]) -> str:
    text = f"The model gets {percent(record.metrics['clean_accuracy'])} of its decisions right."
    if (row := _headline(record, rows)) is None:
        return text
    left = ranged("", row["value"], row["low"], row["high"])
    return f"{text} With {_threat(record, row)}, these attacks leave {left} right."


def _within(who: str) -> str:
    return who[0].lower() + who[1:] if who.startswith("Any ") else who


def _leaks(rows: list[Row]) -> list[str]:
    leaks = {
        "labels": "a party can read the labels",
        "features": "the server can rebuild a party's data",
        "gradients": "the weights' gradients give rows away",
    }
    found = [leaks[x["check"]] for x in rows if x["check"] in leaks and x["status"] == "broken"]
    return [f"In training, {listed(found)}."] if found else []


def _proof(record: Record, rows: list[Row]) -> str:
    certified, threat = record.metrics["certified_accuracy"], record.details["threat"]
    if certified is None or (row := _headline(record, rows)) is None:
        return "Nothing is proved under the main threat."
    against = _threat(record, row)
    if not certified:
        return f"No decision is proved safe from {against}."
    clipped = threat["reach"] == "any" and threat["clip"]
    clip = " That holds only if the server clips each value to its range in training." * clipped
    return f"{percent(certified)} of all decisions are right and proved safe from {against}.{clip}"


def _advice(record: Record, rows: list[Row]) -> str:
    broken = [row for row in rows if row["status"] == "broken"]
    best: dict[str, Row] = {}
    for row in filter(words.helps, broken):
        best.setdefault(row["check"], row)
    steps = [
        f"Against {_threat(record, row)}: {row['advice'].lower()}.{words.caveat(row)}"
        for row in best.values()
    ]
    if left := [row for row in broken if not words.helps(row)]:
        reasons = dict.fromkeys(str(row["fix_note"]) for row in left if known(row["fix_note"]))
        if not steps and len(reasons) == 1:
            return next(iter(reasons))
        others = f", and {len(left) - 1} more" * (len(left) > 1)
        steps.append(f"No change was found against {_threat(record, left[0])}{others}.")
    return "\n".join(steps + ["Each change was measured alone."] * (len(best) > 1))


def _threat(record: Record, row: Row) -> str:
    if row["check"] != "evasion":
        return words.TITLES[row["check"]].lower()
    threat = record.details["threat"] | {"reach": row["id"].split()[0]}
    return f"{_within(row['who'])} {words.assumption(threat, short=True)}"


def _untested(rows: list[Row]) -> str:
    titles = (words.TITLES[row["check"]].lower() for row in rows if row["status"] == "not tested")
    checks = list(dict.fromkeys(titles))
    here = f"{listed(checks).capitalize()}: the findings say why. " if checks else ""
    return f"{here}Backdoors and poisoned training data are outside this audit."
