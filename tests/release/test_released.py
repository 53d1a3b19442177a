"""What each release promised: its names, its keys, its examples and the files that it wrote.

The folder `0.1.0` was written by the first release, and `279bccc` by the second, which bore the
same version number. Never edit or regenerate them.
"""

import inspect
import json
import shutil
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hydra.utils import get_object

from vfl_repro import load_model, read_record, replay
from vfl_repro.analysis.figures.measures import caveats
from vfl_repro.analysis.grouping import group_runs
from vfl_repro.analysis.report import run_report
from vfl_repro.records.upgrade import CONFIG_VERSION, upgrade_config
from vfl_repro.studies.configs import CONF, compose
from vfl_repro.studies.runner import reasons_to_redo, run_job
from vfl_repro.support.keys import flatten

HERE = Path(__file__).parent
FIRST = HERE / "0.1.0"
SECOND = HERE / "279bccc"
RECORDS = sorted(path.parent.relative_to(HERE).as_posix() for path in HERE.glob("*/*/summary.json"))
# The records of the command. Those of the Python calls name no data, and so cannot be rerun.
RERUN = [name for name in RECORDS if "call_" not in name and "own_model" not in name]
HEADLINES = {"asr", "cell_accuracy", "clean_accuracy", "epsilon", "leak_auc", "psnr", "regret"}
# What CHANGELOG.md lists as gone or changed.
DROPPED = ("vfl_repro.leakage.checkpoint.", "vfl_repro.models.federation.")
NEW_DEFAULTS = {"clip=True": "clip=None"}
SIGNATURES = {
    f"{release.name}/{name}": [NEW_DEFAULTS.get(argument, argument) for argument in arguments]
    for release in (FIRST, SECOND)
    for name, arguments in json.loads((release / "signatures.json").read_text()).items()
    if not name.startswith(DROPPED)
}


def spelt(parameter):
    if parameter.default is parameter.empty:
        return parameter.name
    return f"{parameter.name}={'...' if callable(parameter.default) else repr(parameter.default)}"


def stored_config(folder):
    return yaml.safe_load((folder / "config.yaml").read_text()) | {"plots": False}


def rerun(folder, output):
    return run_job(stored_config(folder), output, read_record(folder).choices, [])


@pytest.fixture
def beside_the_data(monkeypatch):
    """The second release's configs name their table and their weights by relative paths."""
    monkeypatch.chdir(SECOND)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_name_keeps_its_arguments_in_order_with_their_defaults(name):
    """What `**keywords` took may become named keywords. The test of the options' keys has them."""
    found = get_object(name.partition("/")[2])
    released = SIGNATURES[name]
    assert callable(found)
    if not released:
        return
    now = [
        spelt(parameter)
        for parameter in inspect.signature(found).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    # An argument that was required may have got a default.
    required = {argument for argument in released if "=" not in argument}
    now = [bare if (bare := new.partition("=")[0]) in required else new for new in now]
    positional = list(takewhile(lambda argument: not argument.startswith("*"), released))
    named = {argument for argument in released if not argument.startswith("*")}
    assert now[: len(positional)] == positional
    assert named <= set(now)
    assert all("=" in added for added in set(now) - named)


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=["first", "second"])
def test_every_option_keeps_its_keys(release):
    for option, keys in json.loads((release / "config_keys.json").read_text()).items():
        now = flatten(yaml.safe_load((CONF / f"{option}.yaml").read_text()) or {})
        assert set(keys) <= set(now), option


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_opens_whole_and_reports(name):
    record = read_record(HERE / name)
    summary = json.loads((HERE / name / "summary.json").read_text())
    assert record.metrics == summary["metrics"]
    assert record.notes == summary["notes"]
    assert list(record.tables) == summary["tables"]
    assert list(record.images) == summary["images"]
    assert len(record.rounds) == len((HERE / name / "rounds.csv").read_text().splitlines()[1:])
    assert "</html>" in run_report(record, name.startswith(FIRST.name))


@pytest.mark.parametrize("name", RECORDS)
def test_every_class_that_a_record_names_can_be_imported(name):
    for key, target in flatten(read_record(HERE / name).config).items():
        if key.endswith("_target_"):
            assert get_object(target).__name__ == target.rpartition(".")[2]


@pytest.mark.parametrize("name", RERUN)
def test_a_config_reruns_to_the_same_numbers(name, tmp_path, beside_the_data):
    """Nearly the same: training rounds differently on another machine."""
    before = read_record(HERE / name)
    now = rerun(HERE / name, tmp_path)
    compared = [metric for metric in HEADLINES if before.metrics.get(metric) is not None]
    if "epsilon" in compared:  # its noise could be found from the seed, and is now another
        compared = ["epsilon"]
    assert compared
    for metric in compared:
        assert now.metrics[metric] == pytest.approx(before.metrics[metric], rel=0.02, abs=0.02)
    new_tasks = 1 if now.study == "audit" else 0  # it now measures the partners' worth too
    assert len(now.rounds) == len(before.rounds) + new_tasks
    assert len(group_runs([before, now])) == 1


