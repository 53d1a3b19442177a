import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
HEAVY = {"torch", "pytorch_lightning", "wandb"}
SIMULATION = ["study=simulation", "rounds=40", "logger=none", "plots=false"]


def imported(cli, *arguments):
    result = cli(*arguments, check=False, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    return result, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_lists_examples_and_options_without_heavy_imports(cli):
    result, modules = imported(cli, "--help")
    assert all(word in result.stdout for word in ("Examples", "linear_ts", "corner", "ets_fig6"))
    assert "hydra" in modules
    assert not modules & HEAVY


@pytest.mark.parametrize("arguments", [SIMULATION, ["threat.corrupt=9"]])
def test_simulations_and_plain_mistakes_need_no_heavy_import(cli, arguments):
    _, modules = imported(cli, *arguments)
    assert "pandas" in modules
    assert not modules & HEAVY


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("threat.beta=-1", "Use a number of at least 0"),
        ("bandit=etz", "Did you mean 'ets'?"),
        ("nonsense=1", "nonsense is not a setting"),
        ("rounds=[1", "Cannot read the argument"),
        ("seed=0,1", "--multirun"),
    ],
)
def test_a_mistake_gives_one_message_and_no_traceback(cli, tmp_path, argument, message):
    result = cli(argument, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert result.stderr.count("Error") == 1
    assert message in result.stderr
    assert not list(tmp_path.rglob("summary.json"))


def test_the_stored_config_reruns_the_run(cli, tmp_path):
    cli(*SIMULATION, "seed=4", "bandit=ucb", "hydra.run.dir=first")
    cli("--config-path", tmp_path / "first", "hydra.run.dir=second")
    first, second = ((tmp_path / name / "rounds.csv").read_text() for name in ("first", "second"))
    assert first == second


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("source", [str(ROOT), f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_the_installed_command_runs_outside_the_checkout(source, tmp_path):
    def call(*command, **options):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    pip = [sys.executable, "-m", "pip"]
    call(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", source)
    call(*pip, "install", "--no-deps", "--no-index", "--target=site", *tmp_path.glob("*.whl"))
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = "from vfl_repro.studies.configs import CONF; print(CONF)"
    assert str(tmp_path) in call(sys.executable, "-c", where, env=installed)
    call(tmp_path / "site/bin/vfl-repro", *SIMULATION, "hydra.run.dir=run", env=installed)
    assert "Cumulative regret" in (tmp_path / "run/report.html").read_text()
