"""The tutorial's commands, through the command's own entry point but in one process."""

import re
import shlex
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.examples import python_blocks
from vfl_repro import cli, load_model, read_record
from vfl_repro.evasion.study import EVASION
from vfl_repro.inference.study import LABELS

TUTORIAL = Path(__file__).resolve().parents[1] / "docs" / "tutorial.md"
QUICK = ["betas=[]", "threat.queries=8", "pool=60", "examples=1"]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("hydra.core.utils.configure_log", lambda *_: None)
    monkeypatch.setattr("vfl_repro.evasion.worst_case.WHITE_BOX_STEPS", 4)
    monkeypatch.setattr("vfl_repro.evasion.worst_case.FEW_LEFT", 0)
    monkeypatch.setitem(vars(EVASION), "fixes", EVASION.fixes[2:3])
    monkeypatch.setitem(vars(LABELS), "fixes", LABELS.fixes[1:2])
    monkeypatch.setattr("vfl_repro.auditing.ranking.HALVINGS", 1)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")

    def command(words):
        monkeypatch.setattr(cli, "_loaded", {})  # as in a new process
        quick = QUICK if "study=audit" in words else []
        monkeypatch.setattr(sys, "argv", [*words, *quick, "logger=none"])
        try:
            cli.main()
        except SystemExit as stop:
            return stop.code
        return 0

    return command


def test_from_two_files_to_a_passing_gate(command, capsys):
    exec(*python_blocks(TUTORIAL), {})
    script = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.S))
    lines = [shlex.split(line) for line in script.replace("\\\n", "").splitlines()]
    assert [command(line) for line in lines] == [0, 0]

    audit, gate = map(read_record, ("audit", "gate"))
    assert set(audit.tables["examples"]["column"]) <= {"orders", "returns"}
    (shop,) = audit.tables["parties"].itertuples()
    plan = audit.details["plan"]
    assert shop.worth_low > 0.05
    assert plan["auc_cost"][0] < shop.worth / 2
    before = audit.tables["findings"].set_index("id")
    after = audit.tables["plan_findings"].set_index("id")
    assert (before["status"]["labels"], after["status"]["labels"]) == ("broken", "not broken")
    assert gate.metrics["passed"]
    assert gate.metrics["auc"] == pytest.approx(plan["after"]["auc"])
    assert gate.metrics["recall"] == plan["after"]["recall"]

    bank = pd.read_csv("bank.csv")
    predicted = load_model("hardened").predict({"bank": bank, "shop": pd.read_csv("shop.csv")})
    assert (predicted == bank["outcome"]).mean() > 0.8
    bank[bank.columns[::-1]].to_csv("bank.csv", index=False)
    assert command(lines[-1]) == 0
    assert read_record("gate").metrics == gate.metrics
    bank.assign(income=100 * bank["income"]).to_csv("bank.csv", index=False)
    assert command(lines[-1]) == 3
    assert any("'income' lie far outside" in note for note in read_record("gate").notes)
    bank.to_csv("bank.csv", index=False)

    undefended = [word for word in lines[-1] if not word.startswith("model")]
    assert command([*undefended, "model.epochs=15"]) == 3
    assert "not met: robust_recall must be >= 0.7" in capsys.readouterr().err
    assert read_record("gate").metrics["passed"] is False
