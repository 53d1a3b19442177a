import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vfl_repro.data import Parties, Table
from vfl_repro.errors import UserError

BANK, SHOP = ["id", "age", "balance", "outcome"], ["id", "weight", "city"]


@pytest.fixture
def people(loans):
    return loans.assign(id=[f"{number:03}" for number in range(40)])


@pytest.fixture
def load(write):
    def load(bank, shop, **keys):
        frames = {"bank": bank, "shop": shop}
        files = {
            party: write(frame.to_csv(index=False), f"{party}.csv")
            for party, frame in frames.items()
        }
        return Parties(**{"files": files, "id": "id", "label": "outcome"} | keys).load()

    return load


def test_the_join_is_the_table_of_the_shared_ids(people, load, write, assert_same):
    data = load(people[BANK][2:], people[SHOP][:35][::-1])
    columns = {"bank": ["age", "balance"], "shop": ["weight", "city"]}
    path = write(people[2:35].to_csv(index=False))
    assert_same(data, Table(path=path, label="outcome", columns=columns).load())
    assert "bank lost 5 of 38 rows, shop lost 2 of 35 rows" in data.notes[0]


@settings(max_examples=10)
@given(st.permutations(range(38)), st.permutations(range(3, 40)))
def test_the_order_of_a_party_s_rows_changes_nothing(people, load, assert_same, first, second):
    people.loc[20:25, ["age", "balance", "weight", "city"]] = [30, 5.0, 70.0, "Paris"]
    bank, shop = people[BANK], people[SHOP]
    ordered, shuffled = load(bank[:38], shop[3:]), load(bank.iloc[first], shop.iloc[second])
    assert_same(ordered, shuffled)
    assert ordered.notes == shuffled.notes


def test_parties_may_share_a_column_s_name(people, load):
    shop = people[SHOP].rename(columns={"weight": "age", "id": "account"})
    ids = {"bank": "id", "shop": "account"}
    data = load(people[BANK], shop, id=ids, scale=False)
    assert [client.holds for client in data.clients] == [("age", "balance"), ("age", "city")]
    assert set(data.test.features[1][:, 0]) < set(people.weight.astype(np.float32))
    assert load(people[BANK], shop, id=ids, drop="shop.age").clients[0].holds[0] == "age"
    both = load(people[BANK], shop, id=ids, drop="age")
    assert [client.holds for client in both.clients] == [("balance",), ("city",)]


def test_ids_stay_text(people, load):
    odd = people.assign(
        id=["NA", "7", "007", "7.0", str(2**60), str(2**60 + 1), *people.id[10:], *"abcd"]
    )
    assert "kept the 40 IDs" in load(odd[BANK], odd[SHOP][::-1]).notes[0]
    padded = people.assign(id=[f"{number:03}" for number in range(90, 130)])
    note = load(padded[BANK], padded[SHOP].astype({"id": int})).notes[0]
    assert "kept the 30 IDs" in note
    assert "10 IDs differ between the files only in case, leading zeros" in note


def test_rows_without_an_id_or_a_label_are_counted(people, load):
    bank, shop = people[BANK].copy(), people[SHOP].copy()
    bank.loc[0, "outcome"], shop.loc[[1, 2], "id"] = None, None
    notes = " ".join(load(bank, shop).notes)
    assert "kept the 37 IDs" in notes
    assert "bank: Left out 1 rows without a label" in notes
    assert "shop: Left out 2 rows without an ID, the first in line 3" in notes


def test_a_file_of_labels_alone_is_no_client(people, load):
    data = load(people[["id", "outcome"]], people[SHOP])
    assert [client.name for client in data.clients] == ["shop"]
    assert data.label_holder is None
    assert load(people[BANK], people[SHOP]).label_holder == "bank"


def test_formats_can_be_mixed(people, load, write, tmp_path, assert_same):
    people["id"] = np.arange(40)
    people[SHOP].to_excel(tmp_path / "shop.xlsx", index=False)
    bank = write(people[BANK].astype({"id": float}).to_parquet(), "bank.parquet")
    files = {"bank": bank, "shop": tmp_path / "shop.xlsx"}
    mixed = Parties(files=files, id="id", label="outcome").load()
    assert_same(mixed, load(people[BANK], people[SHOP]))
    assert_same(mixed, load(people[BANK], people[SHOP].astype({"id": float})))


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (lambda shop: pd.concat([shop, shop[4:5]]), {}, "line 42.*'004' is repeated from line 6"),
        (lambda shop: shop.assign(id="x" + shop.id), {}, "no overlap.*'000'.*'x000'"),
        (lambda shop: shop.astype({"id": int}), {}, "no overlap.*leading zeros"),
        (lambda shop: shop.assign(outcome=1), {}, "'bank', 'shop'.*dataset.drop=shop.outcome"),
        (lambda shop: shop.rename(columns={"id": "key"}), {}, "shop.csv has no column 'id'"),
        (lambda shop: shop[["id"]], {}, "shop.csv has no feature columns"),
        (lambda shop: shop[:0], {}, "a header but no rows"),
        (lambda shop: shop[:1], {}, "join of the files has only one class"),
        (lambda shop: shop, {"label": "outcom"}, "none of the files.*Did you mean 'outcome'"),
        (lambda shop: shop, {"label": "bank.id"}, "also in dataset.drop or dataset.id"),
        (lambda shop: shop, {"id": None}, "dataset.id=COLUMN"),
        (lambda shop: shop, {"id": {"bank": "id"}}, "one for each of 'bank', 'shop'"),
        (lambda shop: shop, {"files": ["a.csv", "b.csv"]}, "two or more parties"),
        (lambda shop: shop, {"files": {"a": "no.csv", "b": "b"}}, "files.a=no.csv does not exist"),
    ],
)
def test_mistakes_name_their_cause(people, load, change, keys, message):
    with pytest.raises(UserError, match=message):
        load(people[BANK], change(people[SHOP]), **keys)


def test_the_breast_cancer_pair_with_one_file_shuffled(shared_data, write, assert_same):
    guest, host = (shared_data / f"tables/breast_hetero_{name}.csv" for name in ("guest", "host"))
    header, *lines = host.read_text().splitlines()
    shuffled = write("\n".join([header, *np.random.default_rng(0).permutation(lines)]))
    one, other = (
        Parties(files={"guest": guest, "host": file}, id="id", label="y").load()
        for file in (host, shuffled)
    )
    assert_same(one, other)
    assert [share.shape for share in one.train.features] == [(341, 10), (341, 20)]
