import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock, call

import pytest
import wandb
from wandb.proto import wandb_internal_pb2

from tests.commands import command
from vfl_repro import UserError, read_record
from vfl_repro.records.declaration import Dashboard, built_in_studies
from vfl_repro.records.tracking import Tracker, WandbTracker, run_name, setting_name
from vfl_repro.studies.runner import run_job

SMALL = ["model.epochs=2", "dataset.clients=4"]
RUNS = {
    "evasion": ["rounds=6", "pool=16", "threat.queries=43", "measure_arms=true", *SMALL],
    "simulation": ["rounds=6"],
    "leakage": ["images=8", "batch_size=4", "rounds=6", "inversion=cafe", "model.channels=[4,4]"],
}


def dashboards():
    declared = {name: study.dashboard() for name, study in built_in_studies().items()}
    return {name: board for name, board in declared.items() if board}


def leet(*arguments):
    command = [sys.executable, "-m", "wandb", "leet", *map(str, arguments)]
    quiet = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return json.loads(subprocess.run(command, capture_output=True, check=True, env=quiet).stdout)


def run_record(folder):
    """How an offline run describes itself, which `wandb leet` shows only in part."""
    (log,) = folder.glob("*.wandb")
    content = log.read_bytes()
    start = 7  # the file's header. Each record's holds a checksum, its length and its type
    while True:
        length = int.from_bytes(content[start + 4 : start + 6], "little")
        record = wandb_internal_pb2.Record.FromString(content[start + 7 : start + 7 + length])
        if record.HasField("run"):
            return record.run
        start += 7 + length


@pytest.mark.parametrize("study", RUNS)
@pytest.mark.usefixtures("brief_attacks")
def test_an_offline_run_agrees_with_the_record_and_feeds_its_dashboard(study, run, tmp_path):
    record = run(f"study={study}", *RUNS[study], "logger=wandb", "plots=false", folder=tmp_path)
    (offline,) = (tmp_path / "wandb").glob("offline-run-*")
    logged, board = leet("summary", offline), built_in_studies()[study].dashboard()
    for panels in (board.curves, board.results, board.images):
        for key in (key for keys in panels.values() for key in keys):
            is_logged = any(name == key or name.startswith(f"{key}.") for name in logged["summary"])
            assert is_logged != key.endswith("cell_accuracy")  # which only a table has
    for name, value in record.metrics.items():
        if isinstance(value, int | float):
            assert logged["summary"][f"result/{name}"] == pytest.approx(value)
    assert logged["config"]["study"] == study

    column = next(iter(board.curves.values()))[0]
    rows = leet("history", "--keys", column, offline)["rows"]
    assert [row["round"] for row in rows] == record.rounds["round"].tolist()
    assert [row[column] for row in rows] == pytest.approx(record.rounds[column].tolist())


def test_an_offline_sweep_groups_as_its_dashboard_expects(run, tmp_path):
    sweep = ["-m", "study=simulation", "rounds=6", "plots=false", "hydra.sweep.dir=first"]
    command(*sweep, "bandit=ets,ts", "seed=0,1", "logger.tags=[draft,2]", cwd=tmp_path)
    # A later seed, in a sweep that varies nothing, and with a group of the user's.
    command(*sweep, "seed=2", "bandit=ts", "logger.group=mine", cwd=tmp_path)
    run("study=dashboard", "save=false", folder=tmp_path)
    spec = json.loads((tmp_path / "simulation.json").read_text())["spec"]["section"]
    (grouping,) = spec["runSets"][0]["grouping"]
    assert grouping["section"] == "config"
    key = grouping["name"].removesuffix(".value")
    for section in spec["panelBankConfig"]["sections"]:
        for panel in section["panels"]:
            assert (panel["config"]["groupAgg"], panel["config"]["groupArea"]) == ("mean", "stderr")

    groups = {}
    for folder in sorted(tmp_path.glob("first/*/wandb/offline-run-*")):
        about = run_record(folder)
        config = {item.key: json.loads(item.value_json) for item in about.config.update}
        groups.setdefault(config[key], []).append((config["bandit"], config["seed"]))
        is_later = config["seed"] == 2
        assert about.run_group == ("mine" if is_later else config[key])
        assert list(about.tags) == ([] if is_later else ["draft", "2"])
        assert (config["study"], config["sweep"], config["bandit/scale"]) == (
            "simulation",
            "first",
            1,
        )
    assert list(groups.values()) == [[("ets", 0), ("ets", 1)], [("ts", 0), ("ts", 1), ("ts", 2)]]


