"""`objective=METRIC`. This is the only file that runs Optuna."""

import math
import re
from pathlib import Path

import pandas as pd
import pytest
import yaml

from tests.commands import command
from tests.examples import commands
from vfl_repro import UserError, read_record
from vfl_repro.records.doubts import NO_SIGNAL, Doubt, withhold
from vfl_repro.records.record import Record, write_record
from vfl_repro.studies.identity import identity_of
from vfl_repro.studies.objective import objective_of

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial-research.md"
QUIET = ["logger=none", "plots=false"]
SEARCH = ["-m", "hydra/sweeper=optuna", "study=simulation", "hydra.sweep.dir=search"]


@pytest.fixture
def search(tmp_path):
    """Runs it, and returns its result and the best trial."""
    pytest.importorskip("optuna")

    def search(*arguments, check=True):
        best = tmp_path / "search/optimization_results.yaml"
        best.unlink(missing_ok=True)
        result = command(*arguments, *QUIET, cwd=tmp_path, check=check)
        return result, best.exists() and yaml.safe_load(best.read_text())

    return search


def test_optuna_finds_a_warm_up_also_among_finished_jobs_and_never_a_withheld_one(search, tmp_path):
    """The search is the tutorial's, which quotes its result."""
    page = TUTORIAL.read_text(encoding="utf-8")
    (script,) = re.findall(r"```sh\n([^`]*sweeper=optuna[^`]*)```", page)
    ((arguments, _),) = commands(script)
    result, best = search(*arguments)
    folders = {}
    for path in tmp_path.glob("search/*/summary.json"):
        folders[read_record(path.parent).config["bandit"]["warmup"]] = path.parent
    regrets = {warmup: read_record(folder).metrics["regret"] for warmup, folder in folders.items()}
    found = min(regrets, key=regrets.get)
    assert len(set(regrets.values())) > 5
    assert (best["best_params"], best["best_value"]) == ({"bandit.warmup": found}, regrets[found])
    assert result.stdout.endswith(f"best_value: {regrets[found]}\n")
    assert f"bandit.warmup={found} " in page

    # Its first three trials again, once the best of them is in doubt.
    tried = map(int, re.findall(r"\[bandit.warmup=(\d+)", result.stdout)[:3])
    first, second, _ = sorted(tried, key=regrets.get)
    record = read_record(folders[first])
    withhold(record, [Doubt(NO_SIGNAL, "It had no signal.", ["regret"])])
    write_record(folders[first], record)
    again = "hydra.sweeper.n_trials=3", "hydra.sweeper.max_failure_rate=1"
    result, best = search(*arguments, *again)
    assert result.stdout.count("Already finished") == 3
    assert "regret withheld" in result.stdout
    assert "objective=regret is withheld. It had no signal." in result.stderr
    assert best["best_value"] == regrets[second]


def test_a_search_in_which_every_job_fails_says_why(search):
    trials = "hydra.sweeper.n_trials=1", "hydra.sweeper.max_failure_rate=1"
    result, best = search(*SEARCH, "seed=-1,-2", "objective=regret", *trials, check=False)
    assert not best
    assert "the sweep has failed jobs" in result.stderr


def test_a_search_without_an_objective_is_refused(search, tmp_path):
    result, _ = search(*SEARCH, "seed=0,1", check=False)
    assert "Add objective=METRIC" in result.stderr
    assert not list(tmp_path.iterdir())


def test_only_a_cost_is_minimised_unasked(search, tmp_path):
    trial = *SEARCH, "seed=0,1", "rounds=20", "objective=final_mean", "hydra.sweeper.n_trials=1"
    result, _ = search(*trial, check=False)
    assert "Add hydra.sweeper.direction=maximize" in result.stderr
    assert not list(tmp_path.iterdir())
    _, best = search(*trial, "hydra.sweeper.direction=minimize")
    assert best["best_value"] > 0


def test_a_misspelt_metric_is_refused_before_any_work(run, tmp_path):
    result = command("-m", "seed=0,1", "objective=regrte", cwd=tmp_path, check=False)
    assert "is not a metric of study=evasion. Did you mean 'regret'?" in result.stderr
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="Did you mean 'final_mean'"):
        run("study=simulation", "objective=[regret,finalmean]")


def record_with(details=None, **metrics):
    return Record("audit", metrics, pd.DataFrame(), details=details or {})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (record_with(asr=None), "not measured"),
        (record_with(asrs=0.5), "Did you mean 'asrs'"),
        (record_with(asr=math.nan), "not a number"),
        (record_with(asr=[1, 7]), "not a number"),
        (record_with(asr=0.0, out_of_time=True), "time budget ran out"),
        (record_with({"gaps": {"asr": "Half was measured."}}, asr=0.0), "Half was measured"),
    ],
)
def test_no_value_stands_in_for_one_that_is_missing(record, message):
    with pytest.raises(UserError, match=message):
        objective_of(record, {"objective": "asr"})


def test_a_job_returns_one_metric_or_several_or_nothing():
    record = record_with(asr=0.0, queries=7)
    assert objective_of(record, {"objective": "asr"}) == 0
    assert objective_of(record, {"objective": ["queries", "asr"]}) == [7, 0]
    assert objective_of(record, {}) is None


def test_the_objective_and_wandb_s_labels_are_no_part_of_a_job(composed):
    config, _ = composed(["study=simulation"])
    labelled = config["logger"] | {"tags": ["a"], "group": "b"}
    older = {key: value for key, value in config.items() if key != "objective"}
    assert identity_of(config | {"objective": "regret", "logger": labelled}) == identity_of(older)
