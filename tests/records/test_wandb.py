import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
import wandb

from vfl_repro import UserError
from vfl_repro.records.declaration import Dashboard, built_in_studies
from vfl_repro.records.tracking import run_name

RUNS = {
    "evasion": ["rounds=6", "pool=16", "threat.queries=43", "measure_arms=true"],
    "simulation": ["rounds=6"],
    "leakage": ["images=8", "batch_size=4", "rounds=6", "inversion=cafe"],
}


def dashboards():
    declared = {name: study.dashboard() for name, study in built_in_studies().items()}
    return {name: board for name, board in declared.items() if board}


def leet(*arguments):
    command = [sys.executable, "-m", "wandb", "leet", *map(str, arguments)]
    quiet = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return json.loads(subprocess.run(command, capture_output=True, check=True, env=quiet).stdout)


@pytest.mark.parametrize("study", RUNS)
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


def test_dashboards_are_built_without_an_account(run, tmp_path):
    run("study=dashboard", "save=false", folder=tmp_path)
    for study, board in dashboards().items():
        definition = (tmp_path / f"{study}.json").read_text()
        assert all(title in definition for title in (*board.curves, *board.results, *board.images))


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
def test_a_user_s_rows_enter_a_run_only_on_request(asked, run, tmp_path):
    rows = [f"{n % 7},{n % 5},{('Privatown', 'Elsewhere')[n % 2]},{n % 3 % 2}" for n in range(100)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,town,y", *rows]))
    table = f"dataset.path='{tmp_path / 't.csv'}'", "dataset.label=y", "dataset.clients=2"
    sizes = "images=8", "batch_size=4", "inversion.steps=2", "peer=false", "plots=false"
    logger = "logger=wandb", f"logger.private_rows={asked}"
    run("study=leakage", "dataset=table", "model=small", *table, *sizes, *logger, folder=tmp_path)
    files = [path for path in (tmp_path / "wandb").rglob("*") if path.is_file()]
    assert any(b"Privatown" in path.read_bytes() for path in files) == asked
