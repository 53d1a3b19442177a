"""An audit's findings in plain words. Each status has its own, which no other shares."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vfl_repro.records.declaration import Check

Row = Mapping[str, Any]

# From the worst to the best.
STATUSES = ("broken", "not tested", "not broken", "proved safe")
LABELS = {
    "broken": "Broken",
    "not tested": "Not tested",
    "not broken": "Not broken by these attacks",
    "proved safe": "Proved safe",
}
PLAIN_FINDING = "For {party}, {metric} is {found}, against a baseline of {baseline}."
NAMED = 3
STARRED = 0.1  # by which an interval reaches above its figure
MEANINGS = {
    "robust_accuracy": "stay right",
    "leak_auc": "AUC",
    "leak_accuracy": "of labels",
    "leak_r2": "rebuilt",
    "cell_accuracy": "of cells",
    "leak_tpr": "found",
    "backdoor_success": "steered",
}
SOURCES = {
    "recorded": "a recording of the real training",
    "retrained": "the audit's own retraining, not the real training",
}


def known(value: Any) -> bool:
    return value is not None and value == value and value != ""


def percent(share: float) -> str:
    """Never 0% or 100% for a share that is neither."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def figure(metric: str, value: float) -> str:
    return f"{value:.2f}" if metric == "leak_auc" else percent(max(value, 0))


def ranged(metric: str, value: float, low: float, high: float) -> str:
    ends = figure(metric, low), figure(metric, high)
    return figure(metric, value) + (f" ({ends[0]} to {ends[1]})" if ends[0] != ends[1] else "")


def share_in(row: Row, name: str) -> str:
    """A share of a row, with its interval."""
    return ranged("", row[name], row[f"{name}_low"], row[f"{name}_high"])


def quoted(name: str) -> str:
    return f"“{name}”"


def listed(names: Sequence[str], most: int = NAMED) -> str:
    shown = [*names[:most], f"{len(names) - most} others"] if len(names) > most + 1 else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def coalition(names: Sequence[str], size: int) -> str:
    """`size` of the parties with these names."""
    if not names:
        return "No party"
    if size == len(names):
        return f"{listed(names)} together" if size > 1 else names[0]
    return "Any one party" if size == 1 else f"Any {size} parties together"


def assumption(threat: Row, short: bool = False) -> str:
    reach = threat["reach"]
    if reach == "any" and short:
        return "sending anything"
    if reach == "any":
        clip = " that passes the server's clip to the range seen in training"
        return "sends any embedding" + (clip if threat["clip"] else " at all")
    if reach == "features" and short:
        return "lying about data"
    if reach == "features":
        share = f"by up to {100 * threat['share']:g}% of" if threat["share"] < 1 else "within"
        fixed = threat.get("fixed")
        spared = f", and cannot edit {listed(fixed, most=len(fixed))}" if fixed else ""
        return f"lies about its own data, {share} each column's range in training{spared}"
    beta = f"{100 * threat['beta']:g}%"
    span = "that value's range" if threat["range"] == "value" else "the range of all its values"
    return f"nudging by {beta}" if short else f"moves each value it sends by up to {beta} of {span}"


def amount(row: Row, check: Check) -> str:
    """How much, for a row of the findings."""
    if row["status"] == "not tested":
        return "Nothing is known."
    if row["check"] != "evasion" and not known(row["value"]):
        return "There is no party to examine."
    return _flips(row) if row["check"] == "evasion" else _leak(row, check)


def _flips(row: Row) -> str:
    count = f"{row['samples']:,.0f}"
    most = percent(row["flipped_high"])
    if row["status"] == "proved safe":
        return (
            f"No attack can flip any of the {count} correct decisions examined. Of others like "
            f"them, at most {most} could fall."
        )
    proved = (
        f"{percent(row['proved'])} are" if known(row["proved"]) and row["proved"] else "None is"
    )
    if row["status"] == "not broken":
        return (
            f"These attacks flipped none of {count} correct decisions (0% to {most}). {proved} "
            "proved safe, and the rest may fall to a stronger attack."
        )
    left = 1 - row["flipped"] - (row["proved"] if known(row["proved"]) else 0)
    text = f"{_directions(row)}Flips {share_in(row, 'flipped')} of all correct decisions."
    if row["flipped"] < 1:
        text += f" {proved} proved safe"
        text += f", and {percent(left)} are neither broken nor proved." if left > 1e-6 else "."
    return text


