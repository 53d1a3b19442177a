"""No measurement is dropped, no identifier is learnt and no class is merged on a guess."""

import numpy as np
import pandas as pd
import pytest

from vfl_repro.data import Table
from vfl_repro.errors import UserError

ROWS = 240
RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 2, ROWS)
SCATTERED = RNG.choice(10**7, ROWS, replace=False)
SIX_EACH = np.arange(ROWS) // 6
MOMENTS = pd.Timestamp("2005") + pd.to_timedelta(SCATTERED, "min")


@pytest.fixture
def load(write):
    def load(columns, **keys):
        frame = pd.DataFrame({"x": np.sin(np.arange(ROWS)), "y": LABELS} | columns)
        return Table(path=write(frame.to_csv(index=False)), label="y", clients=1, **keys).load()

    return load


def settled(data, name):
    return next(column for column in data.schema.columns if column.name == name)


def spelt(form, numbers):
    return [form.format(number) for number in numbers]


MEASUREMENTS = {
    "id_check_score": (SCATTERED % 100, "number"),
    "id_match": (SCATTERED / 10**7, "number"),
    "days_since_id_change": (SCATTERED % 999, "number"),
    "phone_minutes": (SCATTERED, "number"),
    "account_balance": (SCATTERED + 10**9, "number"),
    "created_at": (SCATTERED + 1_700_000_000, "number"),
    "year": (1780 + np.arange(ROWS), "number"),
    "session": (SCATTERED % 30, "number"),
    "opened": (MOMENTS.strftime("%d.%m.%y"), "date"),
    "id_issued": (MOMENTS.strftime("%Y-%m"), "date"),
    "arrival": (MOMENTS.strftime("%H:%M"), "time"),
    "python": (np.resize(["2.7.18", "3.8.10"], ROWS), "category"),
    "product": (spelt("P{}", SCATTERED % 40), "category"),
    "state": ([f"{chr(65 + code // 8)}{chr(75 + code % 8)}" for code in SIX_EACH], "category"),
}
IDENTIFIERS = {
    "phone": 15_550_000_000 + SCATTERED,
    "Mobile No": [f"555-{code:07}" if code % 9 else f"555{code:07}" for code in SCATTERED],
    "day_phone": 15_550_000_000 + SCATTERED,
    "speaker": SIX_EACH,
    "contact": spelt("+49171{:07}", SCATTERED),
    "id_cliente": SCATTERED,
    "line": np.delete(np.arange(ROWS + 3), [5, 6, 99]),
    "entry": np.arange(ROWS) + 5_000 * (np.arange(ROWS) > 100),
    "recording": spelt("take {}", SIX_EACH),
    "source": spelt("{}.wav", SIX_EACH),
}
DOUBTS = {
    "ref": (15_550_000_000 + SCATTERED, "numeric"),
    "kept": (np.sort(RNG.choice(3 * ROWS, ROWS, replace=False)), "numeric"),
    "time": (np.arange(ROWS), "numeric"),
    "left": (MOMENTS.strftime("%Hh%M"), "categorical"),
    "id_02": (SCATTERED, "numeric"),
    "pipe_id": (SCATTERED / 10**7, "numeric"),
    "unit": (spelt("U{:03}", SIX_EACH), "categorical"),
    "pressure": ([f"{100 + code % 61}/{60 + code % 37}" for code in SCATTERED], "categorical"),
    "parcel": ([f"{code % 997} {'kg' if code % 2 else 'g'}" for code in SCATTERED], "categorical"),
}


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_measurement_is_a_feature(load, name):
    cells, kind = MEASUREMENTS[name]
    column = settled(load({name: cells}), name)
    assert (column.role, column.type) == ("feature", kind)


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_an_identifier_is_none(load, name):
    data = load({name: IDENTIFIERS[name]})
    assert data.clients[0].holds == ("x",)
    assert data.largest_group == pd.Series(IDENTIFIERS[name]).value_counts().max()


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubt_names_the_settings_that_decide(load, name):
    cells, setting = DOUBTS[name]
    with pytest.raises(UserError, match=rf"'{name}'.*dataset\.{setting}.*dataset\.drop"):
        load({name: cells})
    assert load({name: cells}, **{setting: name}).clients[0].holds == ("x", name)
    assert load({name: cells}, drop=name).clients[0].holds == ("x",)


def test_a_name_whose_rows_nearly_share_their_label_groups_them(load):
    labels = (SIX_EACH % 2) ^ (np.arange(ROWS) % 50 == 0)
    data = load({"unit": spelt("U{}", SIX_EACH), "y": labels})
    assert settled(data, "unit").role == "group"


def test_dates_in_doubt_follow_their_settings(load):
    cells = np.resize(["01/02/30", "03/04/31"], ROWS)
    data = load({"due": cells}, dates={"due": "%m/%d/%y"}, latest_year=1999)
    assert pd.Timestamp(settled(data, "due").low, unit="D") == pd.Timestamp("1930-01-02")


@pytest.mark.parametrize(
    "names",
    [
        ("250.1", "250.10", "401.9"),
        ("001", "01", "1"),
        ("250", "250.0", "401"),
        ("12345678901234567", "12345678901234568"),
        ("hId", "hid", "hod"),
        ("RR", "Rr", "rr"),
        ("2", "10"),
    ],
)
def test_classes_and_categories_are_text(load, names):
    cells = np.resize(names, ROWS)
    data = load({"y": cells, "code": cells}, categorical="code")
    assert data.class_names == settled(data, "code").categories == names


def test_casual_spellings_are_one_class_unless_the_label_is_categorical(load):
    cells = np.resize(["yes", "Yes", "yes", "no", "NO", "no"], ROWS)
    assert load({"y": cells}).class_names == ("no", "yes")
    assert len(load({"y": cells}, categorical="y").class_names) == 4
    with pytest.raises(UserError, match=r"both 0 and 0\.0"):
        load({"y": np.resize(["0", "1", "0.0", "1.0"], ROWS)})
    assert load({"y": LABELS / 1}).class_names == ("0", "1")


def test_na_beside_codes_is_a_category_and_as_a_label_a_question(load):
    regions = np.resize(["APAC", "EU", "NA"], ROWS)
    assert settled(load({"region": regions}), "region").categories == ("APAC", "EU", "NA")
    with pytest.raises(UserError, match=r"line 4.*dataset\.missing"):
        load({"y": regions})
    assert load({"y": regions}, missing=[]).class_names == ("APAC", "EU", "NA")
    assert load({"y": regions}, missing=["NA"]).class_names == ("APAC", "EU")
    assert load({"y": np.resize(["TRUE", "FALSE", "NA"], ROWS)}).class_names == ("FALSE", "TRUE")


def test_a_stated_mark_is_a_missing_number(load):
    data = load({"age": np.resize([30, 40, -999], ROWS)}, missing=[-999])
    assert (settled(data, "age").low, settled(data, "age").has_gaps) == (30, True)
