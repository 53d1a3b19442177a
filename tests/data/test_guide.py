"""The examples of docs/own-data.md, run as they are written."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file

from tests import commands

GUIDE = (Path(__file__).parents[2] / "docs/own-data.md").read_text(encoding="utf-8")
COMMANDS = [
    shlex.split(line)[1:]
    for block in re.findall(r"```sh\n(.*?)```", GUIDE, re.S)
    for line in block.replace("\\\n", "").splitlines()
]
SHORT = ("rounds=2", "threat.queries=50", "model.epochs=2")
# For each command in turn, a client that its report must name.
CLIENTS = (
    "age, balance",
    "insurer",
    "column 1, column 2",
    "shop",
    "features 9-10",
    "texture",
    "rows 13-16",
)


@pytest.fixture(autouse=True)
def example_files(loans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    loans.to_csv("loans.csv", index=False)
    loans.to_csv("loans.data", index=False, header=False)
    loans[["balance", "joined", "outcome"]].to_csv("bank.csv", index_label="id")
    loans[["age", "city"]][:2:-1].to_csv("shop.csv", index_label="id")
    dump_svmlight_file(rng.random((40, 10)), labels, "articles.svm", zero_based=False)
    views = np.empty(3, dtype=object)
    views[:] = [rng.random((40, width)) for width in (2, 3, 4)]
    savemat("views.mat", {"X": views, "Y": labels})
    for number, label in enumerate(labels):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (20 + number, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{label}/{number}.jpg")


@pytest.mark.parametrize(
    ("command", "client"), list(zip(COMMANDS, CLIENTS, strict=True)), ids=CLIENTS
)
def test_a_command_ends_with_a_report_that_names_the_clients(command, client, run, tmp_path):
    run(*command, *SHORT, folder=tmp_path / "run")
    assert client in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_named_columns_pass_through_the_real_command(tmp_path):
    commands.command(
        *COMMANDS[1], *SHORT, "logger=none", "plots=false", "hydra.run.dir=run", cwd=tmp_path
    )
    summary = json.loads((tmp_path / "run/summary.json").read_text(encoding="utf-8"))
    assert summary["metrics"]["best_clients"] in ([1, 2], [1, 3], [2, 3])


def test_the_python_example(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", GUIDE, re.S)
    exec(code, {})
    assert "city, member (40, 5)" in capsys.readouterr().out
