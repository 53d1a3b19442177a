import numpy as np
import pandas as pd
import pytest

from vfl_repro.analysis.figures.measures import MEASURES, caveats, measure_rows
from vfl_repro.records.doubts import Doubt, withhold
from vfl_repro.records.record import Record


@pytest.mark.parametrize(
    ("curve", "rising"), [(range(20), True), ([*range(10), *[9.1] * 10], False), ([12], False)]
)
def test_a_figure_says_when_psnr_was_still_rising(curve, rising):
    timeline = pd.DataFrame({"epoch": range(1, len(curve) + 1), "psnr_paper": curve})
    record = Record("leakage", {}, pd.DataFrame(), notes=["Own."], tables={"timeline": timeline})
    assert caveats(record)[0] == "Own."
    assert any("still rising" in line for line in caveats(record)) == rising


def test_a_caption_names_a_want_of_rows_only_for_what_the_figure_shows():
    record = Record("evasion", {"recall": 0.5, "asr": 0.1}, pd.DataFrame())
    withhold(record, [Doubt("few_samples", "Too few defaults.", ["recall"])])
    assert caveats(record, ["asr_by_epoch"]) == []
    assert caveats(record, ["recall"]) == ["Withheld: recall. Too few defaults."]
    withhold(record, [Doubt("few_samples", "Too few rows.", ["asr"])])
    assert caveats(record, ["asr_by_epoch"]) == ["Withheld: asr. Too few rows."]


def test_following_the_authors_code_is_no_departure(run):
    small = "rounds=1", "threat.queries=64", "model.epochs=2", "pool=64", "plots=false"
    record = run("protocol=authors", *small)
    assert any("authors' code" in note for note in record.notes)
    assert not any("authors' code" in note or "Intervals" in note for note in caveats(record))
    assert any("pool's range" in note for note in caveats(record))


def test_measures_read_made_up_records():
    rounds = pd.DataFrame({"round": range(1, 7), "competitive": [9, 9, 3, 2, 1, 1], "attacked": 2})
    needed = pd.DataFrame({"queries": [10, 20, 30], "successes": [4, 2, 5]})
    record = Record("evasion", {}, rounds, tables={"queries_needed": needed})
    assert MEASURES["first_round_with_one_arm"](record) == 5
    assert MEASURES["queries_to_half"](record) == 20
    record.rounds = rounds.assign(competitive=2, attacked=9)
    assert MEASURES["first_round_with_one_arm"](record) == np.inf
    assert MEASURES["queries_to_half"](record) == np.inf
    for regret, growth in ((1000 * np.log(np.arange(1, 401)), 1), (np.arange(1, 401) * 9, 2)):
        record.rounds = pd.DataFrame({"regret": regret})
        assert MEASURES["regret_growth"](record) == pytest.approx(growth, abs=0.01)


def test_a_runs_images_are_one_replicate():
    images = pd.DataFrame({"psnr_paper": [20.0, 30.0]})
    record = Record("leakage", {}, pd.DataFrame(), tables={"images": images})
    place = {"panel": "p", "series": "a", "x": None}
    (rows,) = measure_rows(record, ["psnr_by_image"], place, 0)
    assert rows["replicate"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("played", "expected"),
    [
        ([0] * 40 + [3] * 60, 64),  # one round in 25 on the worst arm is near enough, two are not
        ([2] * 100, 25),
        ([1] * 100, np.inf),
    ],
)
def test_nearing_the_best_arm_is_a_time(played, expected):
    arms = pd.DataFrame({"arm": [3, 2, 1, 0], "asr": [0.9, 0.89, 0.3, 0.0]})
    rounds = pd.DataFrame({"round": range(1, 101), "arm": played})
    record = Record("evasion", {}, rounds, tables={"arms": arms})
    assert MEASURES["round_near_best"](record) == expected


def test_the_terms_of_epsilon_are_one_note_for_runs_of_any_length(run):
    job = "study=leakage", "images=4", "batch_size=2", "defense=sample_clipping", "plots=false"
    job += "model.channels=[4,4]", "inversion.steps=1"
    short, long = (caveats(run(*job, f"rounds={rounds}")) for rounds in (2, 4))
    assert any(note.startswith("ε holds") for note in short)
    assert short == long
