import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from vfl_repro.analysis.figures import files, result
from vfl_repro.analysis.figures.result import FigureData
from vfl_repro.analysis.style import COLOURS, looks
from vfl_repro.records import notes
from vfl_repro.records.notes import Note
from vfl_repro.records.tables import write_table

ROOT = Path(__file__).resolve().parents[2]
SPEC = {
    "title": "Accuracy",
    "base": "study=evasion",
    "plots": [{"measure": "accuracy", "kind": "bars", "xlabel": "{panel}"}],
    "published": {"Accuracy": {"Caltech-7": 0.9}},
    "claims": [{"text": "It is high", "measure": "accuracy", "above": 0.9}],
}
PLACE = {"measure": "accuracy", "panel": "Accuracy", "series": "Caltech-7", "x": np.nan}
DATA = pd.DataFrame(PLACE | {"replicate": range(3), "value": [0.5, 0.51, 0.52]})
FIGURE = FigureData("made_up", "paper", DATA, protocol="authors", redrawn=["seed"])
STAND_IN = Note(
    "handwritten.mat has digits.", notes.STAND_IN, replaces="Caltech-7", name="handwritten.mat"
)


def test_a_picture_is_one_column_wide_with_embedded_fonts_and_its_caption_beside_it(tmp_path):
    (section,) = files.write(tmp_path, SPEC, replace(FIGURE, notes=["A note."]))
    assert section.figure.get_figwidth() == 3.25
    texts = section.figure.findobj(lambda part: hasattr(part, "get_fontsize"))
    assert min(text.get_fontsize() for text in texts) >= 8
    assert not any("A note." in text.get_text() for text in texts)
    pdf = (tmp_path / "made_up.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    caption = (tmp_path / "made_up.txt").read_text()
    assert "A note." in caption
    assert "bandit seeds, for one model and pool" in caption


@pytest.mark.parametrize(
    "change",
    [{"scale": "quick"}, {"protocol": "strict"}, {"reduced": ["pool=256"]}, {"notes": [STAND_IN]}],
)
def test_only_a_run_with_the_published_settings_meets_published_values_or_fails(change):
    assert files.plotted(SPEC, FIGURE)["published"].tolist() == [0.9]
    assert FIGURE.verdicts(SPEC)["verdict"].tolist() == ["does not hold"]
    assert files.plotted(SPEC, replace(FIGURE, **change))["published"].isna().all()
    assert replace(FIGURE, **change).verdicts(SPEC)["verdict"].tolist() == ["not seen here"]


@pytest.mark.parametrize(
    ("measure", "change", "said"),
    [
        ("final_asr", {}, True),
        ("final_asr", {"reduced": ["asr_over=attacked"]}, False),
        ("final_asr", {"protocol": "strict"}, False),
        ("final_asr", {"protocol": "strict", "reduced": ["asr_over=batch"]}, True),
        ("accuracy", {}, False),
    ],
)
def test_a_caption_says_when_the_clean_accuracy_caps_the_asr(measure, change, said):
    caption = replace(FIGURE, **change).caption(SPEC | {"plots": [{"measure": measure}]})
    assert any("count as failures" in line for line in caption) == said


def test_the_summary_has_a_line_for_each_stored_run():
    figures = [(SPEC, FIGURE), (SPEC, replace(FIGURE, protocol="strict"))]
    lines = files.claims_summary(figures).splitlines()
    assert [line.split(" | ")[2:5] for line in lines[2:]] == [
        ["does not hold", "authors", "paper"],
        ["not seen here", "strict", "paper"],
    ]


def test_the_images_of_an_older_figure_s_one_run_are_no_replicates(tmp_path):
    DATA.assign(measure="psnr_by_image").to_csv(tmp_path / "data.csv")
    facts = {"format_version": 2, "name": "cafe_table5", "scale": "quick", "redrawn": []}
    (tmp_path / "figure.json").write_text(json.dumps(facts))
    figure = result.load(tmp_path)
    assert figure.data["value"].tolist() == DATA["value"].tolist()
    claim = {"text": "It is high", "measure": "psnr_by_image", "above": 0}
    assert figure.verdicts(SPEC | {"claims": [claim]})["verdict"].tolist() == ["not tested"]


def test_a_stand_in_appears_under_its_own_name():
    numbers = files.plotted(SPEC, replace(FIGURE, notes=[STAND_IN]))
    assert numbers["series"].tolist() == ["UCI Multiple Features"]
    assert "UCI Multiple Features has" in replace(FIGURE, notes=[STAND_IN]).caption(SPEC)[-1]


def test_methods_appear_under_their_own_names_and_claims_still_find_them():
    stored = ["random", "fixed", "label_only", "one target", "t0=2N", "ξ=0"]
    data = pd.concat([DATA.assign(series=name) for name in stored], ignore_index=True)
    spec = SPEC | {"claims": [SPEC["claims"][0] | {"of": {"series": "random"}}]}
    figure = replace(FIGURE, data=data)
    shown = ["Random", "Fixed arm", "Label only", "One target", "t0=2N", "ξ=0"]
    assert files.plotted(spec, figure)["series"].tolist() == shown
    assert figure.verdicts(spec)["n"].tolist() == [3]


@pytest.mark.parametrize(
    ("note", "published"),
    [(Note("Some rows.", notes.PARTIAL_DATA), False), ("Not the complete stand-in.", True)],
)
def test_a_stored_note_counts_by_its_kind_and_not_by_its_words(note, published, tmp_path):
    result.save(tmp_path, replace(FIGURE, notes=[note]))
    figure = result.load(tmp_path)
    assert figure.notes == [note]
    assert files.plotted(SPEC, figure)["published"].notna().tolist() == [published]


def test_the_committed_captions_and_points_follow_from_the_committed_numbers(tmp_path):
    for path in (ROOT / "outputs/reference").rglob("figure.json"):
        figure = result.load(path.parent)
        spec = yaml.safe_load((ROOT / f"conf/figure/{figure.name}.yaml").read_text())
        caption = path.with_name(f"{figure.name}.txt").read_text()
        assert figure.caption(spec) == caption.splitlines(), path
        write_table(tmp_path / "plotted.csv", files.plotted(spec, figure))
        assert (tmp_path / "plotted.csv").read_text() == path.with_name("plotted.csv").read_text()


def test_the_two_goals_of_a_task_with_two_classes_are_one_panel():
    values = {"Two, targeted": 1, "Two, untargeted": 1, "Ten, targeted": 1, "Ten, untargeted": 2}
    data = pd.concat([DATA.assign(panel=k, value=v) for k, v in values.items()], ignore_index=True)
    panels = files.plotted(SPEC, replace(FIGURE, data=data))["panel"].tolist()
    assert panels == ["Two", "Ten, targeted", "Ten, untargeted"]


def test_steps_are_paired_differences_from_the_series_before():
    rows = [DATA.assign(series=name, value=DATA["value"] * n) for n, name in enumerate("cab", 1)]
    spec = SPEC | {"plots": [{"measure": "gain", "steps_of": "accuracy", "kind": "bars"}]}
    numbers = files.plotted(spec, replace(FIGURE, data=pd.concat(rows, ignore_index=True)))
    np.testing.assert_allclose(numbers["mean"], [np.nan, 0.51, 0.51])
    assert numbers["low"][2] == pytest.approx(0.51 - 4.303 * 0.01 / 3**0.5, abs=1e-4)


def test_a_figure_of_version_1_is_strict_and_its_spent_budgets_are_censored(tmp_path):
    DATA.assign(measure="queries_to_half", value=[500, 499, 20]).to_csv(tmp_path / "data.csv")
    facts = {"name": "ets_fig7", "scale": "quick", "reduced": ["threat.queries=500 (paper: 2000)"]}
    (tmp_path / "figure.json").write_text(json.dumps({"format_version": 1, **facts}))
    for _ in range(2):
        figure = result.load(tmp_path)
        assert (figure.protocol, figure.redrawn) == ("strict", ["seed"])
        assert figure.data["value"].tolist() == [np.inf, 499, 20]
        result.save(tmp_path, figure)


def test_a_series_has_one_colour_in_all_committed_figures():
    colours = {}
    for path in (ROOT / "outputs/reference").rglob("plotted.csv"):
        name = json.loads((path.parent / "figure.json").read_text())["name"]
        spec = yaml.safe_load((ROOT / f"conf/figure/{name}.yaml").read_text())
        own = looks(list(pd.read_csv(path)["series"].unique()))
        if len(own) > len(COLOURS) and {plot["kind"] for plot in spec["plots"]} == {"bars"}:
            continue  # so many bars are all drawn in one colour
        # Bars are named on their axis, and a trade-off gives each series a marker of its own.
        if any(plot["kind"] not in ("bars", "trade_off") for plot in spec["plots"]):
            assert len({look["color"] for look in own.values()}) == len(own), name
        for series, look in own.items():
            assert colours.setdefault(series, look) == look, series
