"""Each benchmark at a tiny size on the embedded digits. Nothing here is timed."""

import contextlib
import dataclasses
import importlib
import io
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from benchmarks import common, leakage_table
from benchmarks.__main__ import NAMES
from tests import soak
from vfl_repro.auditing.steps import Steps
from vfl_repro.studies import configs, sweeps
from vfl_repro.studies.job import Job

REFERENCE = Path(__file__).parents[1] / "outputs/reference/benchmarks"
REPLACED = ("dataset=", "dataset.samples", "dataset.encoder", "model=", "model.top")

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="they read POSIX resource usage")


@pytest.fixture
def tiny(monkeypatch, composed, brief_attacks):
    """A function that imports a benchmark and replaces some of its constants."""

    def on_digits(text):
        kept = [item for item in text.split() if not item.startswith(REPLACED)]
        quick = [] if "study=leakage" in text else ["model.epochs=2", "plots=false"]
        return [*kept, *quick, "logger=none"]

    def tiny(name, **constants):
        module = importlib.import_module(f"benchmarks.{name}")
        for key, value in constants.items():
            monkeypatch.setattr(module, key, value)
        if hasattr(module, "overrides"):
            monkeypatch.setattr(module, "overrides", on_digits)
        if hasattr(module, "compose"):
            monkeypatch.setattr(module, "compose", composed)
        return module

    monkeypatch.setattr(common, "overrides", on_digits)
    monkeypatch.setattr(common, "compose", composed)
    return tiny


@pytest.fixture
def processes(forked, monkeypatch):
    """`benchmarks.processes`, with its processes forked, which spares their imports."""

    def run(command, *, cwd, env, **_):
        return forked(*command[2:], cwd=cwd, env=env, check=False)

    module = importlib.import_module("benchmarks.processes")
    monkeypatch.setattr(module, "subprocess", SimpleNamespace(run=run))
    return module


def test_a_new_process_reports_the_memory_that_it_took(tiny):
    code = """
from benchmarks.processes import cost_so_far, report
before = cost_so_far()
filled = b"x" * 100_000_000
report(cost_so_far().peak_mb - before.peak_mb)
"""
    assert tiny("processes").run_python(code, []) == pytest.approx(100, abs=5)


def test_every_benchmark_has_a_test():
    assert [name for name in NAMES if f"test_{name}" not in globals()] == []


def test_tasks(tiny):
    (row,) = tiny("tasks", TASKS={"digits": ""}).run()
    assert row["majority_rate"] < row["clean_accuracy"] < row["regression_accuracy"]


def shrunk(plan):
    sizes = {"pool": 8, "tuning_pool": 4, "tuning_budget": 25, "fresh": (25,)}
    return dataclasses.replace(plan, **sizes, seeds=plan.seeds[:2])


def without_art(grids):
    return {name: (kind, some[:2]) for name, (kind, some) in grids.items() if "ART" not in name}


def test_attacks(tiny, tmp_path):
    full = tiny("attacks")
    module = tiny(
        "attacks", PLANS=[shrunk(full.PLANS[0])], GRIDS=without_art(full.GRIDS), BUDGETS=(10, 25)
    )
    table = pd.DataFrame(module.run())
    assert set(table["attack"]) == set(module.GRIDS)
    assert table["asr"].between(0, 1).all()
    module.draw(table, tmp_path / "attacks.png")
    assert (tmp_path / "attacks.png").read_bytes().startswith(b"\x89PNG")


@soak.only
def test_wide_attacks(tiny):
    tiny("attacks", BUDGETS=(25,))
    full = tiny("wide_attacks")
    plans = {"FEW": shrunk(full.FEW), "MANY": shrunk(full.MANY)}
    rows = tiny("wide_attacks", **plans, GRIDS=without_art(full.GRIDS)).run()
    assert {row["model"] for row in rows} == {full.FEW.name, full.MANY.name}


@soak.only
def test_defenses(tiny):
    some = {name: tiny("defenses").DEFENSES[name] for name in ("none", "reply_noise")}
    sizes = {"BUDGET": 44, "POOL": 6, "TUNING_POOL": 4, "REPEATS": (1, 2), "SEEDS": range(2)}
    rows = tiny("defenses", DEFENSES=some, **sizes).run()
    assert {row["defense"] for row in rows if row["strongest"]} == set(some)


@pytest.mark.filterwarnings("ignore:invalid value")  # two queries may flip nothing
@soak.only
def test_bandits(tiny):
    policies = {name: (kind, some[:1]) for name, (kind, some) in tiny("bandits").POLICIES.items()}
    sizes = {"POOL": 8, "BATCH": 8, "ROUNDS": 8, "HALF_ROUNDS": 4, "LATE": slice(2, 4), "BUDGET": 2}
    rows = tiny("bandits", POLICIES=policies, CLIENTS=9, SEEDS=range(2), **sizes).run()
    assert len(rows) == 3 * len(policies)
    assert all(0 <= row["regret"] <= row["rounds"] * row["best"] + 1e-3 for row in rows)


