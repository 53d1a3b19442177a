"""Regular expressions over a column of text."""

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute


def matching(cells: pd.Series, pattern: str) -> np.ndarray:
    """Which cells match as a whole.

    Always by Arrow's engine, which takes linear time and knows only ASCII digits. Pandas would
    switch to Python's for some patterns.
    """
    found = compute.match_substring_regex(pa.array(cells.array), f"^(?:{pattern})$")
    return found.to_numpy(zero_copy_only=False)
