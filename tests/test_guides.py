"""The guides' examples, run as written."""

import ast
import sys
from pathlib import Path

import pytest

from tests.examples import python_blocks, run_examples

DOCS = Path(__file__).resolve().parents[1] / "docs"


@pytest.mark.skipif(sys.platform == "win32", reason="the examples use a POSIX shell")
class TestGuides:
    def test_own_model(self, tmp_path):
        from_python, from_command = run_examples(DOCS / "own-model.md", tmp_path)
        assert "billing" in from_python["metrics"]["best_client_names"]
        assert from_command["choices"]["model"] == "own"
        assert from_command["metrics"]["queries"] > 0

    def test_extending(self, tmp_path):
        first, second, gate, parts = run_examples(DOCS / "extending.md", tmp_path)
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
