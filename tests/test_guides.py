"""The guides' examples, run as written."""

import ast
from pathlib import Path

from tests.examples import python_blocks

DOCS = Path(__file__).resolve().parents[1] / "docs"


def test_own_model(run_guide):
    from_python, from_command = run_guide(DOCS / "own-model.md")
    assert "billing" in from_python["metrics"]["best_client_names"]
    assert from_command["choices"]["model"] == "own"
    metrics = from_command["metrics"]
    assert 5 <= metrics["queries"] <= 5 * 32 * 50  # rounds, samples a round, queries a sample


def test_extending(run_guide, tmp_path):
    first, second, gate, parts = run_guide(DOCS / "extending.md")
    assert parts["choices"]["bandit"] == "epsilon_greedy"
    assert first["study"] == second["study"] == "contrary"
    assert first["metrics"]["honest_error"] == second["metrics"]["honest_error"]
    assert second["metrics"]["error"] > second["metrics"]["honest_error"]
    assert "honest_error" in (tmp_path / "compared/contrary_comparison.csv").read_text()
    assert "result/error" in (tmp_path / "boards/contrary.json").read_text()
    assert gate["metrics"]["passed"]
    assert gate["metrics"]["verdict"] == "broken"
    assert "a party can spoil the model" in (tmp_path / "gate/report.html").read_text()


def test_the_audit_example(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vfl_repro.evasion.worst_case.WHITE_BOX_STEPS", 3)
    exec(*python_blocks(DOCS / "audit.md"), {})
    assert capsys.readouterr().out == "broken False\n"


def test_the_leakage_example(capsys):
    (code,) = python_blocks(DOCS / "leakage.md")
    exec(code, {})
    assert ast.literal_eval(capsys.readouterr().out)["exact_share"] == 1
