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
from omegaconf import OmegaConf
from scipy import stats

from vfl_repro import UserError, read_record
from vfl_repro.cli import _threads_per_job
from vfl_repro.studies.sweeps import job_folder

COMMON = ["-m", "logger=none", "plots=false"]
SIMULATIONS = [*COMMON, "study=simulation", "bandit=ets,ts"]


def rounds_by_job(folder):
    finished = [path.parent for path in folder.rglob("summary.json")]
    return {job.name: (job / "rounds.csv").read_text() for job in finished}


def test_a_killed_sweep_resumes_to_the_results_of_an_unbroken_one(cli, tmp_path):
    sweep = [*SIMULATIONS, "seed=0,1", "rounds=1000"]
    cli(*sweep, "hydra.sweep.dir=whole")
    command = [sys.executable, "-m", "vfl_repro", *sweep, "hydra.sweep.dir=killed"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob("killed/*/summary.json")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("killed/*/summary.json")}

    result = cli(*sweep, "hydra.sweep.dir=killed")
    assert result.stdout.count("Already finished") == len(written) > 0
    assert all(path.stat().st_mtime_ns == before for path, before in written.items())
    assert len(rounds_by_job(tmp_path / "whole")) == 4
    assert rounds_by_job(tmp_path / "killed") == rounds_by_job(tmp_path / "whole")


@pytest.mark.skipif(
    "VFL_REPRO_SOAK" not in os.environ, reason="takes minutes: set VFL_REPRO_SOAK=1"
)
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


def test_every_launcher_gives_the_same_results(cli, fresh_cli, tmp_path):
    """Each worker of a launcher is a new interpreter that imports torch, so each gets one job."""
    job = [*COMMON, "rounds=10", "pool=48", "threat.queries=64", "model.epochs=3"]

    def launch(command, launcher, seeds, home):
        folder = tmp_path / f"{launcher}_{seeds}"
        sweep = [f"seed={seeds}", f"hydra/launcher={launcher}", f"hydra.sweep.dir='{folder}'"]
        command(*job, *sweep, env=os.environ | {"VFL_REPRO_HOME": str(tmp_path / home)})
        assert len(list(tmp_path.glob(f"{home}/weights/*.safetensors"))) == 1
        return rounds_by_job(folder)

    expected = launch(cli, "basic", "0,1", home="alone")
    assert len(set(expected.values())) == 2
    # At the same time and with one empty cache, so that they race for the weights.
    with ThreadPoolExecutor() as pool:
        joblib = pool.submit(launch, fresh_cli, "joblib", "0", home="shared")
        submitit = pool.submit(launch, cli, "submitit_local", "1", home="shared")
    assert joblib.result() | submitit.result() == expected


def test_parallel_jobs_share_the_cores(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)

    def threads(**launcher):
        return _threads_per_job(OmegaConf.create({"launcher": launcher}))

    assert [threads(n_jobs=2), threads(n_jobs=16), threads(cpus_per_task=3)] == [4, 1, 3]
    assert threads() is None


def test_a_failed_job_is_named_stops_no_other_and_shows_in_the_report(cli, run, tmp_path):
    result = cli(*SIMULATIONS, "rounds=50", "seed=-1,0,1", "hydra.sweep.dir=s", check=False)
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
    assert (row.low, row.mean, row.high) == pytest.approx((low, sum(regrets) / 2, high))


def test_a_report_on_nothing_says_so(run, tmp_path):
    with pytest.raises(UserError, match="no finished run"):
        run("study=report", f"runs={tmp_path}")


@given(st.lists(st.text(max_size=200), max_size=4))
def test_a_jobs_folder_is_one_short_name_whatever_the_overrides(values):
    overrides = [f"key{number}={value}" for number, value in enumerate(values)]
    name = job_folder(overrides)
    assert (
        name == job_folder([*reversed(overrides), "logger=none"]) != job_folder([*overrides, "a=1"])
    )
    assert len(name) < 100
    assert not set(name) & set("/\\ $;'\"")
