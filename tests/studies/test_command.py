import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
HEAVY = {"torch", "pytorch_lightning", "wandb"}
SIMULATION = ["study=simulation", "rounds=40", "logger=none", "plots=false"]


def imported(fresh_cli, *arguments):
    result = fresh_cli(*arguments, check=False, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    return result, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_lists_examples_and_options_without_heavy_imports(fresh_cli):
    result, modules = imported(fresh_cli, "--help")
    assert all(word in result.stdout for word in ("Examples", "linear_ts", "corner", "ets_fig6"))
    assert "hydra" in modules
    assert not modules & {*HEAVY, "numpy", "pydantic"}


@pytest.mark.parametrize(("arguments", "status"), [(SIMULATION, 0), (["threat.corrupt=9"], 1)])
def test_simulations_and_plain_mistakes_need_no_heavy_import(fresh_cli, arguments, status):
    result, modules = imported(fresh_cli, *arguments)
    assert result.returncode == status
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

    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    call(
        sys.executable, "-m", "pip", "install", *offline, "--target=site", source
    )  # builds a wheel
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    call(tmp_path / "site/bin/vfl-repro", *SIMULATION, "hydra.run.dir=run", env=installed)
    # Hydra notes where it found conf/.
    assert str(tmp_path / "site") in (tmp_path / "run/.hydra/hydra.yaml").read_text()
    assert "Cumulative regret" in (tmp_path / "run/report.html").read_text()


def test_the_quick_help_is_hydra_s_own(cli):
    assert cli("--help").stdout == cli("--help", "seed=0").stdout