def test_settings_that_are_spelt_alike_are_not_averaged(composed, tmp_path, monkeypatch):
    """As when an option's file was edited between two sweeps."""
    groups = []
    monkeypatch.setattr(Tracker, "attach", lambda *_, name, group: groups.append(group))
    for scale in (1.0, 2.0):
        config, choices = composed(["study=simulation", "rounds=2", "logger=none", "plots=false"])
        config["bandit"]["scale"] = scale
        run_job(config, tmp_path, choices, [])
    assert len(set(groups)) == 2
    assert (
        setting_name(["seed=1", "rounds=9", "bandit=ts"], "abcdefg")
        == "bandit=ts rounds=9 (abcdef)"
    )


def test_a_redone_job_leaves_one_run(tmp_path):
    sweep = ["--config-dir=.", "-m", "study=simulation", "rounds=6", "bandit=mine", "plots=false"]
    (tmp_path / "bandit").mkdir()
    for arm in (0, 9):
        (tmp_path / "bandit/mine.yaml").write_text(
            f"_target_: vfl_repro.bandits.FixedArm\narm: {arm}"
        )
        command(*sweep, "hydra.sweep.dir=s", cwd=tmp_path)
    (offline,) = tmp_path.glob("s/*/wandb/offline-run-*")
    regret = read_record(offline.parents[1]).metrics["regret"]
    assert leet("summary", offline)["summary"]["result/regret"] == pytest.approx(regret)


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_a_single_run_replaces_only_the_run_of_its_own_command(mode, tmp_path, monkeypatch, capsys):
    def init(**options):
        (tmp_path / f"wandb/run-20260101_000000-{options['id']}").mkdir(parents=True)
        ids.append(options["id"])
        return Mock(entity="team", project="p")

    ids = []
    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb, "Api", Mock())
    for name in ("seed=0", "seed=1", "seed=0"):
        tracker = WandbTracker(mode)
        tracker.attach(tmp_path, {"job": name}, name=name, group=None)
        tracker.start()
        tracker.finish(failed=False)
    assert {path.name.rpartition("-")[2] for path in tmp_path.glob("wandb/*")} == set(ids[1:])
    # What was sent is deleted by a job that is online. One that is not can only say so.
    deletion = call().run(f"team/p/{ids[0]}").delete().call_list()
    assert wandb.Api.mock_calls == (deletion if mode == "online" else [])
    assert (ids[0] in capsys.readouterr().err) == (mode == "offline")


def test_dashboards_are_built_without_an_account(run, tmp_path):
    run("study=dashboard", "save=false", folder=tmp_path)
    for study, board in dashboards().items():
        definition = (tmp_path / f"{study}.json").read_text()
        assert all(title in definition for title in (*board.curves, *board.results, *board.images))


