"""One table, saved in many ways, gives one result."""

import gzip
import unicodedata
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from vfl_repro.data import Table
from vfl_repro.errors import UserError


def load(path, **keys):
    return Table(path=path, label="outcome", **keys).load()


def csv(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


SAVED = {
    "tabs": lambda frame: csv(frame, sep="\t"),
    "decimal commas": lambda frame: csv(frame, sep=";", decimal=","),
    "quoted decimal commas": lambda frame: csv(frame, decimal=","),
    "sep line": lambda frame: "sep=|\n" + csv(frame, sep="|"),
    "title": lambda frame: "Loans by outcome,,,,,,\n,,,,,,\n# Exported: today\n" + csv(frame),
    "group names": lambda frame: "Person,,,,,,Outcome\n" + csv(frame),
    "units row": lambda frame: csv(frame).replace("\n", "\nyears,$,kg,,,,\n", 1),
    "total and footer": lambda frame: csv(frame) + "Total,1,2,,,,3\nSource: the bank\n",
    "empty rows": lambda frame: csv(frame).replace("\n", "\n\n  \n,,,,,,\n"),
    "stray spaces": lambda frame: csv(frame, quoting=1).replace('","', '" , "'),
    "trailing separator": lambda frame: csv(frame).replace("\n", ",\n"),
    "joined files": lambda frame: csv(frame[:9]) + csv(frame[9:]),
    "row numbers": lambda frame: frame.to_csv(),
    "R's row names": lambda frame: frame.to_csv(index_label=False),
    "R's spaces": lambda frame: frame.to_csv(index_label=False, sep=" ", quoting=2),
    "windows": lambda frame: csv(frame).replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda frame: csv(frame).replace("\n", "\r"),
    "cp1252": lambda frame: csv(frame).encode("cp1252"),
    "mac roman": lambda frame: csv(frame).encode("mac_roman"),
    "utf-16": lambda frame: csv(frame, sep="\t").encode("utf-16"),
    "utf-16 unmarked": lambda frame: csv(frame).encode("utf-16-le"),
    "decomposed accent": lambda frame: csv(frame).replace(
        "ü", unicodedata.normalize("NFD", "ü"), 1
    ),
    "letter case": lambda frame: csv(frame).replace("Paris", "PARIS.", 1),
    "day first": lambda frame: csv(frame, date_format="%d/%m/%Y"),
    "month first": lambda frame: csv(frame, date_format="%m/%d/%Y"),
    "month names": lambda frame: csv(frame, date_format="%d %b %Y"),
    "gzip": lambda frame: gzip.compress(csv(frame).encode()),
    "parquet": lambda frame: frame.to_parquet(),
    "parquet categories": lambda frame: frame.astype({"city": "category"}).to_parquet(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_reads_like_the_clean_file(form, loans, write, assert_same):
    clean = csv(loans)
    if "parquet" in form:  # it stores a flag and not its spelling
        clean = clean.replace("True", "true").replace("False", "false")
    assert_same(load(write(SAVED[form](loans), "other")), load(write(clean)))


def test_the_sheet_with_the_label_is_found(loans, write, tmp_path, assert_same):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["Notes"]}).to_excel(book, sheet_name="notes")
        loans.to_excel(book, sheet_name="2024", index=False, startrow=3, startcol=2)
    clean = load(write(csv(loans)))
    assert_same(load(path), clean)
    with pd.ExcelWriter(path, mode="a") as book:
        loans[:20].to_excel(book, sheet_name="2025", index=False)
    with pytest.raises(UserError, match=r"'2024', '2025'.*dataset\.sheet"):
        load(path)
    assert_same(load(path, sheet=2024), clean)


def test_a_cell_far_from_the_table_is_refused(loans, tmp_path):
    for cell, message in (("K9", "row 9 has 11 cells"), ("XFD1048576", "size limit")):
        with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
            loans.to_excel(book, index=False)
            book.sheets["Sheet1"][cell] = "check"
        with pytest.raises(UserError, match=message):
            load(tmp_path / "book.xlsx")


@pytest.mark.parametrize(
    ("encoding", "label"),
    [
        ("cp1251", "результат"),
        ("cp932", "審査結果"),
        ("gb18030", "贷款结果"),
        ("cp1250", "spłata"),
        ("cp1252", "Größe"),
        ("mac_roman", "défaut"),
    ],
)
def test_a_legacy_encoding_is_found_and_named(loans, write, encoding, label):
    frame = loans.drop(columns="city").rename(columns={"outcome": label})
    data = Table(path=write(csv(frame).encode(encoding)), label=label).load()
    assert data.class_names == ("bad", "good")
    assert "dataset.encoding" in data.notes[0]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1250", ("Gdańsk", "Wrocław", "Łódź")),
        ("mac_roman", ("Genève", "Neuchâtel", "Zürich")),
        ("cp1252", ("España", "Perú")),
        ("cp1252", ("over £5", "under £5")),
    ],
)
def test_a_few_words_in_a_legacy_encoding_stay_as_written(loans, write, encoding, words):
    frame = loans.drop(columns="city").assign(outcome=(words * 20)[:40])
    assert load(write(csv(frame).encode(encoding))).class_names == words


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20].rsplit(",", 1)[0], "line 41 has . cells"),
        (lambda text: text.replace("good\n", "good,1\n", 1), r"line \d has 8 cells"),
        (lambda text: text.replace(",good\n", ',"good\n', 1), r"line \d: a quote is never closed"),
        (lambda text: text.replace("age", "city", 1), "two columns called 'city'"),
        (lambda text: text.split("\n")[0], "a header but no rows"),
        (lambda text: text.replace("age,", "", 1), "one name short"),
        (lambda text: "", "is empty"),
        (lambda text: gzip.compress(text.encode())[:-30], "truncated"),
        (lambda text: bytes(range(256)), "not a text file"),
    ],
)
def test_a_damaged_file_is_refused(loans, write, damage, message):
    with pytest.raises(UserError, match=message):
        load(write(damage(csv(loans))))


