"""A schema gives the features of training on any later file or frame."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from vfl_repro.data import Parties, Schema, Table
from vfl_repro.data.splits import split_rows
from vfl_repro.errors import UserError

ROWS = 60
DAYS = pd.date_range("1961-01-13", periods=ROWS, freq="211D")
# Cells that pandas gives another type or spelling than the file does.
CELLS = {
    "amount": [f"{1234.5 * row:,.1f}" for row in range(ROWS)],
    "visits": ["3", "10", "1,200", "7", "1,234,567"],
    "rate": ["0.125", "1.234", "-2e-05"],
    "born": DAYS.strftime("%d/%m/%y"),
    "arrival": ["9:30", "17:45"],
    "zip": ["01234", "09876", "55555"],
    "version": ["3.10", "3.2", "4.0"],
    "flag": ["TRUE", "FALSE"],
    "town": ["Zürich", " Paris", "PARIS", "Paris", "a: b", "${home}"],
}


def mixed_table(seed, gaps):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: np.resize(cells, ROWS) for name, cells in CELLS.items()})
    frame = frame.apply(rng.permutation)
    frame[list(gaps)] = frame[list(gaps)].mask(rng.random((ROWS, len(gaps))) < 0.2, "")
    return frame.assign(noise=rng.normal(size=ROWS), y=np.arange(ROWS) % 2)


def load(path, **keys):
    return Table(path=path, **{"label": "outcome", "clients": 2} | keys).load()


def edited(schema, name, /, **changes):
    data = schema.to_data()
    next(column for column in data["columns"] if column["name"] == name).update(changes)
    return data


@pytest.fixture
def trained(loans, write):
    return load(write(loans.to_csv(index=False), "old.csv"))


@settings(max_examples=12, derandomize=True)
@given(st.integers(0, 999), st.sets(st.sampled_from(sorted(CELLS))), st.booleans())
def test_any_rows_in_any_form_get_the_features_of_training(write, seed, gaps, scale):
    frame = mixed_table(seed, sorted(gaps))
    path = write(frame.to_csv(index=False))
    data = load(path, label="y", categorical=["zip", "version"], scale=scale)
    schema = Schema.from_data(json.loads(json.dumps(data.schema.to_data())))
    assert schema == data.schema
    rng = np.random.default_rng(seed)
    test = split_rows(frame.y.to_numpy(), 0).test
    chosen = rng.choice(len(test), rng.integers(1, len(test)))
    later = write(frame.iloc[test[chosen], rng.permutation(11)].to_csv(index=False), "later.csv")
    for table in (later, pd.read_csv(later), pd.read_csv(later, dtype=str)):
        features = schema.apply(table).features
        for client, share in zip(data.clients, data.test.features, strict=True):
            np.testing.assert_array_equal(features[client.name], share[chosen])


@settings(max_examples=5, derandomize=True)
@given(st.integers(0, 999), st.sets(st.sampled_from(sorted(CELLS))))
def test_a_stored_schema_repeats_its_run(write, tmp_path, assert_same, seed, gaps):
    frame = mixed_table(seed, sorted(gaps)).assign(patient=np.arange(ROWS) // 2)
    path = write(frame.to_csv(index=False))
    first = load(path, label="y", categorical="zip")
    first.schema.write(tmp_path / "schema.yaml")
    again = Table(path=path, schema=tmp_path / "schema.yaml").load()
    assert_same(first, again)
    assert (again.schema, again.largest_group) == (first.schema, 2)


def test_nothing_is_fitted_again_and_drift_is_counted(trained, loans, write):
    later = loans.assign(age=loans.age * 100, extra=1).iloc[:, ::-1].rename(columns=str.upper)
    later.loc[:2, "CITY"] = "Oslo"
    later.loc[5, "WEIGHT"] = np.nan
    data = load(write(later.to_csv(index=False)), schema=trained.schema.to_data())
    assert data.schema == trained.schema
    assert data.train.features[0][:, 0].min() > 50
    counts = [(drift.column, drift.kind, drift.count) for drift in data.drift]
    assert counts == [
        ("age", "far outside", 40),
        ("weight", "missing", 1),
        ("city", "new category", 3),
    ]
    assert trained.schema.apply(later).drift == data.drift
    assert "40 of 40 cells of 'age' lie far outside" in " ".join(data.notes)
    assert trained.drift == ()


def test_a_later_file_keeps_the_class_numbers(loans, write):
    loans["outcome"] = np.resize(["a", "b", "c"], 40)
    schema = load(write(loans.to_csv(index=False))).schema
    data = load(write(loans[loans.outcome > "a"].to_csv(index=False)), schema=schema)
    assert (data.class_names, set(data.train.labels)) == (("a", "b", "c"), {1, 2})
    with pytest.raises(UserError, match="has the class 'd'"):
        load(write(loans.replace("a", "d").to_csv(index=False)), schema=schema)


def test_a_missing_column_is_refused(trained, loans, write):
    later = loans.rename(columns={"balance": "balanse"})
    with pytest.raises(UserError, match=r"no column 'balance'.*Did you mean 'balanse'"):
        trained.schema.apply(later)
    with pytest.raises(UserError, match="no column 'balance'"):
        load(write(later.to_csv(index=False)), schema=trained.schema)


def test_what_pandas_has_lost_is_restored_or_refused(loans, write):
    def schema_and_frame(cells):
        path = write(loans.assign(city=np.resize(cells, 40)).to_csv(index=False))
        return load(path, clients=1, categorical="city").schema, path, pd.read_csv(path)

    for cells in (["None", "Mild"], ["EU", "NA"], [str(2**60), str(2**60 + 1)]):
        schema, path, frame = schema_and_frame(cells)
        np.testing.assert_equal(schema.apply(frame).features, schema.apply(path).features)
    for cells in (["3.1", "3.10"], ["None", "Mild", ""], [str(2**60), str(2**60 + 1), ""]):
        schema, path, frame = schema_and_frame(cells)
        with pytest.raises(UserError, match="dtype=str"):
            schema.apply(frame)
        as_text = pd.read_csv(path, dtype=str, keep_default_na=False)
        np.testing.assert_equal(schema.apply(as_text).features, schema.apply(path).features)


def test_a_frame_without_a_header_is_read_by_position(loans, write):
    path = write(loans.to_csv(index=False, header=False))
    schema = load(path, label=7, header=False).schema
    from_frame = schema.apply(pd.read_csv(path, header=None))
    np.testing.assert_equal(from_frame.features, schema.apply(path).features)


def test_edits_are_followed(loans, write):
    path = write(loans.assign(id=np.arange(40) * 3, plan=np.arange(40) % 3).to_csv(index=False))
    schema = load(path, clients=1).schema
    party = schema.features[0].party

    def client(name, **changes):
        return Table(path=path, schema=edited(schema, name, **changes)).load().clients[0]

    assert "age" not in client("age", role="left out").holds
    assert client("plan", type="category").codings[-1].categories == ("0", "1", "2")
    assert client("id", role="feature", party=party).holds[0] == "id"
    with pytest.raises(UserError, match="'id' no party"):
        client("id", role="feature")
    short = {"version": 1, "columns": [{"name": "outcome", "role": "label"}, {"name": "city"}]}
    assert Table(path=path, schema=short, clients=1).load().clients[0].widths == (3,)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("age", {"role": "featur"}, "column 'age', role: Input should be 'label'"),
        ("age", {"meen": 1}, "meen is not a key"),
        ("age", {"mean": float("nan")}, "finite"),
        ("age", {"spread": 0}, "spread 0 for 'age'"),
        ("age", {"role": "label"}, "2 labels"),
        ("age", {"name": "balance"}, "'balance' twice"),
        ("city", {"categories": [3.1]}, "3.1 is not text. Put it in quotes"),
    ],
)
def test_a_wrong_edit_names_its_place(trained, write, name, changes, message):
    with pytest.raises(UserError, match=message):
        Schema.read(write(yaml.safe_dump(edited(trained.schema, name, **changes))))


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: [", "cannot be read"), ("a,b", "no version"), ("version: 2", "has version 2")],
)
def test_another_file_is_no_schema(write, text, message):
    with pytest.raises(UserError, match=message):
        Schema.read(write(text))


@pytest.mark.parametrize(
    "keys",
    [
        {"drop": "age"},
        {"categorical": "age"},
        {"label": "city"},
        {"scale": False},
        {"clients": 3},
        {"columns": {"a": ["age"], "b": ["city"]}},
    ],
)
def test_a_setting_may_not_contradict_the_schema(trained, tmp_path, keys):
    with pytest.raises(UserError, match=rf"dataset\.{next(iter(keys))}.*schema"):
        load(tmp_path / "old.csv", schema=trained.schema, **keys)


def test_the_summary(loans, write):
    data = load(write(loans.assign(id=range(40)).to_csv(index=False)), drop="weight")
    assert data.schema.summary() == [
        "Label: 'outcome', with the classes 'bad', 'good'",
        "Numbers: 'age', 'balance'",
        "Dates: 'joined'",
        "Categories: 'city', 'member'",
        "Left out (in dataset.drop): 'weight'",
        "ID (by its name): 'id'",
    ]


def test_the_parties_rows_are_matched_by_their_id(loans, write, assert_same):
    loans["id"] = [f"{row:03}" for row in range(40)]
    bank = loans[["id", "age", "outcome"]]
    shop = loans[["id", "weight", "city"]].rename(columns={"weight": "age"})
    files = {
        "bank": write(bank.to_csv(index=False), "bank.csv"),
        "shop": write(shop[::-1].to_csv(index=False), "shop.csv"),
    }
    data = Parties(files=files, id="id", label="outcome").load()
    again = Parties(files=dict(reversed(files.items())), schema=data.schema.to_data()).load()
    assert_same(again, data)
    assert (again.schema, again.label_holder) == (data.schema, "bank")

    test = split_rows((loans.outcome == "good").to_numpy(int), 0).test
    frames = {party: pd.read_csv(path) for party, path in files.items()}
    by_position = {"bank": bank.drop(columns="id"), "shop": shop.drop(columns="id")}
    for tables in (files, frames, {"shop": frames["shop"], "bank": files["bank"]}):
        features = data.schema.apply(tables).features
        np.testing.assert_equal([share[test] for share in features.values()], data.test.features)
    with pytest.warns(UserWarning, match="paired by position"):
        np.testing.assert_equal(data.schema.apply(by_position).features, features)
    assert list(data.schema.apply(shop, ["shop"]).features) == ["shop"]
    for tables, message in (
        ({"bank": bank}, "no table for 'shop'"),
        ({"bank": bank, "shop": shop[1:]}, "one row for the ID '000'"),
        (by_position | {"shop": by_position["shop"][1:]}, "39 rows"),
        (by_position | {"shop": shop}, "'bank' has no ID column 'id'"),
        (loans, "its own table"),
    ):
        with pytest.raises(UserError, match=message):
            data.schema.apply(tables)


def test_the_parts_of_a_single_table_are_matched_by_its_id(loans, write):
    loans["id"] = range(40)
    schema = load(write(loans.to_csv(index=False))).schema
    first, second = schema.parties
    apart = schema.apply({second: loans[::-1], first: loans})
    np.testing.assert_equal(apart.features, schema.apply(loans).features)


def test_parties_that_differ_only_in_case_are_refused(trained, write):
    data = edited(trained.schema, "age", party=trained.clients[0].name.upper())
    with pytest.raises(UserError, match="differ only in case"):
        Schema.read(write(yaml.safe_dump(data)))


def test_an_empty_row_amid_the_data_is_refused(trained, loans, write, tmp_path):
    gap = loans.drop(index=5).reindex(loans.index)
    gap.to_excel(tmp_path / "gap.xlsx", index=False)
    for path in (write(gap.to_csv(index=False)), tmp_path / "gap.xlsx"):
        with pytest.raises(UserError, match=r"(line|row) 7 is empty"):
            trained.schema.apply(path)
    spaced = write(loans.to_csv(index=False).replace("\n", "\n\n") + ",,,,,,\n")
    assert [len(share) for share in trained.schema.apply(spaced).features.values()] == [40, 40]


def test_shrunk_numbers_are_far_outside_and_later_dates_are_not(trained, loans):
    later = loans.assign(age=loans.age / 100, joined=loans.joined.max() + pd.Timedelta(days=30))
    drift = trained.schema.apply(later).drift
    assert [(found.column, found.count) for found in drift] == [("age", 40)]


def test_another_unit_is_refused(trained, loans, write):
    def weighed(unit):
        return loans.assign(weight=loans.weight.astype(str) + unit)

    schema = Schema.from_data(load(write(weighed(" kg").to_csv(index=False))).schema.to_data())
    np.testing.assert_equal(schema.apply(weighed("kg")).features, schema.apply(loans).features)
    with pytest.raises(UserError, match="'lb', where training had 'kg'"):
        schema.apply(weighed(" lb"))
    with pytest.raises(UserError, match="'%', where training had no unit"):
        trained.schema.apply(weighed("%"))


def settled(write, name, cells, **keys):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 2)), columns=["a", "b"])
    frame[name] = np.resize(cells, 120)
    frame["outcome"] = frame.a > 0
    schema = load(write(frame.to_csv(index=False)), **keys).schema
    return next(column for column in schema.columns if column.name == name)


@pytest.mark.parametrize("name", ["patient_nbr", "subject#", "Subject #", "patientNum", "user_key"])
def test_any_spelling_of_a_persons_number_groups_rows(write, name):
    assert settled(write, name, np.arange(120) // 5).role == "group"


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("zip", ["01234", "90210"]),
        ("x", ["12345678901234567890", "12345678901234567891"]),
        ("diag_1", ["250.1", "250.10", "401.9"]),
    ],
)
def test_codes_stay_apart(write, name, cells):
    assert set(settled(write, name, cells).categories) == set(cells)


def test_measurements_stay_numbers_and_doubtful_codes_stop_the_run(write):
    two_formats = [f"{tenths / 10:.{places}f}" for tenths in range(11, 17) for places in (1, 2)]
    for name, cells in (("x", two_formats), ("height", ["1.5", "1.50"]), ("hour", ["09", "10"])):
        assert settled(write, name, cells).type == "number"
    for cells in (["250.1", "250.10", "401.9"], [f"{row * row:05}" for row in range(120)]):
        with pytest.raises(UserError, match=r"amounts or codes.*dataset\.numeric"):
            settled(write, "x", cells)
        assert settled(write, "x", cells, numeric="x").type == "number"
