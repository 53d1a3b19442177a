"""The researcher's tutorial. Its Optuna search runs in tests/studies/test_objective.py."""

import re
from pathlib import Path

import pandas as pd
import pytest

from tests import soak
from tests.commands import command
from tests.examples import commands
from vfl_repro import read_record

PAGE = (Path(__file__).resolve().parents[1] / "docs/tutorial-research.md").read_text("utf-8")
SEARCH, SWEEP, REPORT, ATTACKS, ATTACKS_REPORT = (
    words for words, _ in commands("".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)))
)
QUIET = ["logger=none", "plots=false"]
BRIEF = ["rounds=8", "threat.queries=22", "model.epochs=1", "measure_arms=true"]
SMALLER = {"seed=range(3)": "seed=0", "threat.beta=0.15,0.3": "threat.beta=1", "pool=64": "pool=16"}


@pytest.fixture(autouse=True)
def the_reader_s_files(tmp_path, plug_in):
    files = dict(re.findall(r'```\w+ title="(.+)"\n((?s:.*?))```', PAGE))
    plug_in(my_bandit=files.pop("my_bandit.py"))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)


def test_from_a_new_bandit_to_the_figure_and_the_table_on_the_page(tmp_path):
    assert "Explore first" in command(*SWEEP, *QUIET, cwd=tmp_path).stdout
    assert "Warning" not in command(*REPORT, cwd=tmp_path).stdout

    table, caption = (tmp_path / "paper/table.md").read_text("utf-8").split("\n\n")
    assert table in PAGE
    assert "over 5 seeds" in caption
    assert r"Ours & \textbf{" in (tmp_path / "paper/table.tex").read_text()

    figure = tmp_path / "paper/cumulative_regret_by_round.pdf"
    assert figure.read_bytes().startswith(b"%PDF")
    assert "paired difference from E-TS" in figure.with_suffix(".txt").read_text("utf-8")
    end = pd.read_csv(figure.with_suffix(".csv")).query("x == 1000").set_index("series")
    assert f"Ours − E-TS | −{-end['difference']['Ours']:.1f} " in table
    assert end["difference_high"]["Ours"] < 0 < end["difference_low"]["TS"]


@pytest.mark.usefixtures("brief_attacks")
@soak.only
def test_the_new_bandit_attacks_a_federation(tmp_path):
    command(*(SMALLER.get(word, word) for word in ATTACKS), *QUIET, *BRIEF, cwd=tmp_path)
    command(*ATTACKS_REPORT, cwd=tmp_path)
    head, _, *rows = (tmp_path / "paper_attacks/table.md").read_text("utf-8").splitlines()
    assert re.fullmatch(r"\| Method \| ASR( ↑)? \| Regret( ↓)? \|", head)
    for row, record in zip(rows, sorted(tmp_path.glob("attacks/*/summary.json")), strict=False):
        assert f"{read_record(record.parent).metrics['asr']:.3f}" in row
    points = pd.read_csv(tmp_path / "paper_attacks/attack_success_rate_by_round.csv")
    assert set(points["series"]) == {"Explore first", "E-TS"}
    assert points["mean"].between(0, 1).all()
