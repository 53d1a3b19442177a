import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro import Record, UserError, read_record
from vfl_repro.analysis.report import run_report
from vfl_repro.records.record import write_record
from vfl_repro.records.tables import read_table, write_table
from vfl_repro.support import cache

VERSION_1 = Path(__file__).parent / "version_1"


@given(st.text("=+-@'\t \",;a\n", max_size=6).map(lambda start: start + "x"))
def test_text_survives_a_table_and_never_starts_a_formula(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    table = pd.DataFrame({text: [text], "number": [-1.5]})
    write_table(path, table)
    with path.open(newline="") as file:
        (name, _), (cell, number) = csv.reader(file)
    assert not any(written.lstrip().startswith(("=", "+", "-", "@")) for written in (name, cell))
    assert number == "-1.5"
    assert read_table(path).to_dict() == table.to_dict()


def test_a_record_survives_writing(tmp_path):
    rounds = pd.DataFrame({"round": [1, 2], "asr": [np.nan, 0.5]})
    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    config = {"label": "${oc.env:HOME}"}
    record = Record("evasion", {"asr": np.nan}, rounds, images={"a": image}, config=config)
    write_record(tmp_path, record, "page")
    read = read_record(tmp_path)
    assert (read.metrics, read.config) == ({"asr": None}, config)
    assert read.rounds.equals(rounds)
    assert (read.images["a"] == image).all()


def test_stored_formats_of_version_1_still_open():
    record = read_record(VERSION_1 / "run")
    assert len(record.rounds) == record.config["rounds"] == 3
    assert record.metrics["queries"] == record.rounds["queries"].sum()
    assert "ASR against query budget" in run_report(record)
    assert cache.load_arrays(VERSION_1 / "arrays.safetensors")["values"].tolist() == [0, 1, 2]


def test_a_newer_or_damaged_record_is_named(tmp_path):
    shutil.copytree(VERSION_1 / "run", tmp_path, dirs_exist_ok=True)
    (tmp_path / "rounds.csv").unlink()
    with pytest.raises(UserError, match="no whole run record"):
        read_record(tmp_path)
    (tmp_path / "summary.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer vfl-repro"):
        read_record(tmp_path)
