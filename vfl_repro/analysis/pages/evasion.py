"""The report of an evasion run."""

import textwrap

import numpy as np
import pandas as pd

from vfl_repro.analysis.formatting import show, show_interval
from vfl_repro.analysis.pages import Section, curve_sections
from vfl_repro.analysis.pages.simulation import arms_played
from vfl_repro.analysis.statistics import Interval, block_means
from vfl_repro.analysis.style import COLOURS, log_scale, new_axes
from vfl_repro.records.record import Record

EPOCH = 25  # the paper's "test epoch"
SHOWN_ARMS = 10
SHOWN_CLASSES = 20
VERDICTS = {  # from the bottom up
    "proved": ("proved safe", COLOURS[0]),
    "undecided": ("undecided", "#DDDDDD"),
    "broken": ("broken by an attack", COLOURS[1]),
    "wrong": ("wrong with no attack", "#444444"),
}


def sections(record: Record) -> list[Section]:
    arms = record.tables["arms"]
    names = {arm: _numbers(text) for arm, text in zip(arms["arm"], arms["clients"], strict=True)}
    found = [_exposure(record)]
    if "exact" in record.tables:
        found.insert(0, _exact(record))
    if "bracket" in record.tables:
        found.append(_bracket(record))
    if "classes" in record.tables:
        found.append(by_class(record))
    found += [_by_round(record), arms_played(record.rounds, names)]
    found += curve_sections(record, "competitive", "regret")
    if "budget" in record.tables:
        found.append(_by_budget(record))
    clients = record.tables["clients"].fillna("")
    clients["holds"] = [textwrap.shorten(str(holds), 2000) for holds in clients["holds"]]
    clients.columns = ["Client", "Name", "Embedding width", "Holds"]
    return [*found, Section("Clients", table=clients)]


def _numbers(clients: object) -> str:
    return ", ".join(str(clients).split())


def _exact(record: Record) -> Section:
    table = record.tables["exact"].head(SHOWN_ARMS)
    shown = table[["broken", "undecided", "proved"]].rename(columns=str.capitalize)
    shown.insert(0, "Clients", table["clients"].map(_numbers))
    text = (
        "The shares of the attacked samples that each set of clients can and cannot bring to its "
        "goal, solved on the trees. The ASRs below are only what this run's attack found."
    )
    return Section("The exact worst case", text, table=shown)


def _exposure(record: Record) -> Section:
    arms = record.tables["arms"].head(SHOWN_ARMS)
    names = record.details["client_names"]
    members = [[names[int(number) - 1] for number in str(text).split()] for text in arms["clients"]]
    table = pd.DataFrame(
        {
            "Clients": arms["clients"].map(_numbers),
            "Names": [" + ".join(chosen) for chosen in members],
            "ASR [95% interval]": _intervals(arms),
            "Samples": arms["samples"],
            "Median queries": [f"{n:g}".replace("nan", "n/a") for n in arms["median_queries"]],
            "Rounds played": arms["pulls"],
        }
    )
    if record.metrics.get("best_ties"):
        table["Tied for first"] = np.where(arms["tied"], "yes", "")
    tried = f"{len(record.tables['arms']):,} of the {record.details['arms']:,} sets of clients"
    how = "were measured on every sample" if record.details["all_arms_measured"] else "were played"
    text = (
        f"{_verdict(record)} {tried} {how}. They are ranked by the lower end of the interval, "
        "which counts distinct samples."
    )
    if record.details.get("play_off_attacks"):
        text += (
            " This attack learns as it goes, so these figures come from a play-off after the "
            "rounds, in which the sets faced the same samples."
        )
    return Section("Exposure", text, table=table)


def _verdict(record: Record) -> str:
    best, floor, ties = (record.metrics.get(key) for key in ("best_asr", "asr_floor", "best_ties"))
    if not best or np.isnan(best):
        return "No attack succeeded, so all are tied and none is the most exposed."
    text = f"The most exposed: {' and '.join(record.metrics['best_client_names'])}, with an ASR of "
    text += show(best) + (
        "." if floor is None else f", against {show(floor)} with no perturbation."
    )
    if ties:
        text += (
            f" {ties:,} other {'set is' if ties == 1 else 'sets are'} tied with them: the ASR of "
            "one lies within the interval of the other."
        )
    return text


