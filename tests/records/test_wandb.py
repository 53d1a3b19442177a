import json
import os
import subprocess
import sys

import pytest

from vfl_repro.records.dashboards import DASHBOARDS

RUNS = {
    "evasion": ["rounds=6", "pool=16", "threat.queries=43", "measure_arms=true"],
    "simulation": ["rounds=6"],
    "leakage": ["images=8", "batch_size=4", "rounds=6", "inversion=cafe"],
}


def leet(*arguments):
    command = [sys.executable, "-m", "wandb", "leet", *map(str, arguments)]
    quiet = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return json.loads(subprocess.run(command, capture_output=True, check=True, env=quiet).stdout)


@pytest.mark.parametrize("study", RUNS)
def test_an_offline_run_agrees_with_the_record_and_feeds_its_dashboard(study, run, tmp_path):
    record = run(f"study={study}", *RUNS[study], "logger=wandb", "plots=false", folder=tmp_path)
    (offline,) = (tmp_path / "wandb").glob("offline-run-*")
    logged, board = leet("summary", offline), DASHBOARDS[study]
    for panels in (board.curves, board.results, board.images):
        for key in (key for keys in panels.values() for key in keys):
            assert any(name == key or name.startswith(f"{key}.") for name in logged["summary"])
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
    for study, board in DASHBOARDS.items():
        definition = (tmp_path / f"{study}.json").read_text()
        assert all(title in definition for title in (*board.curves, *board.results, *board.images))
