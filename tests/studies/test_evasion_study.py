import csv
import json
import re

import numpy as np
import pytest

from tests import soak
from vfl_repro import UserError
from vfl_repro.federation.trained import TrainedModel

pytestmark = pytest.mark.usefixtures("brief_attacks")

SHORT = ["rounds=6", "pool=48", "threat.queries=45", "plots=false"]


def test_the_default_study_finds_that_the_choice_of_clients_matters(run, tmp_path):
    record = run("rounds=250", "pool=96", "threat.queries=400", folder=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    metrics = summary["metrics"]
    rounds = record.rounds
    arms = record.tables["arms"]
    assert summary["format_version"] == 2
    assert any("pool of 96" in note for note in summary["notes"])
    assert metrics["asr"] == rounds["successes"].sum() / rounds["attacked"].sum()
    assert metrics["queries"] == rounds["queries"].sum()
    assert metrics["final_asr"] > arms["asr"].mean() + 0.1
    assert metrics["best_asr"] == arms["asr"].max() > arms["asr"].min() + 0.3
    played = arms.set_index("arm")["asr"][rounds["arm"]]
    assert metrics["regret"] == pytest.approx((metrics["best_asr"] - played).sum())
    assert record.tables["budget"]["asr"].iloc[-1] == metrics["asr"]

    page = (tmp_path / "report.html").read_text()
    for title in ("ASR by round", "Arms played", "competitive set", "ASR against query budget"):
        assert title in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="(.*?)"', page))


@pytest.mark.parametrize("extra", [[], ["attack=corner"], ["defense=smoothing"]])
def test_the_same_config_gives_the_same_rounds_whatever_ran_in_between(run, extra):
    job = [*SHORT, *extra, "threat.goal=targeted", "measure_arms=false", "rounds=3"]
    first = run(*job)
    other = run(*job, "seed=1")
    assert not other.rounds.equals(first.rounds)
    for store in ("true", "false"):
        again = run(*job, f"store={store}")
        assert again.rounds.equals(first.rounds)


def test_a_fixed_target_leaves_out_the_samples_already_there(run):
    record = run(*SHORT, "threat.goal=targeted", "threat.target=3", "bandit=fixed", "bandit.arm=18")
    assert 0.75 < record.rounds["attacked"].sum() / record.rounds["samples"].sum() < 1
    assert record.metrics["best_clients"] == [4, 5]


def test_a_defence_shows_its_cost_in_accuracy(run):
    metrics = run(*SHORT, "defense=dropout", "defense.rate=0.8", "regression=true").metrics
    assert metrics["clean_accuracy"] < 0.9 < metrics["undefended_accuracy"]
    assert metrics["regression_accuracy"] > 0.9 > 0.2 > metrics["majority_rate"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("threat.corrupt=9", "threat.corrupt=9 is not possible with 8 clients"),
        ("threat.beta=-0.1", "threat.beta=-0.1"),
        ("threat.beta=nan", "threat.beta=nan"),
        ("threat.queries=10", "too small for one step"),
        ("threat.goal=targeted threat.target=10", "is not a class"),
        ("threat.goal=targetted", "Did you mean 'targeted'"),
        ("rounds=0", "rounds=0"),
        ("seed=-1", "seed=-1"),
        ("dataset.layout=pixels dataset.clients=32 threat.corrupt=16", "limit of 1,000,000"),
        ("dataset=fashion_mnist dataset.path=nowhere", "does not exist"),
        ("bandit=fixed bandit.clients=[1,9]", "bandit.clients=9"),
        ("+bandit.warmupp=3", "Did you mean 'warmup'"),
        ("bandit._target_=no.Such", "Cannot import"),
        ("model=paper", "Use model=small"),
        ("model=cafe", "does not work with study=evasion"),
        ("defense=pruning", "does not work with study=evasion"),
        ("model=own", "is required"),
        ("attack=corner measure_arms=true", "without memory"),
        ("device=abacus", "device=abacus"),
    ],
)
def test_bad_input_is_named_before_any_training(run, tmp_path, monkeypatch, overrides, message):
    monkeypatch.setattr(TrainedModel, "federation", lambda *_: pytest.fail("it began to train"))
    with pytest.raises(UserError, match=re.escape(message)):
        run(*overrides.split(), folder=tmp_path)
    assert not (tmp_path / "summary.json").exists()


def test_column_names_stay_text_in_every_file(run, tmp_path):
    values = np.random.default_rng(0).normal(size=(80, 3)).round(3)
    with (tmp_path / "data.csv").open("w", newline="") as file:
        rows = [[*row, int(row[0] > 0)] for row in values.tolist()]
        csv.writer(file).writerows([["=1+1", "<script>alert(1)</script>", "@x", "y"], *rows])
    table = ["dataset=table", f"dataset.path={tmp_path / 'data.csv'}", "dataset.label=y"]
    out = tmp_path / "out"
    run(*table, "dataset.clients=3", "model.epochs=2", "rounds=3", "threat.queries=22", folder=out)
    page = (out / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    tables = [csv.reader(path.read_text().splitlines()) for path in out.glob("*.csv")]
    cells = [cell for table in tables for row in table for cell in row]
    assert "'=1+1" in cells
    assert not any(cell.startswith(("=", "@")) for cell in cells)


@soak.only
def test_both_credit_files_give_identical_results(run, shared_data):
    common = ["dataset=credit", "dataset.samples=2000", "model=paper", "model.epochs=2", *SHORT]
    files = sorted((shared_data / "credit").iterdir())
    first, second = (run(*common, f"dataset.path={file}") for file in files)
    assert first.rounds.equals(second.rounds)
    assert (first.metrics, first.data_checksum) == (second.metrics, second.data_checksum)


def test_resampling_gives_a_small_pool_binomial_noise(run):
    fixed = [*SHORT, "rounds=200", "pool=32", "batch_size=64", "bandit=fixed", "threat.queries=200"]
    fixed.append("threat.beta=1")  # this arm never succeeds at the default, which leaves no noise
    assert run(*fixed).rounds["asr"].nunique() == 1
    rounds = run(*fixed, "resample=true").rounds
    assert set(rounds["samples"]) == {64}
    share = rounds["asr"].mean()
    expected = share * (1 - share) / rounds["attacked"].mean()
    assert expected > 0
    assert rounds["asr"].var() == pytest.approx(expected, rel=0.35)