def _intervals(table: pd.DataFrame) -> list[str]:
    rows = table[["asr", "asr_low", "asr_high"]].itertuples(index=False)
    return [show_interval(Interval(*row)) for row in rows]


def by_class(record: Record, most: int = SHOWN_CLASSES) -> Section:
    classes = record.tables["classes"]
    text = (
        "By true class. A sample that is at the attacker's goal already is not attacked, so read "
        "each ASR beside its accuracy."
    )
    if len(classes) > most:
        text += f" These are the {most} most exposed of {len(classes):,}; classes.csv has them all."
        classes = classes.sort_values("asr", ascending=False, kind="stable").head(most)
    table = pd.DataFrame(
        {
            "Class": classes["name"].map(str),
            "Samples": classes["samples"],
            "Clean accuracy": classes["clean_accuracy"],
            "ASR [95% interval]": _intervals(classes),
            "With no perturbation": classes["asr_floor"],
            "Through the most exposed": classes["best_asr"],
        }
    )
    for name in ("pool_accuracy", "robust_accuracy", "certified_accuracy"):
        if name in classes:
            table[name.replace("_", " ").capitalize()] = classes[name]
    return Section("Classes", text, table=table)


def _bracket(record: Record) -> Section:
    table = record.tables["bracket"]
    threat = record.config["threat"]
    key = {"bounded": "beta", "features": "share"}.get(threat["reach"])
    name = {"beta": "Bound β", "share": "Share of each feature's range", None: "Threat"}[key]
    sizes = [f"{size:.3g}" if key else "any embedding" for size in table["size"]]
    if key:
        sizes[int((table["size"] - threat[key]).abs().argmin())] += "\n(this run)"
    figure, axes = new_axes(name, "Share of the samples")
    floor = np.zeros(len(table))
    for column, (label, colour) in VERDICTS.items():
        axes.bar(sizes, table[column], 0.8, bottom=floor, label=label, color=colour)
        floor += table[column].to_numpy()
    margin = max(0.6, (5 - len(table)) / 2)
    axes.set(ylim=(0, 1), xlim=(-margin, len(table) - 1 + margin))
    axes.grid(False, axis="x")
    figure.legend(loc="outside upper center", ncols=4)
    text = (
        f"The worst case of {table['samples'].iloc[0]:,} samples over every set of clients. The "
        "true robust accuracy lies in the undecided band: no attack can flip the proved samples, "
        "and one did flip the broken ones. Read it beside the largest class's share, "
        f"{show(record.metrics['majority_rate'])}, which a constant answer gets proved."
    )
    shown = table[list(VERDICTS)].rename(columns=str.capitalize)
    shown.insert(0, name, [size.replace("\n", " ") for size in sizes])
    return Section("Broken, undecided and proved", text, figure, table=shown)


def _by_round(record: Record) -> Section:
    rounds = record.rounds
    figure, axes = new_axes("Round", "Attack success rate")
    axes.plot(rounds["round"], rounds["asr"], ".", ls="none", ms=2.5, alpha=0.4, label="each round")
    if len(rounds) >= 2 * EPOCH:
        means = block_means(rounds["round"], rounds["asr"], EPOCH)
        axes.plot(*means, linestyle="-", label=f"mean of {EPOCH} rounds")
    if record.details["all_arms_measured"]:
        best = np.nanmax(record.tables["arms"]["asr"])
        axes.axhline(best, color="black", linestyle=":", label="best arm in hindsight")
    if floor := record.metrics.get("asr_floor"):
        axes.axhline(floor, color="grey", linestyle="--", label="no perturbation")
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=3)
    return Section("ASR by round", figure=figure)


def _by_budget(record: Record) -> Section:
    table = record.tables["budget"]
    figure, axes = new_axes("Query budget", "Attack success rate")
    axes.plot(table["budget"], table["asr"], marker=".")
    log_scale(axes)
    axes.set_ylim(bottom=0)
    text = "The share of attacked samples, over all rounds, that needed at most this many queries."
    if record.details["attack_has_memory"]:
        text += " This attack learns across samples, so a fresh run at a small budget may do worse."
    return Section("ASR against query budget", text, figure)
