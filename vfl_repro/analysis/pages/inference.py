"""The report of an inference run."""

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.style import COLOURS, new_axes
from vfl_repro.records.record import Record

LEAKS = {
    "leak_auc": "Leak AUC",
    "leak_accuracy": "Share of labels inferred",
    "linear_r2": "R² of a linear decoder",
}
ROC_CURVES = {"rmia_tpr": "RMIA", "loss_tpr": "A threshold on the loss", "control_tpr": "Control"}
PLOTTED_COLUMNS = 40


def sections(record: Record) -> list[Section]:
    pages = {"labels": _labels, "features": _features, "membership": _membership}
    return pages[record.details["secret"]](record)


def _membership(record: Record) -> list[Section]:
    roc = record.tables["roc"]
    figure, axes = new_axes("Share of the outsiders accused", "Share of the members found")
    for name, label in ROC_CURVES.items():
        axes.plot(roc["fpr"], roc[name], label=label)
    axes.plot(roc["fpr"], roc["fpr"], color="black", linewidth=0.8, linestyle="-", label="Guessing")
    axes.set(xscale="log", yscale="log", ylim=(roc["fpr"].min(), 1))
    figure.legend(loc="outside right upper")
    text = (
        f"The attacks tell {record.details['members']:,} training rows from "
        f"{record.details['outsiders']:,} outsiders. The control is RMIA on a reference model, "
        "which knows nothing of who is a member."
    )
    about = "The share of the members found at 1% false positives, with its 95% interval."
    attacks = Section("Attacks", about, table=record.tables["attacks"])
    return [Section("Members found", text, figure=figure), attacks]


def _labels(record: Record) -> list[Section]:
    leak = "leak_auc" if "leak_auc" in record.rounds else "leak_accuracy"
    attacks = record.rounds.drop(columns=["round", "epoch", leak])
    text = (
        f"The curious client is {record.details['party']}. An attack across epochs reads all up to "
        "that one, and the others read that epoch alone. An AUC far below 0.5 is not safe: that "
        "attack has only guessed its sign wrong."
    )
    baseline = record.metrics[f"{leak}_baseline"], "Without the federation"
    curves = _by_epoch(record, attacks, LEAKS[leak], baseline=baseline, text=text)
    about = (
        "Matched: it finds groups, which the scoring matches to the classes. Unseen: on rows never "
        "trained on. Baseline: the same attack on the client's raw features."
    )
    return [curves, _attacks(record, about)]


def _features(record: Record) -> list[Section]:
    details = record.details
    found = []
    if "reconstructions" in record.images:
        order = ", ".join(["the original", *record.tables["attacks"]["attack"], "the baseline"])
        text = f"Each block is one of the first scored rows. In order: {order}."
        found.append(Section("Reconstructions", text, image=record.images["reconstructions"]))
    if len(columns := record.tables["columns"]) > 1:
        found.append(_by_column(columns))
    names = {"one_epoch_r2": "That epoch's embeddings", "linear_r2": "All epochs so far"}
    curves = record.rounds[list(names)].rename(columns=names)
    text = "What a linear decoder gets while the model trains, from the known rows and the labels."
    baseline = record.metrics["labels_r2"], "The labels alone"
    found.append(_by_epoch(record, curves, LEAKS["linear_r2"], baseline=baseline, text=text))
    about = (
        f"The server rebuilds the features of {details['party']}, in {details['scored_rows']:,} "
        f"rows. The decoder knows {details['known_rows']:,} others. So does the baseline, which "
        "decodes the labels and the other clients' embeddings."
    )
    return [*found, _attacks(record, about)]


def _by_epoch(
    record: Record, curves: pd.DataFrame, label: str, baseline: tuple[float, str], text: str
) -> Section:
    if curves.columns.empty:
        return Section("Leak by epoch", "No attack had gradients to read.")
    figure, axes = new_axes("Epoch", label)
    for name, values in curves.items():
        axes.plot(record.rounds["epoch"], values, label=str(name), marker="o", markersize=3)
    axes.axhline(baseline[0], color="black", linewidth=0.8, linestyle="-", label=baseline[1])
    axes.set_ylim(top=1.02)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper")
    return Section("Leak by epoch", text, figure=figure)


def _attacks(record: Record, about: str) -> Section:
    if skipped := record.details["not_applicable"]:
        about += f" Not applicable here: {', '.join(skipped)}."
    return Section("Attacks", about, table=record.tables["attacks"])


def _by_column(columns: pd.DataFrame) -> Section:
    shown = columns.sort_values("r2", ascending=False).head(PLOTTED_COLUMNS)
    figure, axes = new_axes("R²", "", (7.0, 1.0 + 0.22 * len(shown)))
    places = np.arange(len(shown))
    axes.barh(places, shown["r2"].clip(0), 0.7, color=COLOURS[5], label="Strongest attack")
    axes.barh(places, shown["baseline_r2"].clip(0), 0.3, color="#333333", label="Baseline")
    axes.set_yticks(places, [str(name)[:40] for name in shown["column"]])
    axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
    axes.grid(axis="y", visible=False)
    figure.legend(loc="outside lower center", ncols=2)
    text = "The share of each column's variance that the server recovers, the most exposed first."
    return Section("Columns", text, figure=figure, table=shown.dropna(axis=1, how="all"))
