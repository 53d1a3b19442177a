import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import soak
from tests.commands import command

ROOT = Path(__file__).resolve().parents[2]
HEAVY = {"torch", "pytorch_lightning", "wandb"}
SIMULATION = ["study=simulation", "rounds=40", "logger=none", "plots=false"]


def imported(fresh_cli, *arguments):
    result = fresh_cli(*arguments, check=False, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    return result, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_lists_examples_and_options_without_heavy_imports(fresh_cli):
    result, modules = imported(fresh_cli, "--help")
    assert all(word in result.stdout for word in ("Examples", "linear_ts", "corner", "threat.beta"))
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
def test_a_mistake_gives_one_message_and_no_traceback(tmp_path, argument, message):
    result = command(argument, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert result.stderr.count("Error") == 1
    assert message in result.stderr
    assert not list(tmp_path.rglob("summary.json"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("warmup=5", "warmup is not a setting of study=evasion. Did you mean 'bandit.warmup'?"),
        ("+warmup=5", "Did you mean 'bandit.warmup'?"),
        ("bandit.warmpu=5 --cfg job", "of bandit=ets. Did you mean 'bandit.warmup'?"),
        ("threat={betta:1}", "Did you mean 'threat.beta'?"),
        ("bandid=ts", "Did you mean 'bandit'?"),
        # dataset.warmup exists, and Thompson sampling would ignore it.
        ("bandit=ts warmup=5", "study=evasion. bandit=ets has bandit.warmup."),
        ("study=simulation attack=nes", "study=evasion has attack."),
        ("-m bandit=ts,ucb bandit.warmup=5,6", "bandit=ets has bandit.warmup."),
        ("-m hydra.sweep.dirr=x", "Did you mean 'hydra.sweep.dir'"),
    ],
)
def test_a_misplaced_key_is_told_its_place_and_never_to_add_itself(tmp_path, arguments, message):
    result = command(*arguments.split(), cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert message in result.stderr
    assert "+" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_an_argument_of_a_user_s_class_may_be_added(tmp_path):
    own = "model=own", "model.network._target_=mine.Net"
    result = command(*own, "model.network.depth=3", cwd=tmp_path, check=False)
    assert "write +model.network.depth=VALUE" in result.stderr


def test_an_added_key_is_warned_of_unless_something_reads_it(tmp_path, caplog):
    added = "+note=first", "+warmup=5", "bandit.warmup=${warmup}"
    command(*added, "--cfg", "job", cwd=tmp_path)
    assert caplog.messages == ["Nothing reads +note."]


def test_the_stored_config_reruns_the_run(tmp_path):
    command(*SIMULATION, "seed=4", "bandit=ucb", "hydra.run.dir=first", cwd=tmp_path)
    command("--config-path", tmp_path / "first", "hydra.run.dir=second", cwd=tmp_path)
    first, second = ((tmp_path / name / "rounds.csv").read_text() for name in ("first", "second"))
    assert first == second


def test_a_config_from_before_a_key_is_told_to_add_it(tmp_path):
    stored = "--config-path", ROOT / "tests/release/0.1.0/simulation", "hydra.run.dir=run"
    refused = command(*stored, "objective=regret", cwd=tmp_path, check=False)
    assert "Write +objective=VALUE" in refused.stderr
    command(*stored, "+objective=regret", "plots=false", cwd=tmp_path)
    assert (tmp_path / "run/summary.json").exists()


def test_the_version_is_ours(tmp_path):
    expected = f"vfl-repro {importlib.metadata.version('vfl_repro')}\n"
    assert command("--version", cwd=tmp_path).stdout == expected


@pytest.mark.parametrize(
    ("line", "completed"),
    [
        ("bandit=u", "bandit=ucb"),
        ("-m study=simulation bandit.war", "bandit.warmup="),
        ("--config-dir my_conf bandit=m", "bandit=mine"),
    ],
)
def test_tab_completion(line, completed, tmp_path, monkeypatch):
    (tmp_path / "my_conf/bandit").mkdir(parents=True)
    (tmp_path / "my_conf/bandit/mine.yaml").write_text("_target_: mine.Bandit")
    monkeypatch.setenv("COMP_LINE", f"vfl-repro {line}")
    assert command("-sc", "query=bash", cwd=tmp_path).stdout.split() == [completed]


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    "source",
    [
        pytest.param(str(ROOT), id="wheel"),
        pytest.param(f"git+{ROOT.as_uri()}", id="git", marks=soak.only),
    ],
)
def test_the_installed_command_runs_outside_the_checkout(source, tmp_path):
    def call(*words, **options):
        result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, **options)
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
