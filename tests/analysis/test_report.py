"""study=report on made-up records."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from vfl_repro import Record, UserError
from vfl_repro.analysis.comparison import Comparison, differences
from vfl_repro.analysis.grouping import group_runs
from vfl_repro.records.record import write_record

ROUNDS = pd.DataFrame({"round": [1]})


def made_up(regret=0.0, identity=None, **config):
    parts = {"config": {"seed": 0} | config, "overrides": list(config), "versions": {}}
    return Record("simulation", {"regret": regret}, ROUNDS, identity=identity or {}, **parts)


def sizes(*records):
    return {group.label: len(group.runs) for group in group_runs(records)}


@pytest.fixture
def report(run, tmp_path):
    def report(records, *overrides):
        for number, record in enumerate(records):
            write_record(tmp_path / "runs" / f"job{number}", record)
        run("study=report", f"runs={tmp_path / 'runs'}", *overrides, folder=tmp_path / "out")
        return tmp_path / "out"

    return report


def test_two_models_are_not_two_seeds():
    def audit(seed, model):
        return made_up(seed=seed, identity={"settings": str(seed), "model": model * 64})

    runs = audit(0, "a"), audit(1, "a"), audit(2, "b")
    assert sizes(*runs) == {"model.version=aaaaaaaa": 2, "model.version=bbbbbbbb": 1}
    assert sizes(*runs, made_up(seed=3))["model.version=unknown"] == 1
    assert sizes(*runs[:2], made_up(seed=3)) == {"all runs": 3}


def test_a_part_s_version_is_named_only_where_the_settings_do_not_tell():
    runs = [made_up(bandit=name, identity={"bandit": name * 4}) for name in ("ets", "ts")]
    assert sizes(*runs) == {"bandit=ets": 1, "bandit=ts": 1}


def test_another_version_of_our_code_is_a_warning():
    runs = [made_up(seed=seed, identity={"code": code}) for seed, code in enumerate("aab")]
    assert Comparison(runs[:2]).warnings() == []
    (warning,) = Comparison(runs).warnings()
    assert "all runs averages runs made by different versions" in warning


def test_runs_whose_code_is_unknown_are_grouped_by_their_settings_with_a_warning():
    runs = [made_up(seed=seed, identity={"bandit": f"unknown {seed}"}) for seed in range(2)]
    assert sizes(*runs) == {"all runs": 2}
    assert "different versions of its bandit" in Comparison(runs).warnings()[0]


def test_labels_are_short_and_distinct():
    long = {f"setting_number_{n}": 1 for n in range(4)}
    assert [*sizes(made_up(**long), made_up(**dict.fromkeys(long, 2)))] == [
        "setting_number_0=1",
        "setting_number_0=2",
    ]
    assert [*sizes(made_up(file="/far/a.pt"), made_up(file="/far/b.pt"))] == [
        "file=a.pt",
        "file=b.pt",
    ]
    assert len(sizes(made_up(file="/one/a.pt"), made_up(file="/two/a.pt"))) == 2


def test_a_failed_job_is_named_and_its_older_record_left_out(report, tmp_path, capsys):
    (tmp_path / "runs/job1").mkdir(parents=True)
    (tmp_path / "runs/job1/failed.txt").write_text("scale=-1 is not valid.")
    out = report([made_up(1.0, seed=0), made_up(99.0, seed=1)])
    assert pd.read_csv(out / "simulation_comparison.csv")["mean"].tolist() == [1.0]
    warning = "Job job1 is missing, since it failed or has not finished: scale=-1 is not valid."
    assert warning in capsys.readouterr().out
    assert warning in (out / "report.html").read_text()


@pytest.mark.parametrize("baseline", ["{bandit:ts}", "'bandit=ts'"])
def test_differences_are_paired_by_seed_with_the_baseline_of_the_same_setting(baseline, report):
    luck = [0, 100, 300]
    gains = {"ts": [0, 0, 0], "ets": [1, 2, 4]}
    records = [
        made_up(luck[seed] + arms * (1 + gains[bandit][seed]), bandit=bandit, arms=arms, seed=seed)
        for bandit, arms, seed in product(gains, (1, 10), range(3))
    ]
    records += [made_up(bandit="ets", arms=10, seed=7), made_up(bandit="ets", arms=5)]
    out = report(records[::-1], f"baseline={baseline}")
    found = pd.read_csv(out / "simulation_differences.csv").set_index("group")
    assert len(found) == 2
    row = found.loc["bandit=ets arms=10"]
    assert (row["baseline"], row["pairs"]) == ("bandit=ts arms=10", 3)
    expected = stats.ttest_1samp([10, 20, 40], 0).confidence_interval()
    assert (row["difference"], row["low"], row["high"]) == pytest.approx((70 / 3, *expected))
    assert "bandit=ets arms=5 has no baseline" in (out / "report.html").read_text()


@pytest.mark.parametrize("replicates", [3, 10])
def test_a_report_s_intervals_cover_a_known_effect_95_times_in_100(replicates):
    rng = np.random.default_rng(0)
    effects = range(300)
    luck = rng.normal(0, 5, (len(effects), replicates))
    values = {"a": luck + 2 + rng.normal(size=luck.shape), "b": luck}
    names = [f"metric{number}" for number in effects]
    records = [made_up(bandit=bandit, seed=s) for bandit, s in product(values, range(replicates))]
    for record in records:
        own = values[record.config["bandit"]][:, record.config["seed"]]
        record.metrics = dict(zip(names, own, strict=True))
    comparison = Comparison(records)
    comparison.compared = names
    means = comparison.numbers().query("group == 'bandit=a'")
    paired, _ = differences(comparison.groups, {"bandit": "b"}, names)
    for found in (means, paired):
        assert ((found["low"] < 2) & (found["high"] > 2)).mean() == pytest.approx(0.95, abs=0.035)
    assert (paired["high"] - paired["low"]).mean() < (means["high"] - means["low"]).mean() / 3


def test_a_pivot_has_a_cell_for_each_pair_of_values_and_averages_only_seeds(report):
    records = [
        made_up(arms + rounds + 1000 * (bandit == "ts"), arms=arms, rounds=rounds, bandit=bandit)
        for bandit, arms, rounds in product(("ets", "ts"), (100, 20), (300, 400))
    ]
    out = report(records[:-1], "pivot=[arms,rounds]")
    first, second = ((out / f"pivot_{n}.tex").read_text() for n in (1, 2))
    assert "for bandit=ets" in first
    assert "arms & rounds=300 & rounds=400 \\\\\n\\midrule\n20 & 320 & 420 \\\\\n100 & 400" in first
    assert "20 & 1,320 &  \\\\" in second
    assert (out / "pivot_1.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pivot=arms", "Name two settings"),
        ("pivot=[arms,arms]", "Name two settings"),
        ("pivot=[arm,bandit]", "Did you mean 'arms'"),
        ("baseline=ts", "Give its settings"),
        ("baseline={arms:3}", "picks none. The groups are: arms=1; arms=2"),
        ("baseline={bandit:ts}", "picks all"),
        ("metric=regrets", "Did you mean 'regret'"),
    ],
)
def test_a_bad_request_is_explained(override, message, report):
    with pytest.raises(UserError, match=message):
        report([made_up(arms=arms, bandit="ts") for arms in (1, 2)], override)
