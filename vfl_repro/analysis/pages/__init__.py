"""A module per study that says what its reports show.

Each has `sections(record)` for one run, `HEADLINE` (the metrics that the result table and
comparisons show, with their labels), `COMPARED` (those that a comparison prints) and `CURVES`
(what comparisons plot over seeds).
"""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Section:
    """A heading with any of: a sentence, a plot, a uint8 picture, a table."""

    title: str
    text: str = ""
    figure: Figure | None = None
    image: np.ndarray | None = None
    table: pd.DataFrame | None = None


@dataclass(frozen=True)
class Curve:
    """Column `y` against column `x` of a record's table. `averaged` smooths noisy rounds."""

    y: str
    ylabel: str
    x: str = "round"
    xlabel: str = "Round"
    table: str = "rounds"
    averaged: bool = False
    log_x: bool = False


def page_of(study: str) -> Any:
    return importlib.import_module(f"{__name__}.{study}")