def test_regret(tiny):
    rows = tiny("regret", ROUNDS=10, SCALES=(1.0,)).run()
    assert all(0 < row["regret"] < 10 for row in rows)


def test_speed(tiny):
    def a_second_each(work):
        return work(), 1.0

    case = tiny("speed").Case("", batch_sizes=(8,), rows=16, steps=1)
    (row,) = tiny("speed", REPEATS=1, MODELS={"digits": case}, timed=a_second_each).run()
    assert row["bare_per_second"] == 16
    assert row["baseline_per_second"] == 21 * 128  # the queries of one step, for each sample
    assert row["nes_over_bare"] == pytest.approx(row["nes_per_second"] / 16, abs=1e-3)
    assert row["round_speedup"] == 1


@soak.only
def test_resume(tiny, processes):
    module = tiny("resume", SWEEP="-m study=simulation rounds=5 logger=none plots=false")
    module = tiny("resume", PLUG_INS={"bandit": module.PLUG_INS["bandit"]})
    rows = module.run()  # which raises if a finished job is redone
    assert [row["plug_in"] for row in rows] == ["none", "bandit"]
    assert rows[0]["against_built_in"] == 1


def test_sweep(tiny):
    commands = []

    def ten_seconds_then_one(arguments, home):
        commands.append(arguments)
        return SimpleNamespace(cpu_seconds=10 if len(commands) == 1 else 1)

    module = tiny(
        "sweep", Threat=lambda: common.Threat(queries=22), command_cost=ten_seconds_then_one
    )
    rows = module.run()
    assert [row["cpu_seconds"] for row in rows[1:3]] == [1, 10]
    assert 0 < rows[-1]["asr_rms_error"] < 0.1
    jobs = sweeps.expand([item for item in commands[0][1:] if not item.startswith("hydra")])
    assert len(jobs) == module.JOBS
    assert configs.compose(jobs[-1])[0]["pool"] == module.POOL


@soak.only
def test_memory(tiny, processes):
    (row,) = tiny("memory", CASES=[(4, 2, 4)]).run()
    assert (row["B"], row["n"], row["Q"]) == (4, 2, 4)
    assert 100 < row["peak_mb"] < 5000  # torch alone takes over 100 MB


@soak.only
def test_scaling(tiny, processes, tmp_path):
    module = tiny("scaling", SHORT_RUN=(*tiny("scaling").SHORT_RUN, "plots=false"))
    for kind, write in (("table", module.write_table), ("libsvm", module.write_libsvm)):
        write(tmp_path / kind, 40)
        assert module.reader_cost(kind, tmp_path / kind, tmp_path / kind).peak_mb < 50  # no imports
    assert module.short_run(tmp_path / "table", ["dataset=table", "dataset.label=y"]).peak_mb > 100
    rows = module.compared("job", {10: processes.Cost(2, 50), 100: processes.Cost(19, 100)})
    assert [(row["time_ratio"], row["memory_ratio"]) for row in rows] == [(1, 1), (9.5, 2)]


@soak.only
def test_readers(tiny):
    module = tiny("readers", ROWS=60, WORKBOOK_ROWS=60)
    rows = module.run()
    assert [row["file"] for row in rows] == list(module.WRITERS)
    assert all(row["seconds_at_ten_times"] > 0 for row in rows)


@soak.only
def test_leakage(tiny, tmp_path):
    module = tiny("leakage", IMAGES=4, BATCH_SIZE=2, CAFE_EPOCHS=1)
    table = pd.DataFrame(module.run())
    assert set(table["inversion"]) == {"solve", "cafe"}
    module.draw(table, tmp_path / "leakage.png")
    assert (tmp_path / "leakage.png").read_bytes().startswith(b"\x89PNG")


@soak.only
def test_fourier(tiny, processes):
    job = "study=leakage images=4 batch_size=4 inversion=cafe rounds=1 plots=false"
    (row,) = tiny("fourier", JOBS=[job]).run()
    tuned = row["tuned_seconds"]
    plain = row["plain_seconds"]
    assert tuned == pytest.approx((1 - row["saved"]) * plain, abs=0.1 * (1 + tuned / plain))


def test_leakage_table():
    record = leakage_table.read_record(Path(__file__).parent / "release/0.1.0/leakage")
    assert leakage_table.row(record)["psnr"] == round(record.metrics["psnr"], 4)
    record.metrics["psnr"] = None  # as ε is in a run without per-sample clipping
    assert "psnr" not in leakage_table.row(record)


@soak.only
def test_inference(tiny, processes):
    (row,) = tiny("inference", CASES=[(2, "labels")]).run()
    assert row["training_rows"] == 2 * 1078
    assert set(row) == set(pd.read_csv(REFERENCE / "inference.csv"))


def test_membership(tiny):
    metrics = [name for name in tiny("membership").METRICS if name != "test_auc"]  # of two classes
    row = tiny("membership", METRICS=metrics).measure("none", 0)
    assert row["leak_tpr_low"] <= row["leak_tpr"] <= row["leak_tpr_high"]
    assert {*row, "test_auc"} == set(pd.read_csv(REFERENCE / "membership.csv"))


