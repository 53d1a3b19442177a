"""Two audits side by side: before and after a change."""

import pandas as pd

from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.pages.audit import verdict, words
from vfl_repro.analysis.pages.audit.words import Row, known
from vfl_repro.records.record import Record

FIGURES = ("status", "value", "low", "high")
MEANINGS = {
    "robust_accuracy": "stay right",
    "leak_auc": "AUC",
    "leak_accuracy": "of labels read",
    "leak_r2": "rebuilt",
    "cell_accuracy": "of cells recovered",
}


class Changes:
    """Findings are paired by their check, reach and size of coalition."""

    def __init__(self, before: Record, after: Record) -> None:
        self.before, self.after = before, after
        first, second = (
            {row["id"]: row for row in verdict.findings_of(x)} for x in (before, after)
        )
        self.pairs = [(first.get(key), second.get(key)) for key in {**first, **second}]
        self.same_parties = before.details["untrusted"] == after.details["untrusted"]

    def warnings(self) -> list[str]:
        sides = {"first": self.before, "second": self.after}
        found = [f"The {n} audit: {text}" for n, x in sides.items() for text in verdict.warnings(x)]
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
            for side, one in (("before", old), ("after", new)):
                row |= {f"{side}_{key}": one and one[key] for key in FIGURES}
            rows.append(row | {"change": self._change(old, new)})
        return pd.DataFrame(rows)

    def section(self) -> Section:
        accuracies = (words.percent(x.metrics["clean_accuracy"]) for x in (self.before, self.after))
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
        return words.LABELS["not tested"]
    found = words.ranged(row["metric"], row["value"], row["low"], row["high"])
    return f"{words.LABELS[row['status']]}: {found} {MEANINGS[row['metric']]}"
