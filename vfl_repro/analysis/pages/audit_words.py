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
STILL_LEAKS = 0.03  # above the baseline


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


def quoted(name: str) -> str:
    return f"“{name}”"


def listed(names: Sequence[str]) -> str:
    shown = [*names[:NAMED], f"{len(names) - NAMED} others"] if len(names) > NAMED + 1 else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def coalition(names: Sequence[str], size: int) -> str:
    """`size` of the parties with these names."""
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
        return f"lies about its own data, {share} each column's range in training"
    beta = f"{100 * threat['beta']:g}%"
    span = "that value's range" if threat["range"] == "value" else "the range of all its values"
    return f"nudging by {beta}" if short else f"moves each value it sends by up to {beta} of {span}"


def amount(row: Row, check: Check) -> str:
    """How much, for a row of the findings."""
    if row["status"] == "not tested":
        return "Nothing is known."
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
    flips = ranged("", row["flipped"], row["flipped_low"], row["flipped_high"])
    left = 1 - row["flipped"] - (row["proved"] if known(row["proved"]) else 0)
    text = f"Flips {flips} of the correct decisions."
    if row["flipped"] < 1:
        text += f" {proved} proved safe"
        text += f", and {percent(left)} are neither broken nor proved." if left > 1e-6 else "."
    return text


def _leak(row: Row, check: Check) -> str:
    found = ranged(row["metric"], row["value"], row["low"], row["high"])
    baseline = figure(row["metric"], row["baseline"])
    party = quoted(row["party"])
    sentence = check.sentences.get(row["metric"], PLAIN_FINDING)
    values = {"party": party, "found": found, "baseline": baseline, "metric": row["metric"]}
    # Not str.format, which would let a stored sentence reach into attributes.
    return re.sub(r"\{(\w+)\}", lambda field: values.get(field[1], field[0]), sentence)


def points(loss: float) -> str:
    size = abs(round(100 * loss, 1))
    return "does not change" if not size else f"{'falls' if loss > 0 else 'rises'} {size:g} points"


def helps(row: Row) -> bool:
    """Whether the chosen change held up on the samples that it was not chosen on."""
    if not known(row["fix"]):
        return False
    if not known(row["fix_value"]):  # it was chosen, and a doubt withholds its figure
        return True
    return bool((row["fix_value"] - row["value"]) * (1 if row["check"] == "evasion" else -1) > 0)


def caveat(row: Row) -> str:
    """What the chosen change leaves open."""
    if not known(row["fix_value"]):
        return " The result is then in doubt, so no figure is promised."
    if row["check"] != "evasion":
        remains = row["fix_low"] > row["fix_baseline"] + STILL_LEAKS
        return " The attack still works." if remains else ""
    return f" Classes left exposed: {row['unprotected']}." if known(row["unprotected"]) else ""


def promise(row: Row, uneven: bool) -> str:
    """What the chosen change gains and costs."""
    text = _figure_after(row) if known(row["fix_value"]) else ""
    text = (text + caveat(row)).strip()
    text += f" Accuracy {points(row['cost'])}"
    text += f"; its mean over the classes {points(row['balanced_cost'])}." if uneven else "."
    return text if helps(row) else f"It looked best, but did not help on fresh samples. {text}"


def _figure_after(row: Row) -> str:
    metric = row["metric"]
    after = ranged(metric, row["fix_value"], row["fix_low"], row["fix_high"])
    now = figure(metric, row["value"])
    if row["check"] == "evasion":
        proved = percent(row["fix_proved"]) if known(row["fix_proved"]) else "none"
        return (
            f"Then {after} of all decisions stay right under these attacks, against {now} now, "
            f"and {proved} are proved safe."
        )
    baseline = f" and a baseline of {figure(metric, row['fix_baseline'])}"
    return f"Then it is {after} at worst, against {now} now{baseline * bool(row['fix_baseline'])}."


def change(size: float) -> str:
    """A share of a value's range, as the ranking found it."""
    return "over 100%" if math.isinf(size) else f"{float(f'{100 * size:.2g}'):g}%"