def test_votes(tiny):
    row = tiny("votes").measure("separate_vote", 0)
    assert row["right_and_proved_for_any_party"] <= row["accuracy"] == row["answered_accuracy"]
    assert set(row) == set(pd.read_csv(REFERENCE / "votes.csv"))


@soak.only
def test_backdoor(tiny):
    small = "dataset.clients=2 model.batch_size=500 rate=0.05 steps=1"
    tasks = {"fashion_mnist": small, "credit": small}
    benchmark = tiny("backdoor", TASKS=tasks, SEEDS=[0], PARTIES=1, TARGETS=1, HONEST_SEEDS=[0])
    rows = pd.DataFrame(benchmark.run())
    assert rows["part"].tolist() == ["attack"] * 3 + ["honest"] * 2 + ["cost"] * 2
    assert rows["control_success"][:3].between(0, 1).all()


def test_certificates(tiny):
    (row,) = tiny("certificates", BETAS=(0.02,), POOL=6).run()
    assert row["certified_by_crown"] <= row["certified"] <= row["robust"] <= row["accuracy"]
    assert row["certified"] >= row["accuracy"] / 2  # so small a bound leaves most decisions alone


def test_graphs(tiny):
    module = tiny("graphs", POOL=6, EPOCHS=1, ATTACKS=("white_box",))
    rows = tiny("graphs", TOPS={"wide_1024": module.Residual}).run()
    assert [row["top"] for row in rows] == ["sum", "wide_1024", "wide_1024_unlimited"]
    assert all(0 < row["proved"] <= row["withstand"] <= row["right"] for row in rows)
    assert rows[1]["proved"] == rows[2]["proved"]


def test_audit(tiny, tmp_path, monkeypatch):
    """Two made-up checkouts note how they were run."""
    steps = Steps(None)
    with contextlib.redirect_stderr(io.StringIO()) as told:
        steps.say("Broken: shop, sending anything.")
    for name in ("ours", "theirs"):
        package = tmp_path / name / "vfl_repro"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "__main__.py").write_text(
            "import os, sys\n"
            "assert not os.listdir(os.environ['VFL_REPRO_HOME'])\n"
            "assert 'OMP_NUM_THREADS' not in os.environ\n"
            "print(*sys.argv[1:], file=open(__file__ + '.log', 'a'))\n"
            "import time; time.sleep(0.1)\n"
        )
    monkeypatch.setenv("VFL_REPRO_AGAINST", str(tmp_path / "theirs"))
    audit = tiny("audit", TASKS={"digits": "seed=1"}, RECORDS=tmp_path, ROOT=tmp_path / "ours")
    four, whole = audit.run()
    assert audit.FINDING.match(told.getvalue())
    assert four["speedup"] == round(four["other_seconds"] / four["seconds"], 2)
    assert "speedup" not in whole
    ours, theirs = (log.read_text().splitlines() for log in sorted(tmp_path.rglob("*.log")))
    assert [audit.FOUR_CHECKS in line for line in [*ours, *theirs]] == [True, False, True]


def test_trees(tiny):
    sizes = {"TREES": 2, "TRAINING_ROWS": 200, "TEST_ROWS": 12, "QUERIES": 4}
    for row in tiny("trees", COALITIONS=[["bills", "payments"]], **sizes).run():
        assert row["replayed"] == row["flipped"] >= row["flipped_by_square"]
        assert row["undecided"] == row["proofs_broken"] == 0


def test_tree_fixes(tiny, composed, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["bank", "shop"])
    table.assign(y=table.sum(axis=1) > 0).to_csv(tmp_path / "table.csv", index=False)
    data = ["dataset=table", f"dataset.path='{tmp_path / 'table.csv'}'", "dataset.label=y"]
    config, choices = composed([*data, "dataset.clients=2", "model=trees", "model.trees=3"])
    subject = Job(config, tmp_path, choices).subject()
    plain, fixed = tiny("tree_fixes", TASKS={"shop": ("", [1])}, credit=lambda _: subject).run()
    assert plain["robust"] < fixed["robust"] <= fixed["accuracy"]
    assert plain["low"] <= plain["leak_auc"] <= plain["high"]


def test_ranking(tiny, monkeypatch):
    monkeypatch.setattr("vfl_repro.evasion.worst_case.WHITE_BOX_STEPS", 3)
    (row,) = tiny("ranking", SEEDS=[0], ROWS=600, WEIGHTS={"planted": 5.0}).run()
    assert (row["planted_first"], row["trusted_named"]) == (1, 0)


@soak.only
def test_cuda(tiny):
    jobs = {"digits": ("rounds=1 pool=4 threat.queries=22", "clean_accuracy")}
    rows = tiny("cuda", JOBS=jobs).run()
    accuracy = common.record(jobs["digits"][0]).metrics["clean_accuracy"]
    assert "CPU" in rows[0]["device"]
    assert [row["value"] for row in rows] == pytest.approx([accuracy] * len(rows), abs=0.02)