def test_a_config_with_stored_weights_reruns_to_the_same_rounds(tmp_path, beside_the_data):
    config = upgrade_config(stored_config(SECOND / "own_model"), ["threat.clip=true"])
    run_job(config, tmp_path, {}, [])
    before = read_record(SECOND / "own_model")
    now = read_record(tmp_path)
    pd.testing.assert_frame_equal(now.rounds, before.rounds)
    pd.testing.assert_frame_equal(now.tables["samples"], before.tables["samples"])


def test_the_command_reruns_a_stored_config(cli, tmp_path):
    cli("--config-path", FIRST / "simulation", "hydra.run.dir=run", "plots=false")
    now = read_record(tmp_path / "run")
    assert now.config["config_version"] == compose([])[0]["config_version"] == CONFIG_VERSION
    pd.testing.assert_frame_equal(now.rounds, read_record(FIRST / "simulation").rounds)


def test_an_old_config_of_a_user_s_model_reruns_without_the_clip(tmp_path, beside_the_data, caplog):
    before = read_record(SECOND / "own_model")
    now = rerun(SECOND / "own_model", tmp_path)
    assert before.config["threat"]["clip"] is True  # its numbers did assume one
    assert now.config["threat"]["clip"] is None
    assert now.metrics["clean_accuracy"] == before.metrics["clean_accuracy"]
    assert "threat.clip=true" in caplog.text
    assert upgrade_config(before.config)["threat"]["clip"] is None


def test_a_clip_that_a_user_states_today_stands():
    old = stored_config(SECOND / "own_model")
    assert upgrade_config(old, ["threat.clip=true"])["threat"]["clip"] is True
    assert upgrade_config(old | {"config_version": CONFIG_VERSION})["threat"]["clip"] is True


def test_an_old_config_of_all_label_attacks_gains_the_later_ones_and_a_picked_list_does_not():
    today = compose(["study=inference"])[0]["label_attack"]
    former = {name: attack for name, attack in today.items() if name not in ("pursuit", "mixture")}
    picked = stored_config(SECOND / "inference")
    assert upgrade_config(picked | {"label_attack": former})["label_attack"] == today
    assert list(upgrade_config(picked)["label_attack"]) == ["norm", "direction"]


def test_an_export_loads_and_its_evidence_replays():
    model = load_model(SECOND / "evasion")
    replayed = replay(SECOND / "evasion", model.bottoms, model.top)
    samples = read_record(SECOND / "evasion").tables["samples"]
    broken = samples[samples["outcome"] == "broken"]
    assert replayed["sample"].tolist() == broken["sample"].tolist()
    assert replayed["flipped"].tolist() == [True] * 10


def test_old_notes_get_their_kinds_and_captions():
    assert "Sample: rounds draw from a pool of 12 samples." in caveats(
        read_record(SECOND / "evasion")
    )
    (terms,) = [note for note in read_record(SECOND / "leakage").notes if note.values]
    assert "over the 1 batches that hold it at most. " in terms
    assert "over the batches that hold it. " in terms.values["caption"]


def test_a_figure_of_the_first_format_redraws(run, tmp_path):
    run("study=paper", "figure=ets_table1", f"redraw='{FIRST / 'figures'}'", folder=tmp_path)
    stored = pd.read_csv(FIRST / "figures" / "ets_table1" / "data.csv")
    means = stored.groupby(["panel", "series"], sort=False)["value"].mean()
    plotted = pd.read_csv(tmp_path / "ets_table1" / "plotted.csv")
    np.testing.assert_allclose(plotted["mean"], means, atol=1e-5)
    assert pd.read_csv(tmp_path / "ets_table1" / "data.csv")[stored.columns].equals(stored)
    assert (tmp_path / "ets_table1" / "ets_table1.png").read_bytes().startswith(b"\x89PNG")


def test_a_figure_of_the_second_format_redraws_the_same(run, tmp_path):
    run("study=paper", "figure=ets_table1", f"redraw='{SECOND / 'figures'}'", folder=tmp_path)

    def stored_and_redrawn(file):
        stored = (SECOND / "figures" / "ets_table1" / file).read_text()
        renamed = stored.replace("handwritten.mat", "UCI Multiple Features")
        return renamed, (tmp_path / "ets_table1" / file).read_text()

    stored, redrawn = stored_and_redrawn("plotted.csv")
    assert redrawn == stored
    stored, redrawn = stored_and_redrawn("ets_table1.txt")
    assert redrawn.partition("Reduced: ")[2] == stored.partition("Reduced: ")[2] != ""
    # Its three replicates keep their effects, but are too few for a verdict.
    stored, redrawn = stored_and_redrawn("claims.csv")
    assert redrawn == stored.replace("holds", "not tested").replace("inconclusive", "not tested")


def test_a_released_cache_is_computed_again_with_one_message(tmp_path, empty_home, caplog):
    shutil.copytree(FIRST / "home", empty_home)
    rerun(FIRST / "evasion", tmp_path)
    assert caplog.text.count("is from an older release") == 1
    assert len(list(empty_home.glob("weights/*.safetensors"))) == 2


def test_a_released_job_is_redone_with_a_reason(beside_the_data):
    reasons = reasons_to_redo(stored_config(FIRST / "simulation"), FIRST / "simulation")
    assert "did not record" in reasons[0]
    reasons = reasons_to_redo(stored_config(SECOND / "inference"), SECOND / "inference")
    assert "the code of vfl-repro changed" in reasons
