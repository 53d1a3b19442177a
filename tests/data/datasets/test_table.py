import numpy as np
import pytest

from vfl_repro.data import Table, limits
from vfl_repro.data.splits import split_rows
from vfl_repro.errors import UserError


@pytest.fixture
def load(write):
    def load(frame, label="outcome", **keys):
        return Table(path=write(frame.to_csv(index=False)), label=label, **keys).load()

    return load


def held(data):
    return [name for client in data.clients for name in client.holds]


def rows_of(frame):
    return split_rows((frame.outcome == "good").to_numpy(int), 0)


def test_columns_are_shared_evenly_and_a_category_stays_with_one_client(load, loans):
    data = load(loans, clients=3)
    assert [client.name for client in data.clients] == [
        "age, balance",
        "weight, joined",
        "city, member",
    ]
    assert [share.shape for share in data.train.features] == [(24, 2), (24, 2), (24, 5)]
    assert data.train.features[0].dtype == np.float32
    np.testing.assert_allclose(data.train.features[0].mean(axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(data.train.features[0].std(axis=0), 1, rtol=1e-5)
    assert data.notes == ()


def test_named_columns_keep_rows_and_labels_together(load, loans):
    data = load(loans, columns={"bank": ["Balance", "age"], "club": "member"}, scale=False)
    assert [(c.name, c.holds) for c in data.clients] == [
        ("bank", ("balance", "age")),
        ("club", ("member",)),
    ]
    test = loans.iloc[rows_of(loans).test]
    np.testing.assert_array_equal(
        data.test.features[0], test[["balance", "age"]].astype(np.float32)
    )
    assert [data.class_names[label] for label in data.test.labels] == test.outcome.tolist()
    assert "'weight', 'joined', 'city'" in data.notes[0]


def test_test_rows_do_not_shape_the_training_features(load, loans):
    changed = loans.copy()
    changed.loc[rows_of(loans).test, ["balance", "city"]] = [1e9, "Oslo"]
    before, after = load(loans, clients=6), load(changed, clients=6)
    np.testing.assert_array_equal(np.hstack(before.train.features), np.hstack(after.train.features))
    assert not after.test.features[4].any()


def test_missing_cells_are_filled_and_rows_without_a_label_left_out(load, loans):
    loans.loc[:9, ["balance", "city"]] = np.nan
    loans.loc[39, "outcome"] = np.nan
    data = load(loans)
    assert np.isfinite(np.hstack(data.train.features)).all()
    assert len(data.train) + len(data.validation) + len(data.test) == 39
    assert "the first in line 41" in data.notes[0]
    assert "'balance', 'city'" in data.notes[1]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("ID", np.arange(40) * 7),
        ("customerId", [*range(39), "X1"]),
        ("account_no", np.arange(40) * 7),
        ("counter", np.arange(40)[::-1] + 500),
        ("email", [f"person{number}@example.org" for number in range(40)]),
        ("blank", [""] * 40),
    ],
)
def test_an_id_is_no_feature(load, loans, name, cells):
    data = load(loans.assign(**{name: cells}))
    assert name not in held(data)
    assert repr(name) in data.notes[0]


def test_look_alikes_and_ids_that_are_asked_for_stay(load, loans):
    frame = loans.assign(amount_paid=np.arange(40) * 7, store_id=np.arange(40) % 3, id=range(40))
    data = load(frame, clients=8)
    assert held(data)[-2:] == ["amount_paid", "store_id"]
    assert data.train.features[-1].shape[1] == 3
    assert held(load(frame, columns={"a": ["id"], "b": ["age"]})) == ["id", "age"]


def test_codes_and_levels_become_categories(load, loans):
    frame = loans.assign(plan=np.arange(40) % 4, doors=["2", "3", "4", "5+"] * 10)
    data = load(frame, drop=list(loans.columns[:-1]), categorical="plan", clients=2)
    assert [share.shape[1] for share in data.train.features] == [4, 4]


def test_a_minus_beside_a_plus_is_a_class_and_not_a_missing_cell(load, loans):
    assert load(loans.assign(outcome=["+", "-"] * 20)).class_names == ("+", "-")


def test_names_stay_text(load, loans):
    names = {"age": "<script>alert(1)</script>", "balance": "=1+1", "weight": "${oc.env:HOME}"}
    assert held(load(loans.rename(columns=names)))[:3] == list(names.values())


