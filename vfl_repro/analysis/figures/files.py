"""The files that are drawn from a figure's numbers: picture, caption, tables and verdicts."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from vfl_repro.analysis import text_tables
from vfl_repro.analysis.figures import plots, result
from vfl_repro.analysis.figures.result import FigureData, Spec
from vfl_repro.analysis.formatting import show, show_interval
from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.statistics import Interval
from vfl_repro.analysis.style import PAPER_STYLE, save_figure, styled
from vfl_repro.records.tables import write_table
from vfl_repro.support.files import write_text

# Notes that say that a run did not have the published data.
OTHER_DATA = ("Not the complete", "stand-in")


def write(folder: Path, spec: Spec, figure: FigureData) -> list[Section]:
    """Write every file of one figure, and return its part of the report."""
    result.save(folder, figure)
    verdicts = figure.verdicts(spec)
    caption = figure.caption(spec)
    title = figure.heading(spec)
    table = readable_verdicts(verdicts)
    text = " ".join(caption)
    write_table(folder / "claims.csv", verdicts.round(7))
    lines = "".join(f"- {text_tables.markdown_text(line)}\n" for line in caption)
    rows = f"\n{text_tables.markdown(table)}" if len(table) else ""
    write_text(folder / "claims.md", f"# {title}\n\n{lines}{rows}")
    numbers = plotted(spec, figure)
    write_table(folder / "plotted.csv", numbers)
    if numbers.empty:
        return [Section(title, text, table=table)]
    with styled(PAPER_STYLE):
        picture = plots.draw(spec, numbers)
    save_figure(picture, folder / figure.name, PAPER_STYLE)
    write_text(folder / f"{figure.name}.txt", "\n".join(caption) + "\n")
    if spec.get("table"):
        wide = _wide(spec, numbers)
        page = f"{text_tables.markdown(wide)}\n{text_tables.markdown_text(text)}\n"
        write_text(folder / f"{figure.name}.md", page)
        write_text(folder / f"{figure.name}.tex", text_tables.latex(wide, text))
    return [Section(title, text, figure=picture, table=table if len(table) else None)]


def plotted(spec: Spec, figure: FigureData) -> pd.DataFrame:
    """Published values stand only beside a run with the published settings and data."""
    other_data = any(words in note for note in figure.notes for words in OTHER_DATA)
    same = (figure.scale, figure.protocol) == ("paper", "authors") and not figure.reduced
    published = spec.get("published", {}) if same and not other_data else {}
    return figure.renamed(plots.plotted_numbers(spec, figure.distinct, published))


def readable_verdicts(verdicts: pd.DataFrame) -> pd.DataFrame:
    effects = [
        show_interval(Interval(row.effect, row.low, row.high))
        + (f"; {row.censored:.0f} censored" if row.censored > 0 else "")
        for row in verdicts.itertuples()
    ]
    table = verdicts.assign(effect=effects)
    shown = ["claim", "panel", "verdict", "protocol", "scale", "effect", "n", "rule", "published"]
    return table[shown].fillna("").rename(columns=str.capitalize)


def claims_summary(figures: Sequence[tuple[Spec, FigureData]]) -> str:
    """A Markdown line for each claim and protocol, from the run that is nearest to the paper's."""
    runs: dict[tuple[str, str], list[tuple[Spec, FigureData]]] = {}
    for spec, figure in figures:
        runs.setdefault((figure.name, figure.protocol), []).append((spec, figure))
    rows = []
    for (name, _), own in runs.items():
        spec, figure = min(own, key=lambda run: (run[1].scale != "paper", len(run[1].reduced)))
        scope = figure.scope(spec)
        for claim, panels in figure.verdicts(spec).groupby("claim", sort=False):
            counts = panels["verdict"].value_counts()
            verdicts = [v if len(panels) == 1 else f"{v} ({n})" for v, n in counts.items()]
            over = "all seeds" if set(result.REDRAWN) <= set(figure.redrawn) else scope.over
            rows.append((name, claim, ", ".join(verdicts), scope.protocol, scope.scale, over))
    columns = ["Figure", "Claim", "Verdict", "Protocol", "Scale", "Over"]
    return text_tables.markdown(pd.DataFrame(rows, columns=columns))


def _wide(spec: Spec, numbers: pd.DataFrame) -> pd.DataFrame:
    """A row for each series and a column for each panel."""
    rows: dict[str, dict[str, str]] = {}
    for row in numbers.itertuples():
        cell = show_interval(Interval(row.mean, row.low, row.high))
        cell += f" (published: {show(row.published)})" if pd.notna(row.published) else ""
        rows.setdefault(row.series, {spec["table"]: row.series})[row.panel] = cell
    return pd.DataFrame(rows.values())
