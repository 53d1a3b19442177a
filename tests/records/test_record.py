import csv
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro import Record, UserError, read_record
from vfl_repro.analysis.report import run_report
from vfl_repro.records.notes import REMARK, STAND_IN, Note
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


def test_notes_are_stored_as_text_and_keep_their_kinds(tmp_path):
    notes = ["Plain.", Note("Other data.", STAND_IN, name="mine", rows=np.int64(3))]
    write_record(tmp_path, Record("evasion", {}, pd.DataFrame(), notes=notes))
    assert json.loads((tmp_path / "summary.json").read_text())["notes"] == notes
    read = read_record(tmp_path).notes
    assert read == notes
    assert [note.kind for note in read] == [REMARK, STAND_IN]
    assert [note.values for note in read] == [{}, {"name": "mine", "rows": 3}]


def test_stored_formats_of_version_1_still_open():
    record = read_record(VERSION_1 / "run")
    assert len(record.rounds) == record.config["rounds"] == 3
    assert record.metrics["queries"] == record.rounds["queries"].sum()
    assert "ASR against query budget" in run_report(record)


def test_a_cache_entry_of_version_1_is_not_used(caplog):
    assert cache.load_arrays(VERSION_1 / "arrays.safetensors") is None
    assert "will be rebuilt" in caplog.text


def test_a_newer_or_damaged_record_is_named(tmp_path):
    shutil.copytree(VERSION_1 / "run", tmp_path, dirs_exist_ok=True)
    (tmp_path / "rounds.csv").unlink()
    with pytest.raises(UserError, match="no whole run record"):
        read_record(tmp_path)
    (tmp_path / "summary.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer vfl-repro"):
        read_record(tmp_path)


NAMES = st.one_of(
    st.sampled_from(["007", "NA", "1e3", "nan", "True", "null", " 1", "-0", "1.50", "inf"]),
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=5),
)


@given(st.lists(NAMES, min_size=1, max_size=3), NAMES)
def test_names_come_back_as_written_in_every_table(tmp_path_factory, names, column):
    folder = tmp_path_factory.mktemp("record")
    table = pd.DataFrame({"a count": 1, column: names})
    write_record(folder, Record("evasion", {}, table, tables={"other": table}))
    read = read_record(folder)
    assert read.rounds.to_dict() == read.tables["other"].to_dict() == table.to_dict()


def test_names_in_a_record_of_the_first_release_are_text(tmp_path):
    shutil.copytree(VERSION_1 / "run", tmp_path, dirs_exist_ok=True)
    (tmp_path / "clients.csv").write_text("client,name\n1,007\n2,1e3\n")
    record = read_record(tmp_path)
    assert record.tables["clients"].to_dict("list") == {"client": [1, 2], "name": ["007", "1e3"]}
    assert record.identity == {}


def numbered(number):
    """A record that has its number in every file."""
    table = pd.DataFrame({"n": [number]})
    image = np.full((1, 1), number, dtype=np.uint8)
    parts = {"tables": {"both": table, f"only{number}": table}, "images": {"image": image}}
    return Record("evasion", {}, table, **parts, config={"n": number}, identity={"n": str(number)})


def numbers_in(folder):
    record = read_record(folder)
    tables = (table["n"][0] for table in (record.rounds, *record.tables.values()))
    return {record.config["n"], int(record.identity["n"]), record.images["image"].item(), *tables}


def test_a_writer_killed_at_any_step_leaves_the_old_record_or_the_new(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    copies = []
    write_record(folder, numbered(1), "the old page")

    def copying(step):
        def copy_first(*arguments, **options):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return step(*arguments, **options)

        return copy_first

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        write_record(folder, numbered(2))
    found = [numbers_in(copy) for copy in copies]
    assert found == [{1}] * found.count({1}) + [{2}] * found.count({2})
    assert (found[0], found[-1]) == ({1}, {2})
    files = {"config.yaml", "rounds.csv", "both.csv", "only2.csv", "image.png", "summary.json"}
    assert {path.name for path in folder.iterdir()} == files
    for copy in copies:
        assert len(list(copy.rglob("summary.json"))) <= 1
        write_record(copy, numbered(3))
        assert numbers_in(copy) == {3}
        assert not list(copy.glob(".*"))


def test_a_full_disk_leaves_the_older_record_untouched(tmp_path, monkeypatch):
    write_record(tmp_path, numbered(1), "the old page")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("PIL.Image.Image.save", full)
    with pytest.raises(OSError, match="No space"):
        write_record(tmp_path, numbered(2), "the new page")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_reader_overtaken_by_a_writer_sees_no_mix(tmp_path, monkeypatch):
    write_record(tmp_path, numbered(1))

    def overtaken(*arguments):
        monkeypatch.undo()
        write_record(tmp_path, numbered(2))
        return read_table(*arguments)

    monkeypatch.setattr("vfl_repro.records.record.read_table", overtaken)
    assert numbers_in(tmp_path) == {2}
