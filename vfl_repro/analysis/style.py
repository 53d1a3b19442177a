"""The one plotting style. No pyplot, so no global state and no display."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import ArrayLike

from vfl_repro.analysis.statistics import Interval

# Okabe and Ito's colour-blind-safe palette; dashes tell lines apart in grey too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#777777")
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


@contextmanager
def styled() -> Iterator[None]:
    """Make and save figures inside this block. Reports and paper figures already are."""
    with mpl.rc_context(STYLE):
        yield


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
    axes: Axes, x: ArrayLike, y: Interval, label: str | None = None, **style: Any
) -> None:
    (line,) = axes.plot(x, y.mean, label=label, **style)
    axes.fill_between(x, y.low, y.high, color=line.get_color(), alpha=0.18, linewidth=0)


def png_bytes(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
