"""The one plotting style. No pyplot, so no global state and no display."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import ArrayLike

from vfl_repro.analysis.statistics import Interval
from vfl_repro.support.files import atomic_path

# Okabe and Ito's colour-blind-safe palette, wine for black. Dashes tell lines apart in grey too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#777777")
DASHES = ("-", "--", "-.", ":", "-")
STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS * len(DASHES), linestyle=DASHES * len(COLOURS)),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a $ in a user's column name is a dollar sign
}
PAPER_STYLE: dict[Any, Any] = {"font.size": 8, "axes.titlesize": 8, "lines.linewidth": 1.2}
ONE_COLUMN = 3.25  # inches
TWO_COLUMNS = 6.75
BAND_OPACITY = 0.22

# A series has one of these colours in every figure and report. Any other takes one that is free.
NAMED_SERIES = (
    ("E-TS", "CAFE", "All terms", "No defence", "t0=2N"),
    ("TS", "DLG", "Labels given", "Targeted", "ξ=0", "Smoothing"),
    ("Random", "Inverting gradients", "Labels not given", "Untargeted", "β=0", "Dropout"),
    ("Fixed arm", "CAFE, cosine", "Credit", "γ=0", "Manifold projection"),
    ("Real-sim, standard", "UCB"),
    ("Real-sim, deep",),
    ("Real-sim, dropout",),
)


@contextmanager
def styled(changes: Mapping[Any, Any] | None = None) -> Iterator[None]:
    """Make and save figures inside this block. Reports and paper figures already are."""
    with mpl.rc_context({**STYLE, **(changes or {})}):
        yield


def looks(series: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The colour and dashes of each of a figure's series."""
    named = {name: index for index, names in enumerate(NAMED_SERIES) for name in names}
    # Of two series with one named colour, the first gets it.
    taken = {named[name]: name for name in reversed(series) if name in named}
    fixed = {name: index for index, name in taken.items()}
    free = cycle(index for index in range(len(COLOURS) * len(DASHES)) if index not in taken)
    chosen = {name: fixed[name] if name in fixed else next(free) for name in series}
    return {
        name: {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}
        for name, index in chosen.items()
    }


def new_axes(
    xlabel: str, ylabel: str, size: tuple[float, float] = (7.0, 3.2)
) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def log_scale(axes: Axes, which: str = "x") -> None:
    """A logarithmic axis with plain numbers, since the default labels need mathtext."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    if high < 100 * low:  # powers of ten alone would give one label or none
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axis.set_minor_formatter(NullFormatter())


def plot_band(
    axes: Axes,
    x: ArrayLike,
    y: Interval,
    label: str | None = None,
    opacity: float = BAND_OPACITY,
    **style: Any,
) -> None:
    """A line with its interval as a band."""
    (line,) = axes.plot(x, y.mean, label=label, **style)
    axes.fill_between(x, y.low, y.high, color=line.get_color(), alpha=opacity, linewidth=0)


def png_bytes(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130 if figure.get_figwidth() > ONE_COLUMN else 180)
    return buffer.getvalue()


def save_figure(figure: Any, stem: Path, changes: Mapping[Any, Any] | None = None) -> None:
    """Write STEM.png and STEM.pdf. Without a date, the same numbers give the same files."""
    for suffix, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        with styled(changes), atomic_path(stem.with_name(f"{stem.name}.{suffix}")) as scratch:
            figure.savefig(scratch, dpi=160, metadata=metadata)
