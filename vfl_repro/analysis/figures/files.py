"""The files that are drawn from a figure's numbers: picture, caption, tables and verdicts."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from vfl_repro.analysis import text_tables
from vfl_repro.analysis.figures import bands, plots, result
from vfl_repro.analysis.figures.result import FigureData, Spec
from vfl_repro.analysis.formatting import show, show_interval
from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.statistics import Interval
from vfl_repro.analysis.style import PAPER_STYLE, save_figure, styled
from vfl_repro.records.tables import write_table
from vfl_repro.support.files import write_text


def write(folder: Path, spec: Spec, figure: FigureData) -> list[Section]:
    """Write every file of one figure, and return its part of the report."""
    result.save(folder, figure)
    title = figure.heading(spec)
    caption = figure.caption(spec)
    text = " ".join(caption)

    verdicts = figure.verdicts(spec)
    table = readable_verdicts(verdicts)
    write_table(folder / "claims.csv", verdicts.round(7))
    write_text(folder / "claims.md", _claims_page(title, caption, table))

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
    published = spec.get("published", {}) if figure.has_published_setup else {}
    numbers = bands.plotted_numbers(spec, figure.distinct, published)
    return figure.renamed(numbers.round(dict.fromkeys([*Interval._fields, *bands.DIFFERENCE], 5)))


def readable_verdicts(verdicts: pd.DataFrame) -> pd.DataFrame:
    effects = []
    for row in verdicts.itertuples():
        effect = show_interval(Interval(row.effect, row.low, row.high))
        if row.censored > 0:
            effect += f"; {row.censored:.0f} censored"
        effects.append(effect)
    table = verdicts.assign(effect=effects)
    shown = ["claim", "panel", "verdict", "protocol", "scale", "effect", "n", "rule", "published"]
    return table[shown].fillna("").rename(columns=str.capitalize)


def claims_summary(figures: Sequence[tuple[Spec, FigureData]]) -> str:
    """A Markdown line for each claim of each figure."""
    rows = []
    for spec, figure in figures:
        conditions = figure.conditions(spec)
        over = "all seeds" if set(result.REDRAWN) <= set(figure.redrawn) else conditions.over
        for claim, panels in figure.verdicts(spec).groupby("claim", sort=False):
            verdict = _counted(panels["verdict"])
            rows.append((figure.name, claim, verdict, figure.protocol, conditions.scale, over))
    columns = ["Figure", "Claim", "Verdict", "Protocol", "Scale", "Over"]
    return text_tables.markdown(pd.DataFrame(rows, columns=columns))


def _counted(verdicts: pd.Series) -> str:
    """A claim's verdict, or for several panels each verdict with its count."""
    if len(verdicts) == 1:
        return verdicts.iloc[0]
    return ", ".join(f"{verdict} ({count})" for verdict, count in verdicts.value_counts().items())


def _claims_page(title: str, caption: Sequence[str], table: pd.DataFrame) -> str:
    page = f"# {title}\n\n"
    page += "".join(f"- {text_tables.markdown_text(line)}\n" for line in caption)
    if len(table):
        page += f"\n{text_tables.markdown(table)}"
    return page


def _wide(spec: Spec, numbers: pd.DataFrame) -> pd.DataFrame:
    """A row for each series and a column for each panel."""
    rows: dict[str, dict[str, str]] = {}
    for row in numbers.itertuples():
        cell = show_interval(Interval(row.mean, row.low, row.high))
        if pd.notna(row.published):
            cell += f" (published: {show(row.published)})"
        rows.setdefault(row.series, {spec["table"]: row.series})[row.panel] = cell
    return pd.DataFrame(rows.values())
