import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from joblib.externals.loky import get_reusable_executor
from omegaconf import OmegaConf
from scipy import stats

from tests import soak
from tests.commands import command
from tests.processes import COMMAND
from vfl_repro import UserError, read_record
from vfl_repro.analysis.formatting import show
from vfl_repro.cli import _threads_per_job
from vfl_repro.studies.sweeps import job_folder, unfinished_jobs

COMMON = ["-m", "logger=none", "plots=false"]
SIMULATIONS = [*COMMON, "study=simulation", "bandit=ets,ts"]
SWEEP = [*SIMULATIONS, "seed=0,1", "arms=10", "rounds=60"]
# Kills the command in the middle of its second job, which leaves it no time to tidy up.
KILLED = f"""
import os, signal
from vfl_repro.records.declaration import Context
fates = [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: None]
Context.log_rounds = lambda *_: fates.pop()()
{COMMAND}
"""


def rounds_by_job(folder):
    finished = [path.parent for path in folder.rglob("summary.json")]
    return {job.name: (job / "rounds.csv").read_text() for job in finished}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The folder of an unbroken SWEEP, and what it printed."""
    folder = tmp_path_factory.mktemp("whole")
    return folder, command(*SWEEP, "hydra.sweep.dir=.", cwd=folder).stdout


def test_a_sweep_prints_a_line_for_each_job_and_ends_with_its_comparison(whole):
    folder, printed = whole
    lines = printed.splitlines()
    regrets = {"ets": [], "ts": []}
    for line, job in zip(lines, sorted(folder.glob("*/summary.json")), strict=False):
        record = read_record(job.parent)
        bandit = record.choices["bandit"]
        regrets[bandit].append(record.metrics["regret"])
        name = f"[bandit={bandit} seed={record.config['seed']}]"
        assert line.startswith(f"{name} regret {show(regrets[bandit][-1])}")
    (header, ets, ts) = (line for line in lines[4:] if "regret" in line or "[" in line)
    assert "Seeds" in header
    assert f" {show(sum(regrets['ets']) / 2)} [" in ets
    assert f" {show(sum(regrets['ts']) / 2)} [" in ts


def test_a_killed_sweep_resumes_to_the_results_of_an_unbroken_one(whole, forked, tmp_path):
    sweep = [*SWEEP, "hydra.sweep.dir=killed"]
    assert forked(KILLED, *sweep, check=False).returncode == -signal.SIGKILL
    (written,) = tmp_path.glob("killed/*/summary.json")
    before = written.stat().st_mtime_ns
    assert len(unfinished_jobs(tmp_path / "killed")) == 3

    assert command(*sweep, cwd=tmp_path).stdout.count("Already finished") == 1
    assert written.stat().st_mtime_ns == before
    assert len(rounds_by_job(whole[0])) == 4
    assert rounds_by_job(tmp_path / "killed") == rounds_by_job(whole[0])


def test_a_key_that_only_some_options_have_makes_no_needless_job(tmp_path):
    sweep = [*SIMULATIONS, "rounds=30", "bandit.warmup=20,25", "hydra.sweep.dir=."]
    printed = command(*sweep, cwd=tmp_path).stdout
    records = [read_record(path.parent) for path in sorted(tmp_path.glob("*/summary.json"))]
    jobs = [(record.choices["bandit"], record.config["bandit"].get("warmup")) for record in records]
    assert jobs == [("ets", 20), ("ets", 25), ("ts", None)]
    assert "bandit=ts has no bandit.warmup" in printed
    assert printed.count("[bandit=ts]") == 1
    # It is the job that a plain sweep would run, and a report misses no other.
    assert (tmp_path / job_folder(["study=simulation", "bandit=ts", "rounds=30"])).is_dir()
    assert unfinished_jobs(tmp_path) == []


def test_a_preset_sweeps_a_key_that_its_options_have_and_the_default_lacks(tmp_path):
    files = {
        "bandit/first": "_target_: vfl_repro.bandits.FixedArm\narm: 0",
        "bandit/second": "_target_: vfl_repro.bandits.FixedArm\narm: 0",
        "experiment/both": "# @package _global_\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {bandit: 'first,second'}}}",
    }
    for name, text in files.items():
        path = tmp_path / "my_conf" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    job = [*COMMON[1:], "study=simulation", "rounds=5", "bandit.arm=3"]
    command("--config-dir=my_conf", "experiment=both", *job, cwd=tmp_path)
    records = [read_record(path.parent) for path in tmp_path.rglob("summary.json")]
    assert [set(record.rounds["arm"]) for record in records] == [{3}, {3}]


@soak.only
@pytest.mark.parametrize(
    "job",
    [
        ["bandit=ets,ts", "rounds=100", "pool=128", "threat.queries=300", "model.epochs=30"],
        ["study=leakage", "images=8", "batch_size=4", "inversion=cafe", "trained_rounds=40"],
    ],
    ids=["evasion", "leakage"],
)
def test_sweeps_stopped_at_random_moments_end_as_an_unbroken_one(job, cli, tmp_path, monkeypatch):
    def start(name):
        monkeypatch.setenv("VFL_REPRO_HOME", str(tmp_path / f"{name}_home"))
        sweep = [*COMMON, *job, "seed=0,1", "threads=1", f"hydra.sweep.dir={name}"]
        process = subprocess.Popen([sys.executable, "-m", "vfl_repro", *sweep], cwd=tmp_path)
        while not (tmp_path / f"{name}_home").exists():
            time.sleep(0.05)
        return sweep, process

    def results(name):
        records = [
            read_record(path.parent) for path in sorted(tmp_path.glob(f"{name}/*/summary.json"))
        ]
        return [(r.rounds.to_csv(), r.metrics | {"attack_seconds": 0}) for r in records]

    _, whole = start("whole")
    started = time.monotonic()
    assert whole.wait() == 0
    seconds = time.monotonic() - started
    rng = random.Random(0)
    for number in range(5):
        sweep, process = start(number)
        time.sleep(rng.uniform(0, 0.7 * seconds))
        process.send_signal([signal.SIGKILL, signal.SIGTERM][number % 2])
        print("Status after the signal:", process.wait())
        assert process.returncode != 0 or len(results(number)) == len(results("whole"))
        cli(*sweep)
        assert results(number) == results("whole")
        assert not list(tmp_path.glob(f"{number}/*/failed.txt"))


def test_every_launcher_gives_the_same_results(whole, tmp_path):
    """Each worker is a new interpreter, so there is one job, and it needs no torch."""
    job = [*COMMON, "study=simulation", "bandit=ts", "seed=1", "arms=10", "rounds=60"]
    joblib = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"  # with 1, it starts no worker
    command(*job, *joblib, "hydra.sweep.dir=joblib", cwd=tmp_path)
    get_reusable_executor(reuse=True).shutdown()
    submitit = "hydra/launcher=submitit_local", f"hydra.sweep.dir='{tmp_path / 'submitit'}'"
    assert "Seeds" in command(*job, *submitit, cwd=tmp_path).stdout
    (result,) = rounds_by_job(tmp_path / "joblib").items()
    assert result in rounds_by_job(tmp_path / "submitit").items()
    assert result in rounds_by_job(whole[0]).items()


def test_jobs_that_race_for_the_weights_end_as_jobs_in_a_row(cli, tmp_path, empty_home):
    job = [*COMMON, "rounds=4", "pool=32", "threat.queries=43", "model.epochs=3"]

    def launch(seed):
        shared = os.environ | {"VFL_REPRO_HOME": str(tmp_path / "shared")}
        cli(*job, f"seed={seed}", f"hydra.sweep.dir=raced/{seed}", env=shared)

    with ThreadPoolExecutor() as pool:
        list(pool.map(launch, [0, 1]))
    command(*job, "seed=0,1", "hydra.sweep.dir=alone", cwd=tmp_path)
    expected = rounds_by_job(tmp_path / "alone")
    assert len(set(expected.values())) == 2
    assert rounds_by_job(tmp_path / "raced") == expected
    assert len(list(tmp_path.glob("shared/weights/*.safetensors"))) == 1
    assert len(list(empty_home.glob("weights/*.safetensors"))) == 1


def test_parallel_jobs_share_the_cores(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)

    def threads(**launcher):
        return _threads_per_job(OmegaConf.create({"launcher": launcher}))

    assert [threads(n_jobs=2), threads(n_jobs=16), threads(cpus_per_task=3)] == [4, 1, 3]
    assert threads() is None


def test_a_failed_job_is_named_stops_no_other_and_shows_in_the_report(run, tmp_path):
    sweep = [*SIMULATIONS, "rounds=50", "seed=-1,0,1", "hydra.sweep.dir=s"]
    result = command(*sweep, cwd=tmp_path, check=False)
    assert "Seeds" in result.stdout  # the other jobs are still compared
    assert result.returncode == 1
    assert "bandit=ets rounds=50 seed=-1]: seed=-1 is not valid" in result.stderr
    assert "Traceback" not in result.stderr
    assert len(rounds_by_job(tmp_path / "s")) == 4

    next(tmp_path.glob("s/bandit=ts*seed=1*/summary.json")).unlink()
    run("study=report", f"runs={tmp_path / 's'}", folder=tmp_path / "report")
    page = (tmp_path / "report/report.html").read_text()
    assert page.count("is missing") == 3
    assert "bandit=ts is averaged over 1 of 2 seeds" in page
    assert not (tmp_path / "report/summary.json").exists()
    assert (tmp_path / "report/cumulative_regret_by_round.png").read_bytes().startswith(b"\x89PNG")

    numbers = pd.read_csv(tmp_path / "report/simulation_comparison.csv")
    (row,) = numbers.query("group == 'bandit=ets' and metric == 'regret'").itertuples()
    folders = tmp_path.glob("s/bandit=ets*seed=[01]*")
    regrets = [read_record(folder).metrics["regret"] for folder in folders]
    low, high = stats.ttest_1samp(regrets, 0).confidence_interval()
    assert (row.low, row.mean, row.high) == pytest.approx((max(low, 0), sum(regrets) / 2, high))


def test_a_report_on_nothing_says_so(run, tmp_path):
    with pytest.raises(UserError, match="no finished run"):
        run("study=report", f"runs={tmp_path}")


@given(st.lists(st.text(max_size=200), max_size=4))
def test_a_jobs_folder_is_one_short_name_whatever_the_overrides(values):
    overrides = [f"key{number}={value}" for number, value in enumerate(values)]
    name = job_folder(overrides)
    plumbing = ["logger=none", "logger.tags=[a]", "logger.group=b", "objective=regret"]
    assert name == job_folder([*reversed(overrides), *plumbing]) != job_folder([*overrides, "a=1"])
    assert len(name) < 100
    assert not set(name) & set("/\\ $;'\"")