def test_a_sample_is_stratified_and_named(load, loans):
    data = load(loans.assign(outcome=["good"] * 30 + ["bad"] * 10), samples=20)
    labels = np.concatenate([split.labels for split in (data.train, data.validation, data.test)])
    assert np.bincount(labels).tolist() == [5, 15]
    assert "sample of 20 of the 40" in data.notes[-1]


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({}, {"label": "outcom"}, "no column 'outcom'. Did you mean 'outcome'"),
        ({}, {"label": "good"}, "is a value"),
        ({"outcome": [0, 1] * 20}, {"label": 1}, "is a value"),
        ({}, {"label": "balance"}, "Only classification"),
        ({"outcome": "good"}, {}, "only one class, 'good'"),
        ({}, {"clients": 7}, "more than the 6 feature columns"),
        ({}, {"columns": {"a": ["age"], "b": ["age"]}}, "'age' twice, to 'a' and to 'b'"),
        ({}, {"columns": {"a": ["age"], "b": ["AGE"]}}, "'age' twice"),
        ({}, {"columns": {"a": ["age"], "b": ["outcome"]}}, "is the label"),
        ({}, {"columns": {"a": ["age"], "b": []}}, "gives 'b' no column"),
        ({}, {"columns": {"a": ["age"]}, "clients": 2}, "names 1 clients"),
        ({}, {"columns": ["age"]}, "Name each client"),
        ({}, {"drop": ["cty"]}, "Did you mean 'city'"),
        ({}, {"encoding": "klingon"}, "dataset.encoding=klingon"),
        ({}, {"encoding": "ascii"}, r"line \d: this is not valid ascii"),
        ({"balance": np.inf}, {}, "line 2, column 'balance'.*infinite"),
    ],
)
def test_mistakes_name_their_cause(load, loans, changes, keys, message):
    with pytest.raises(UserError, match=message):
        load(loans.assign(**changes), **keys)


def test_the_value_limit_counts_categories(load, loans, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 40 * 8)
    with pytest.raises(UserError, match="each category, is past the size limit"):
        load(loans)


def test_a_category_may_have_hundreds_of_levels(load, loans, monkeypatch):
    frame = loans.sample(1500, replace=True, random_state=0).assign(weight=np.arange(1500) / 7)
    frame["city"] = [f"Town {number % 150}x" for number in range(1500)]
    assert load(frame, clients=6).train.features[4].shape[1] == 150
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 149)
    assert "past the limit of 149 categories): 'city'" in load(frame).notes[0]
    with pytest.raises(UserError, match="150 categories, past the limit"):
        load(frame, columns={"a": "city"})


def test_ticket_numbers_are_left_out_but_slips_among_amounts_are_not(load, loans):
    tickets = [f"PC {17590 + n}" if n % 5 == 0 else 113803 + 7 * n for n in range(40)]
    data = load(loans.assign(ticket=tickets))
    assert "ticket" not in held(data)
    assert "'ticket'" in data.notes[-1]
    with pytest.raises(UserError, match="'about 17590' is not a number"):
        load(loans.assign(pay=[str(ticket).replace("PC", "about") for ticket in tickets]))


def test_a_measurement_named_like_a_person_stays(load, loans):
    assert "user" in held(load(loans.rename(columns={"weight": "user"})))


@pytest.mark.parametrize("form", ["commas", "decimal commas", "title", "workbook"])
def test_columns_without_a_header_are_numbered(load, loans, write, assert_same, form):
    path = write(loans.to_csv(index=False, header=False))
    if form == "decimal commas":
        loans = loans.assign(age=loans.age + 0.5, member=0.5, joined=1.5, city=2.5)
        write(loans.to_csv(index=False, header=False, sep=";", decimal=","))
    elif form == "title":
        write(b"Loans of 2024\n" + path.read_bytes())
    elif form == "workbook":
        loans.to_excel(path := path.with_suffix(".xlsx"), index=False, header=False)
    data = Table(path=path, header=False, label=7, drop=[2], clients=2).load()
    loans.columns = [f"column {number}" for number in range(1, 8)]
    assert_same(data, load(loans, "column 7", drop="column 2", clients=2))


@pytest.mark.parametrize("label", ["outcome", 7, "good", 61, 51])
def test_a_missing_header_is_suggested(loans, write, label):
    loans["age"] = [61, *range(42, 60), *range(18, 39)]
    with pytest.raises(UserError, match=r"dataset\.header=false"):
        Table(path=write(loans.to_csv(index=False, header=False)), label=label).load()


def test_header_false_is_refused_where_there_is_one(load, loans, write):
    with pytest.raises(UserError, match=r"line 1, .*leave dataset\.header out"):
        load(loans, 7, header=False)
    with pytest.raises(UserError, match="counted from 1"):
        load(loans, header=False)
    with pytest.raises(UserError, match="has names for its columns"):
        Table(path=write(loans.to_parquet()), label=7, header=False).load()


def test_the_adult_census_file(shared_data):
    path = shared_data / "tables/adult.data"
    with pytest.raises(UserError, match=r"dataset\.header=false"):
        Table(path=path, label=15).load()
    data = Table(path=path, label=15, header=False).load()
    assert (len(held(data)), data.class_names) == (14, ("<=50K", ">50K"))
    assert len(data.train) + len(data.validation) + len(data.test) == 4000
