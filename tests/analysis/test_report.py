"""study=report on made-up records."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from vfl_repro import Record, UserError
from vfl_repro.analysis.comparison import Comparison
from vfl_repro.analysis.console import print_comparison
from vfl_repro.analysis.grouping import group_runs
from vfl_repro.analysis.methods_table import methods_table
from vfl_repro.analysis.text_tables import Bold
from vfl_repro.records.notes import STAND_IN, Note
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
    comparison = Comparison(records, baseline={"bandit": "b"})
    comparison.compared = names
    means = comparison.numbers().query("group == 'bandit=a'")
    paired, _ = comparison.differences()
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
    assert "for E-TS" in first
    assert "arms & rounds=300 & rounds=400 \\\\\n\\midrule\n20 & 320 & 420 \\\\\n100 & 400" in first
    assert "20 & 1,320 &  \\\\" in second
    assert (out / "pivot_1.pdf").read_bytes().startswith(b"%PDF")


def attacked(asr, regret=1.0, **config):
    record = made_up(model="small", **config)
    record.study = "evasion"
    record.metrics = {"asr": asr, "regret": regret, "clean_accuracy": 0.9}
    return record


def bold(records, metrics):
    cells = methods_table(Comparison(records), metrics).cells.set_index("Method")
    return {
        column: [name for name, cell in cells[column].items() if isinstance(cell, Bold)]
        for column in cells
    }


def test_a_table_has_means_the_best_of_each_panel_and_paired_differences(report):
    luck = [100, 200, 400]
    gains = {("ets", 1): [0] * 3, ("ts", 1): [1, 2, 3], ("ets", 2): [5] * 3, ("ts", 2): [0] * 3}
    records = [
        made_up(luck[seed] + gain[seed], bandit=bandit, arms=arms, seed=seed)
        for (bandit, arms), gain in gains.items()
        for seed in range(3)
    ]
    out = report(records, "table=[regret]", "labels={ts:'50% R&D_x|y',arms:N}")
    assert (out / "table.md").read_text().splitlines()[:8] == [
        "| Setting | Method | Regret ↓ |",
        "| --- | --- | --- |",
        "| N=1 | E-TS | **233 [0, 613]** |",
        r"|  | 50% R&D_x\|y | 235 [0, 617] |",
        r"|  | 50% R&D_x\|y − E-TS | 2.000 [−0.484, 4.484] |",
        "| N=2 | E-TS | 238 [0, 618] |",
        r"|  | 50% R&D_x\|y | **233 [0, 613]** |",
        r"|  | E-TS − 50% R&D_x\|y | 5.000 |",
    ]
    latex = (out / "table.tex").read_text()
    assert r"N=1 & E-TS & \textbf{233 [0, 613]} \\" in latex
    assert r" & 50\% R\&D\_x\textbar{}y $-$ E-TS & 2.000 [$-$0.484, 4.484] \\" in latex
    assert latex.count(r"\midrule") == 4
    assert latex.isascii()


def test_the_best_attacker_does_the_most_harm_and_the_best_defence_the_least():
    metrics = dict.fromkeys(["asr", "regret", "clean_accuracy"])
    bandits = [attacked(0.9, 3, bandit="ets"), attacked(0.5, 8, bandit="random")]
    assert bold(bandits, metrics) == {
        "ASR ↑": ["E-TS"],
        "Regret ↓": ["E-TS"],
        "Clean accuracy": [],
    }
    defences = [attacked(0.9, 3, defense="none"), attacked(0.5, 8, defense="dropout")]
    assert bold(defences, metrics) == {"ASR ↓": ["Dropout"], "Regret": [], "Clean accuracy": []}
    assert bold(defences, {"asr": "higher"}) == {"ASR ↑": ["No defence"]}


def test_a_number_that_a_seed_withheld_or_left_unbounded_does_not_win():
    def table(odd):
        values = {"none": [0.5, 0.6], "dropout": [0.1, odd]}
        places = product(values, range(2))
        records = [attacked(values[name][seed], defense=name, seed=seed) for name, seed in places]
        return methods_table(Comparison(records), {"asr": None}).cells["ASR ↓"].tolist()

    assert table(None)[1] == "0.100 (1 of 2 seeds)"
    assert not any(isinstance(cell, Bold) for cell in table(None))
    assert table(np.inf)[1] == "∞"
    assert isinstance(table(np.inf)[0], Bold)


def test_a_plot_has_a_panel_for_each_dataset_and_its_caveats_in_the_caption():
    note = Note("handwritten.mat is it.", STAND_IN, replaces="Caltech-7", name="handwritten.mat")
    records = []
    for dataset, bandit, seed in product(("credit", "caltech7"), ("ets", "ts"), range(3)):
        record = made_up(dataset=dataset, bandit=bandit, seed=seed)
        record.choices = {"dataset": dataset}
        record.notes = [note] if dataset == "caltech7" else []
        regret = np.array([1, 2]) * (10 * seed + (bandit == "ts"))
        record.rounds = pd.DataFrame({"round": [1, 2], "regret": regret})
        records.append(record)
    (plot,) = Comparison(records, baseline={"bandit": "ts"}).plots()
    titles = [axes.get_title() for axes in plot.figure.axes]
    assert titles == ["Credit", "", "UCI Multiple Features", ""]
    assert [text.get_text() for text in plot.figure.legends[0].texts] == ["E-TS", "TS"]
    assert plot.numbers["difference"].dropna().tolist() == [-1, -2, -1, -2]
    np.testing.assert_allclose(plot.numbers["low"], plot.numbers["high"])
    assert "Cousineau-Morey" in plot.caption
    assert plot.caption.endswith("UCI Multiple Features is it.")

    (joined,) = Comparison(records, panels=[]).plots()
    assert len(joined.figure.axes) == 1
    assert joined.numbers["series"].iloc[-1] == "UCI Multiple Features, TS"


def test_a_caption_keeps_a_note_s_details_unless_they_differ_among_the_runs():
    def caption(*sizes):
        records = [made_up(seed=seed) for seed in range(len(sizes))]
        for record, size in zip(records, sizes, strict=True):
            record.notes = [Note(f"A pool of {size}.", caption="A pool.")]
        return methods_table(Comparison(records), {"regret": None}).caption

    assert caption(8, 8).endswith("2 seeds. A pool of 8.")
    assert caption(8, 9).endswith("2 seeds. A pool.")


def test_a_name_has_only_the_settings_that_its_option_leaves_open():
    def names(*warmups):
        records = [made_up(bandit="ets", **{"bandit.warmup": warmup}) for warmup in warmups]
        return Comparison([*records, made_up(bandit="ts")]).table()["Runs"].tolist()

    assert names(20) == ["E-TS", "TS"]
    assert names(100, 20) == ["E-TS, t0=20", "E-TS, t0=100", "TS"]


def test_a_sweep_s_comparison_has_its_objective_and_each_note_once(capsys):
    records = [made_up(bandit=name) for name in ("ets", "ts")]
    for record in records:
        record.metrics["arms"] = 77
        record.notes = ["A note."]
    print_comparison(records, ["arms", "withheld"])
    printed = capsys.readouterr().out
    assert ["E-TS", "1", "77.0", "n/a", "0.000"] in [line.split() for line in printed.splitlines()]
    assert printed.count("A note.") == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pivot=arms", "Name two settings"),
        ("pivot=[arms,arms]", "Name two settings"),
        ("pivot=[arm,bandit]", "Did you mean 'arms'"),
        ("baseline=ts", "Give its settings"),
        ("baseline={arms:3}", "picks none. The groups are: arms=1; arms=2"),
        ("baseline={bandit:ts}", "picks all"),
        ("table=[regrets]", "Did you mean 'regret'"),
        ("table=[final_mean]", "none of these runs has a number. They have: regret"),
        ("table=3", "Give a list of names"),
        ("table={regret:less}", "table.regret"),
        ("panels=[arm]", "Did you mean 'arms'"),
        ("labels=ours", "Give each name"),
        ("labels={armz:N}", "Did you mean 'arms'"),
        ("labels={1:few,2:few}", "arms=1 and arms=2 are both called 'few'"),
        ("metric=regrets", "Did you mean 'regret'"),
    ],
)
def test_a_bad_request_is_explained(override, message, report):
    with pytest.raises(UserError, match=message):
        report([made_up(arms=arms, bandit="ts") for arms in (1, 2)], override)
