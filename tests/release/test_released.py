"""What release 0.1.0 promised: its names, its keys, its examples and the files that it wrote.

Everything in the folder `0.1.0` was written by that release. Never edit or regenerate it.
"""

import ast
import inspect
import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hydra.utils import get_object

from tests.examples import python_blocks, run_examples
from vfl_repro import read_record
from vfl_repro.analysis.grouping import flatten
from vfl_repro.analysis.report import run_report
from vfl_repro.studies.configs import CONF
from vfl_repro.studies.runner import reasons_to_redo, run_job
from vfl_repro.support import cache

RELEASE = Path(__file__).parent / "0.1.0"
SIGNATURES = json.loads((RELEASE / "signatures.json").read_text())
STUDIES = ("evasion", "simulation", "leakage")
# A key of weights holds the model as torch prints it, which differs between its releases.
SAME_TORCH = (
    read_record(RELEASE / "evasion")
    .versions["torch"]
    .startswith(version("torch").partition("+")[0])
)


def spelt(parameter):
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    if parameter.default is parameter.empty:
        return stars + parameter.name
    return f"{parameter.name}={'...' if callable(parameter.default) else repr(parameter.default)}"


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_name_keeps_its_arguments_in_order_with_their_defaults(name):
    found, released = get_object(name), SIGNATURES[name]
    assert callable(found)
    if released:
        now = [spelt(parameter) for parameter in inspect.signature(found).parameters.values()]
        named = [argument for argument in released if not argument.startswith("*")]
        assert now[: len(named)] == named
        assert set(released) <= set(now)
        assert all("=" in added or added[0] == "*" for added in now[len(named) :])


def test_every_option_keeps_its_keys():
    for option, keys in json.loads((RELEASE / "config_keys.json").read_text()).items():
        now = flatten(yaml.safe_load((CONF / f"{option}.yaml").read_text()))
        assert set(keys) <= set(now), option


@pytest.mark.skipif(sys.platform == "win32", reason="the examples use a POSIX shell")
@pytest.mark.parametrize(("guide", "runs"), [("own-model.md", 2), ("extending.md", 1)])
def test_a_guide_s_examples_run(guide, runs, tmp_path):
    summaries = run_examples(RELEASE / "guides" / guide, tmp_path)
    assert [summary["metrics"]["queries"] > 0 for summary in summaries] == [True] * runs


def test_the_leakage_example_runs(capsys):
    (code,) = python_blocks(RELEASE / "guides" / "leakage.md")
    exec(code, {})
    assert ast.literal_eval(capsys.readouterr().out)["exact_share"] == 1


@pytest.mark.parametrize("study", STUDIES)
def test_a_record_opens_whole(study):
    record = read_record(RELEASE / study)
    summary = json.loads((RELEASE / study / "summary.json").read_text())
    assert record.metrics == summary["metrics"]
    assert (list(record.tables), list(record.images)) == (summary["tables"], summary["images"])
    assert len(record.rounds) == record.config["rounds"]
    assert "<img" in run_report(record)


@pytest.mark.parametrize("study", STUDIES)
def test_a_config_reruns_to_the_same_numbers_without_training(study, cli, tmp_path, empty_home):
    shutil.copytree(RELEASE / "home", empty_home, ignore=shutil.ignore_patterns("checkpoints"))
    cli("--config-path", RELEASE / study, "hydra.run.dir=run")
    before, now = read_record(RELEASE / study), read_record(tmp_path / "run")
    # Another machine rounds differently, and can move a sample's count by a step.
    exact = before.rounds.columns.drop("queries", errors="ignore")
    pd.testing.assert_frame_equal(now.rounds[exact], before.rounds[exact], rtol=1e-4)
    for name in {"clean_accuracy", "asr", "regret", "test_accuracy"} & before.metrics.keys():
        assert now.metrics[name] == pytest.approx(before.metrics[name])
    for kind in ("weights", "leakage_models") if SAME_TORCH else ():
        stored = {path.read_bytes() for path in empty_home.glob(f"{kind}/*.safetensors")}
        assert stored == {path.read_bytes() for path in RELEASE.glob(f"home/{kind}/*")}
        assert len(list(empty_home.glob(f"{kind}/*.safetensors"))) == 1


def test_a_figure_redraws(run, tmp_path):
    run("study=paper", "figure=ets_table1", f"redraw='{RELEASE / 'figures'}'", folder=tmp_path)
    stored = pd.read_csv(RELEASE / "figures" / "ets_table1" / "data.csv")
    assert len(pd.read_csv(tmp_path / "ets_table1" / "plotted.csv")) > 0
    assert pd.read_csv(tmp_path / "ets_table1" / "data.csv")[stored.columns].equals(stored)
    assert (tmp_path / "ets_table1" / "ets_table1.png").stat().st_size > 0


def rerun(study, folder):
    return run_job(read_record(RELEASE / study).config, folder, {}, [])


@pytest.mark.parametrize(("study", "kind"), [("evasion", "weights"), ("leakage", "leakage_models")])
def test_training_still_gives_the_released_weights(study, kind, tmp_path, empty_home):
    """If this has to change, stop adopting that release's entries in `cache.built_in_key`."""
    rerun(study, tmp_path)
    (now,), (before,) = (
        home.glob(f"{kind}/*.safetensors") for home in (empty_home, RELEASE / "home")
    )
    now, before = cache.load_arrays(now), cache.load_arrays(before)
    assert now.keys() == before.keys()
    # Adam blows rounding up where batch norm makes a gradient zero, so leave such weights out.
    close = [np.isclose(now[name], before[name], atol=2e-3).ravel() for name in before]
    assert np.concatenate(close).mean() > 0.95


@pytest.mark.skipif(not SAME_TORCH, reason="the weights were stored with another torch")
def test_released_weights_serve_until_our_training_code_changes(tmp_path, empty_home, monkeypatch):
    shutil.copytree(RELEASE / "home", empty_home)
    monkeypatch.setattr("vfl_repro.federation.trained._Epochs.fit", lambda *_: 1 / 0)
    assert rerun("evasion", tmp_path).metrics["clean_accuracy"] > 0.7
    monkeypatch.setattr("vfl_repro.federation.trained.code_identity", lambda _: "edited")
    with pytest.raises(ZeroDivisionError):
        rerun("evasion", tmp_path)


def test_a_released_checkpoint_continues(tmp_path, empty_home, monkeypatch, caplog):
    shutil.copytree(RELEASE / "home", empty_home)
    before = read_record(RELEASE / "leakage")
    monkeypatch.setattr("vfl_repro.studies.leakage.package_versions", lambda: before.versions)
    now = rerun("leakage", tmp_path)
    assert "after round 3" in caplog.text
    assert now.metrics["psnr"] == pytest.approx(before.metrics["psnr"], abs=0.01)


def test_a_released_record_is_redone_with_a_reason():
    config = read_record(RELEASE / "simulation").config
    assert "did not record" in reasons_to_redo(config, RELEASE / "simulation")[0]
