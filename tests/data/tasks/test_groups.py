"""No test row has a twin among the training rows, or the notes say so."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file

from vfl_repro.data import ImageFolder, Libsvm, Multiview, Table
from vfl_repro.data.splits import find_groups, groups_of_shares, split_rows


def shared_between_splits(data, width=None):
    """How many rows of client 1 occur in more than one split."""
    parts = [split.features[0] for split in (data.train, data.validation, data.test)]
    dense = [part.toarray() if hasattr(part, "toarray") else part for part in parts]
    seen = [{row[:width].tobytes() for row in part} for part in dense]
    return sum(map(len, seen)) - len(set.union(*seen))


def visits(people, each):
    """`trait` marks the person, `reading` differs at each visit, and the label is a coin flip."""
    rng, person = np.random.default_rng(0), np.tile(np.arange(people), each)
    frame = pd.DataFrame({"trait": rng.normal(size=people)[person]})
    frame["reading"], frame["y"] = rng.normal(size=len(frame)), rng.integers(2, size=people)[person]
    return frame, person


@pytest.fixture
def load(write):
    def load(frame, **keys):
        return Table(path=write(frame.to_csv(index=False)), label="y", clients=1, **keys).load()

    return load


@pytest.mark.parametrize(
    ("name", "spell", "people", "each", "keys"),
    [
        ("id", int, 150, 4, {}),
        ("patient_id", int, 30, 20, {}),
        ("Patient", int, 50, 4, {}),
        ("device_id", int, 50, 4, {}),
        ("device_id", int, 30, 20, {}),
        ("account_no", int, 150, 4, {}),
        ("who", "{}x".format, 150, 4, {}),
        ("who", "{}x".format, 50, 4, {}),
        ("customerId", int, 150, 4, {"drop": "customerId"}),
        ("batch", int, 12, 20, {"id": "batch"}),
    ],
)
def test_the_rows_of_one_person_stay_in_one_split(load, name, spell, people, each, keys):
    frame, person = visits(people, each)
    assert shared_between_splits(load(frame), 1) > people / 2
    data = load(frame.assign(**{name: list(map(spell, person * 3))}), **keys)
    assert shared_between_splits(data, 1) == 0
    assert data.clients[0].holds == ("trait", "reading")
    assert f"{people * each} rows share a value of {name!r}" in data.notes[-1]


def test_a_sample_keeps_its_groups(load):
    frame, person = visits(150, 4)
    assert shared_between_splits(load(frame.assign(id=person), samples=300), 1) == 0


def test_a_placeholder_is_no_person(load):
    frame, person = visits(150, 4)
    data = load(frame.assign(id=np.where(person < 75, 0, person)))
    assert len(data.test) == pytest.approx(150, abs=4)
    assert "300 rows share a value of 'id' in groups too large" in data.notes[-1]


def test_ids_that_chain_all_rows_together_are_named():
    rows = np.arange(200)
    groups = find_groups(rows[:, None], {"user": rows // 2, "item": (rows + 1) // 2})
    assert groups.numbers.tolist() == (rows // 2).tolist()
    assert "'item' in groups too large" in groups.notes[1]


def test_rows_that_repeat_by_chance_are_split_as_usual(load):
    bits = np.random.default_rng(0).integers(2, size=(400, 4))
    data = load(pd.DataFrame(bits, columns=list("abcy")))
    assert len(data.test) == 100
    assert "Only 8 of the 400 rows differ" in data.notes[0]


def test_copies_stay_in_one_split_in_every_format(load, tmp_path):
    values = np.tile(np.random.default_rng(0).integers(1, 255, (20, 4), np.uint8), (3, 1))
    labels = np.arange(60) % 2
    dump_svmlight_file(values / 1, labels, str(tmp_path / "a.svm"))
    views = np.empty(1, dtype=object)
    views[0] = values
    savemat(tmp_path / "a.mat", {"X": views, "Y": labels})
    for number, (row, label) in enumerate(zip(values, labels, strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(row.reshape(2, 2)).save(tmp_path / f"photos/{label}/{number}.png")
    for data in (
        load(pd.DataFrame(values, columns=list("abcd")).assign(y=labels, id=range(60))),
        Libsvm(path=tmp_path / "a.svm", clients=1).load(),
        Multiview(path=tmp_path / "a.mat").load(),
        ImageFolder(path=tmp_path / "photos", clients=1).load(),
    ):
        assert shared_between_splits(data) == 0
        assert "60 rows repeat" in data.notes[-1]


def test_a_given_test_set_is_kept_and_its_copies_are_counted(tmp_path):
    for split, shades in (("train", range(0, 200, 10)), ("test", (0, 10, 20, 205))):
        for number, shade in enumerate(shades):
            (folder := tmp_path / split / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), shade).save(folder / f"{number}.png")
    data = ImageFolder(path=tmp_path).load()
    assert len(data.test) == 4
    assert data.notes == ("3 test images repeat a training image, which raises the accuracy.",)


@given(st.lists(st.integers(1, 4), min_size=30, max_size=60), st.integers(0, 99))
def test_a_grouped_split_has_every_row_once_and_keeps_its_shares(sizes, seed):
    groups = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows = split_rows(groups % 2, seed, groups=groups)
    assert sorted(np.concatenate(rows)) == list(range(len(groups)))
    assert sum(len(set(groups[part])) for part in rows) == len(sizes)
    assert len(rows.test) == pytest.approx(len(groups) / 4, abs=2.5)


def split_keeping_copies(shares, labels, seed):
    groups = groups_of_shares(shares)
    rows = split_rows(labels, seed, groups=groups.numbers)
    return rows, groups.largest


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_plain_shares_are_split_with_their_copies_together(form):
    values = np.random.default_rng(0).normal(size=(200, 4))
    labels = np.arange(200) % 2
    rows, largest = split_keeping_copies([form(values[:, :2]), values[:, 2:]], labels, seed=3)
    assert largest == 1
    for found, usual in zip(rows, split_rows(labels, 3), strict=True):
        np.testing.assert_array_equal(found, usual)

    original = np.arange(200) % 50
    shares = [form(values[original, :2]), np.ones((200, 1, 2, 2))]
    rows, largest = split_keeping_copies(shares, labels, seed=3)
    assert largest == 4
    assert sum(len(set(original[part])) for part in rows) == 50


def test_the_largest_group_counts_one_person_s_rows_in_every_split(load):
    frame, person = visits(150, 4)
    assert load(frame).largest_group == 1
    assert load(frame.assign(patient=person)).largest_group == 4
    # A group that is too large for one split still counts.
    crowded = load(frame.assign(id=np.where(person < 75, 0, person)))
    assert crowded.largest_group == 300


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.integers(0, 99))
def test_a_grouped_split_tests_every_class_that_has_two_groups(rare, seed):
    classes = np.repeat(np.arange(len(rare) + 1), [20, *rare])
    sizes = np.random.default_rng(seed).integers(1, 12, len(classes))
    groups = np.repeat(np.arange(len(classes)), sizes)
    labels = classes[groups]
    rows = split_rows(labels, seed, groups=groups)
    assert set(labels[rows.train]) == set(labels)
    assert set(labels[rows.test]) == set(np.flatnonzero(np.bincount(classes) > 1))
    assert sum(len(set(groups[part])) for part in rows) == len(classes)
