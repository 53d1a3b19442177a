"""A study's declared curves over groups of runs, drawn as the papers' figures are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from vfl_repro.analysis.figures import bands, plots
from vfl_repro.analysis.formatting import caveats, seed_counts
from vfl_repro.analysis.grouping import Group, replicate_names
from vfl_repro.analysis.layout import Layout
from vfl_repro.analysis.pages import table_of
from vfl_repro.analysis.statistics import block_means, thinning
from vfl_repro.analysis.style import PAPER_STYLE, styled
from vfl_repro.records.declaration import Curve
from vfl_repro.records.record import Record

MAX_POINTS = 300
AVERAGED_POINTS = 30


@dataclass(frozen=True)
class Plot:
    """`numbers` has each point that `figure` shows."""

    title: str
    caption: str
    numbers: pd.DataFrame
    figure: Figure


def curve_of(record: Record, curve: Curve) -> pd.Series | None:
    """One run's curve, indexed by x and thinned to a size that plots well."""
    table = table_of(record, curve)
    if table is None:
        return None
    if curve.averaged:
        x, y = block_means(table[curve.x], table[curve.y], -(-len(table) // AVERAGED_POINTS))
        return pd.Series(y, index=x)
    kept = table.iloc[thinning(len(table), MAX_POINTS)]
    return kept.groupby(curve.x)[curve.y].mean().astype(float)


def plot_of(curve: Curve, layout: Layout, baselines: Sequence[Group] = ()) -> Plot | None:
    """None if no run has the curve. With one baseline series, a strip shows the lead over it."""
    data = _rows(curve, layout)
    if data is None:
        return None
    plot: dict[str, Any] = {"measure": curve.y, "kind": "curves", "log_x": curve.log_x}
    ylabel = layout.renamed.get(curve.y, curve.ylabel)
    plot |= {"xlabel": curve.xlabel, "ylabel": ylabel}
    series = list(data["series"].unique())
    references = {layout.series(group) for group in baselines} & set(series)
    if len(references) == 1 and len(series) > 1:
        plot["compare"] = sorted(series, key=lambda name: name in references)
    spec = {"plots": [plot]}
    numbers = bands.plotted_numbers(spec, data, {})
    with styled(PAPER_STYLE):
        figure = plots.draw(spec, numbers)
    title = f"{curve.ylabel} by {curve.xlabel.lower()}"
    sentences = [f"{title}.", seed_counts(layout.groups), *bands.described(spec, data)]
    if len(series) < len({layout.series(group) for group in layout.groups}):
        sentences.insert(1, f"It is recorded only for {'; '.join(series)}.")
    caption = " ".join(sentences + caveats(layout.groups))
    return Plot(title, caption, numbers.drop(columns="published"), figure)


def _rows(curve: Curve, layout: Layout) -> pd.DataFrame | None:
    parts = []
    for panel in layout.panels:
        for group, replicates in zip(panel, replicate_names(panel), strict=True):
            place = {"measure": curve.y, "panel": layout.panel(group)}
            place["series"] = layout.series(group)
            for run, replicate in zip(group.runs, replicates, strict=True):
                if (line := curve_of(run, curve)) is not None:
                    own = {"x": line.index, "replicate": replicate, "value": line.to_numpy()}
                    parts.append(pd.DataFrame(place | own))
    return pd.concat(parts, ignore_index=True) if parts else None