@pytest.mark.parametrize("index", [pd.RangeIndex(40), pd.Index(np.arange(40) ** 2)])
def test_parquet_s_types_are_kept(loans, write, index):
    frame = loans[["balance", "outcome"]].assign(
        zip=["01234", "1234", "NA", None] * 10,
        plan=pd.Categorical([10, 20] * 20),
        band=pd.arrays.IntervalArray.from_tuples([(0, 5), (5, 10)] * 20),
        waited=pd.to_timedelta(np.arange(40) * 90, "min"),
        month=loans.joined.dt.to_period("M"),
        code=pd.array([2**60, 2**60 + 1, None, 2**60] * 10, dtype="Int64"),
        tags=[["a"]] * 40,
    )
    frame.index = index.rename("ref")
    path = write(frame.to_parquet())
    schema = load(path, clients=1, scale=False, categorical="code").schema
    columns = {column.name: column for column in schema.columns}
    assert (columns["ref"].role, columns["tags"].role) == ("id", "left out")
    assert columns["zip"].categories == ("01234", "1234", "NA")
    assert columns["plan"].categories == ("10", "20")
    assert columns["band"].categories == ("(0, 5]", "(5, 10]")
    assert columns["code"].categories == (str(2**60), str(2**60 + 1))
    assert columns["month"].type == "date"
    (features,) = schema.apply(path).features.values()
    assert features[:, 8].tolist() == [1.5 * row for row in range(40)]
    np.testing.assert_array_equal(features, *schema.apply(frame).features.values())


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="needs pyarrow 18")
def test_a_uuid_is_an_id_under_any_name(loans, tmp_path):
    codes = pa.array([uuid.UUID(int=row // 2).bytes for row in range(40)], pa.uuid())
    parquet.write_table(pa.table(loans).append_column("who", codes), tmp_path / "t.parquet")
    data = load(tmp_path / "t.parquet")
    assert "who" not in [column.name for column in data.schema.features]
    assert data.largest_group == 2
