"""The report of an evasion run."""

import textwrap

import numpy as np
import pandas as pd

from vfl_repro.analysis.formatting import show, show_interval
from vfl_repro.analysis.pages import Curve, Section
from vfl_repro.analysis.pages.bandit_plots import COMPETITIVE, REGRET, arms_played, round_curves
from vfl_repro.analysis.statistics import Interval, block_means
from vfl_repro.analysis.style import log_scale, new_axes
from vfl_repro.records.record import Record

HEADLINE = {
    "clean_accuracy": "Clean accuracy",
    "undefended_accuracy": "Clean accuracy with no defence",
    "regression_accuracy": "Accuracy of a logistic regression",
    "asr": "Attack success rate (ASR), all rounds",
    "final_asr": "ASR, last tenth of the rounds",
    "queries": "Queries spent",
    "regret": "Cumulative regret",
    "best_clients": "Most exposed clients",
    "best_client_names": "Their names",
    "best_asr": "Their ASR",
    "best_asr_interval": "Its 95% interval",
    "best_median_queries": "Median queries that they need",
}
COMPARED = ("clean_accuracy", "asr", "final_asr", "regret")
BY_ROUND = Curve("asr", "Attack success rate", averaged=True)
BY_BUDGET = Curve("asr", "Attack success rate", "budget", "Query budget", "budget", log_x=True)
CURVES = (BY_ROUND, REGRET, COMPETITIVE, BY_BUDGET)
EPOCH = 25  # the paper's "test epoch"
SHOWN_ARMS = 10


def sections(record: Record) -> list[Section]:
    arms = record.tables["arms"]
    names = {arm: _numbers(text) for arm, text in zip(arms["arm"], arms["clients"], strict=True)}
    found = [_exposure(record), _by_round(record), arms_played(record.rounds, names)]
    found += round_curves(record.rounds)
    if "budget" in record.tables:
        found.append(_by_budget(record))
    clients = record.tables["clients"].fillna("")
    clients["holds"] = [textwrap.shorten(str(holds), 2000) for holds in clients["holds"]]
    clients.columns = ["Client", "Name", "Embedding width", "Holds"]
    return [*found, Section("Clients", table=clients)]


def _numbers(clients: object) -> str:
    return ", ".join(str(clients).split())


def _exposure(record: Record) -> Section:
    names, rows = record.details["client_names"], []
    for arm in record.tables["arms"].head(SHOWN_ARMS).itertuples():
        who = " + ".join(names[int(number) - 1] for number in str(arm.clients).split())
        asr = show_interval(Interval(arm.asr, arm.asr_low, arm.asr_high))
        rows.append(
            (_numbers(arm.clients), who, asr, arm.samples, f"{arm.median_queries:g}", arm.pulls)
        )
    columns = [
        "Clients",
        "Names",
        "ASR [95% interval]",
        "Samples",
        "Median queries",
        "Rounds played",
    ]
    tried = f"{len(record.tables['arms']):,} of the {record.details['arms']:,} sets of clients"
    how = "were measured on every sample" if record.details["all_arms_measured"] else "were played"
    text = (
        f"The most exposed: {' and '.join(record.metrics['best_client_names'])}, with an ASR of "
        f"{show(record.metrics['best_asr'])}. {tried} {how}. They are ranked by the lower end of "
        "the interval, which counts distinct samples."
    )
    table = pd.DataFrame(rows, columns=columns).replace({"Median queries": {"nan": "n/a"}})
    return Section("Exposure", text, table=table)


def _by_round(record: Record) -> Section:
    rounds = record.rounds
    figure, axes = new_axes(BY_ROUND.xlabel, BY_ROUND.ylabel)
    axes.plot(rounds["round"], rounds["asr"], ".", ls="none", ms=2.5, alpha=0.4, label="each round")
    if len(rounds) >= 2 * EPOCH:
        means = block_means(rounds["round"], rounds["asr"], EPOCH)
        axes.plot(*means, linestyle="-", label=f"mean of {EPOCH} rounds")
    if record.details["all_arms_measured"]:
        best = np.nanmax(record.tables["arms"]["asr"])
        axes.axhline(best, color="black", linestyle=":", label="best arm in hindsight")
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=3)
    return Section("ASR by round", figure=figure)


def _by_budget(record: Record) -> Section:
    table = record.tables["budget"]
    figure, axes = new_axes(BY_BUDGET.xlabel, BY_BUDGET.ylabel)
    axes.plot(table["budget"], table["asr"], marker=".")
    log_scale(axes)
    axes.set_ylim(bottom=0)
    text = "The share of attacked samples, over all rounds, that needed at most this many queries."
    if record.details["attack_has_memory"]:
        text += " This attack learns across samples, so a fresh run at a small budget may do worse."
    return Section("ASR against query budget", text, figure)