def _directions(row: Row) -> str:
    """Where there is a positive class, the flips away from it and those towards it."""
    sentences = {
        "hidden": "Hides {} of the caught cases. ",
        "alarmed": "Turns {} of the rightly cleared cases into false alarms. ",
    }
    return "".join(
        sentence.format(share_in(row, name))
        for name, sentence in sentences.items()
        if known(row.get(name))
    )


def _leak(row: Row, check: Check) -> str:
    found = ranged(row["metric"], row["value"], row["low"], row["high"])
    baseline = figure(row["metric"], row["baseline"])
    party = quoted(row["party"])
    sentence = check.sentences.get(row["metric"], PLAIN_FINDING)
    values = {"party": party, "found": found, "baseline": baseline, "metric": row["metric"]}
    # Not str.format, which would let a stored sentence reach into attributes.
    return re.sub(r"\{(\w+)\}", lambda field: values.get(field[1], field[0]), sentence)


def proved_of(row: Row) -> float:
    """The share of the caught cases that is proved safe, or else of all correct decisions."""
    is_caught = known(row.get("hidden"))
    proved = row["certified_recall"] / row["recall"] if is_caught else row["proved"]
    return min(proved, 1) if known(proved) else 0


def _marked(row: Row, name: str) -> str:
    """A figure without its interval, and with a star if it may be far worse."""
    is_leak = name == "value"
    high = row["high" if is_leak else f"{name}_high"]
    return figure(row["metric"] if is_leak else "", row[name]) + "*" * (high - row[name] > STARRED)


def _flips_in(row: Row) -> list[str]:
    """Each direction apart, where both were measured."""
    has_both = known(row.get("hidden")) and known(row.get("alarmed"))
    return [_marked(row, name) for name in (("hidden", "alarmed") if has_both else ("flipped",))]


def brief(row: Row) -> str:
    """How much, in a few words. The status is shown beside it."""
    if row["status"] in ("not tested", "proved safe"):
        return ""
    if row["check"] != "evasion":
        found = f"{_marked(row, 'value')} {MEANINGS.get(row['metric'], '')}".strip()
        baseline = f", baseline {figure(row['metric'], row['baseline'])}" if row["baseline"] else ""
        return found + baseline
    if row["status"] == "not broken":
        whose = " of caught" if known(row.get("hidden")) else ""
        return f"{percent(proved_of(row))}{whose} proved"
    flips = _flips_in(row)
    return ("hides {}, false alarms {}" if len(flips) == 2 else "flips {}").format(*flips)


def in_cell(cell: Row) -> str:
    """For a table of parties. It names every status but `broken`, which has a figure."""
    if cell["status"] != "broken":
        return str(cell["status"])
    if cell["check"] == "evasion":
        return " / ".join(_flips_in(cell))
    return "AUC " * (cell["metric"] == "leak_auc") + _marked(cell, "value")


def worth(party: Row) -> str:
    """For a row of the table `parties`."""
    if not known(party.get("worth")):
        return "not measured"
    text = f"{party['worth']:z.3f}"
    if known(party["worth_low"]):
        text += f" ({party['worth_low']:z.3f} to {party['worth_high']:z.3f})"
    return text.replace("-", "−")


def tried_alone(row: Row) -> str:
    """What a change did, in a record from before plans."""
    if not known(row["fix_value"]):
        return "The result is then in doubt, so no figure is promised."
    after = ranged(row["metric"], row["fix_value"], row["fix_low"], row["fix_high"])
    text = f"Then: {after} {MEANINGS.get(row['metric'], '')}".strip()
    text += f". Accuracy changes by {-100 * row['cost']:+z.1f} points."
    if known(row["unprotected"]):
        text += f" Classes left exposed: {row['unprotected']}."
    return text


def change(size: float) -> str:
    """A share of a value's range, as the ranking found it."""
    return "over 100%" if math.isinf(size) else f"{float(f'{100 * size:.2g}'):g}%"
