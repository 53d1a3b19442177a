import pandas as pd
import pytest

from vfl_repro.analysis.figures.measures import caveats
from vfl_repro.records.record import Record


@pytest.mark.parametrize(
    ("curve", "rising"), [(range(20), True), ([*range(10), *[9.1] * 10], False), ([12], False)]
)
def test_a_figure_says_when_psnr_was_still_rising(curve, rising):
    timeline = pd.DataFrame({"epoch": range(1, len(curve) + 1), "psnr_paper": curve})
    record = Record("leakage", {}, pd.DataFrame(), notes=["Own."], tables={"timeline": timeline})
    assert caveats(record)[0] == "Own."
    assert any("still rising" in line for line in caveats(record)) == rising