@pytest.mark.usefixtures("brief_attacks")
def test_a_later_slurm_task_logs_a_run_that_is_whole_in_its_folder(run, tmp_path, monkeypatch):
    monkeypatch.setattr("pytorch_lightning.utilities.rank_zero_only.rank", 1)
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    record = run(*RUNS["evasion"], "logger=wandb", "plots=false", folder=tmp_path / "job")
    (offline,) = (tmp_path / "job/wandb").glob("offline-run-*")
    copy = shutil.move(offline, tmp_path / "elsewhere")
    logged = leet("summary", copy)
    assert logged["history_keys"]["asr"]["count"] == 6
    for name, table in record.tables.items():
        (path,) = copy.glob(f"files/media/table/tables/{name}_*.table.json")
        stored = json.loads(path.read_text())
        assert logged["history_keys"][f"tables/{name}.nrows"]["last"] == len(table)
        assert (stored["columns"], len(stored["data"])) == (list(table), len(table))
    assert not list(tmp_path.glob("staging/artifacts/staging/*"))


@pytest.mark.parametrize("step", ["init", "log", "finish"])
def test_a_failure_of_wandb_is_one_warning(step, run, monkeypatch, capsys):
    service = Mock()
    service.init.return_value = service
    service.summary = {}
    getattr(service, step).side_effect = wandb.Error("the disk is full")
    monkeypatch.setattr(wandb, "init", service.init)
    assert len(run("study=simulation", "rounds=6", "logger=wandb", "plots=false").rounds) == 6
    assert capsys.readouterr().err.count("goes on without wandb") == 1


def test_a_failed_start_online_is_an_error(run, monkeypatch):
    monkeypatch.setattr(wandb, "init", Mock(side_effect=wandb.Error("No API key.")))
    with pytest.raises(UserError, match="wandb login"):
        run("study=simulation", "rounds=6", "logger=wandb", "logger.mode=online")


def test_creating_the_dashboards_twice_updates_them(run, monkeypatch):
    views = []

    def service(_api, query, given):
        if "upsertView" not in query:
            named = [view for view in views if view["name"] == given["viewName"]]
            return {"project": {"allViews": {"edges": [{"node": view} for view in named]}}}
        if "id" not in given:
            views.append({"id": str(len(views))})
        view = views[int(given.get("id", -1))]
        view |= given
        return {"upsertView": {"view": view}}

    monkeypatch.setattr(wandb, "Api", Mock())
    monkeypatch.setattr("wandb_workspaces.workspaces._api.execute_graphql", service)
    monkeypatch.setattr("wandb_workspaces.workspaces._api.app_url", lambda: "https://wandb.test")
    run("study=dashboard", "entity=team")
    changed = Dashboard({}, {"A new panel": ["result/arms"]})
    monkeypatch.setattr(built_in_studies()["simulation"], "dashboard", lambda: changed)
    run("study=dashboard", "entity=team")
    assert len(views) == len(dashboards())
    assert sum("A new panel" in view["spec"] for view in views) == 1


def test_a_run_is_named_by_what_its_sweep_varies():
    overrides = ["logger=wandb", "+dataset.path='/a/long/path/b.csv'", "bandit=ts", "seed=1"]
    assert run_name(overrides, {"seed", "bandit"}) == "bandit=ts seed=1"
    assert run_name(overrides) == "dataset.path=b.csv bandit=ts seed=1"
    assert run_name(["logger=wandb"]) == "defaults"


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.usefixtures("hasty_solver")
def test_a_user_s_rows_enter_a_run_only_on_request(asked, run, tmp_path):
    rows = [f"{n % 7},{n % 5},{('Privatown', 'Elsewhere')[n % 2]},{n % 3 % 2}" for n in range(100)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,town,y", *rows]))
    table = f"dataset.path='{tmp_path / 't.csv'}'", "dataset.label=y", "dataset.clients=2"
    sizes = "images=8", "batch_size=4", "inversion.steps=2", "peer=false", "plots=false", "rounds=8"
    logger = "logger=wandb", f"logger.private_rows={asked}"
    run("study=leakage", "dataset=table", "model=small", *table, *sizes, *logger, folder=tmp_path)
    files = [path for path in (tmp_path / "wandb").rglob("*") if path.is_file()]
    assert any(b"Privatown" in path.read_bytes() for path in files) == asked
