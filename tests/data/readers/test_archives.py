import gzip
import io
import tarfile
import zipfile

import pytest

from vfl_repro.data import Libsvm, Table, limits
from vfl_repro.data.readers.archives import members
from vfl_repro.errors import UserError


def zip_of(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


@pytest.mark.parametrize("name", ["../out", "a/../../out", "/out", "..\\out", "C:\\out"])
def test_a_path_that_leaves_the_archive_is_refused(write, tar_of, name):
    for pack in (tar_of, zip_of):
        with pytest.raises(UserError, match="leaves the archive's folder"):
            list(members(write(pack({"fine": b"1", name: b"2"})), lambda _: False))


def test_a_link_in_an_archive_is_refused(tmp_path):
    entry = tarfile.TarInfo("link")
    entry.type, entry.linkname = tarfile.SYMTYPE, "../out"
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(entry)
    with pytest.raises(UserError, match="link"):
        list(members(tmp_path / "a.tar", lambda _: True))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda text: zip_of({"a.csv": text})])
def test_the_size_limit_holds_for_what_a_file_unpacks_to(write, monkeypatch, pack):
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    path = write(pack(b"1 1:1\n" * 10_000))
    for dataset in (Table(path=path, label="y"), Libsvm(path=path)):
        with pytest.raises(UserError, match="size limit"):
            dataset.load()


def test_a_zipped_table_is_read_unless_it_is_one_of_several(write, loans, assert_same):
    text = loans.to_csv(index=False)
    zipped = write(zip_of({"a.csv": text, "__MACOSX/._a.csv": "x"}), "a.zip")
    assert_same(*(Table(path=path, label="outcome").load() for path in (zipped, write(text))))
    with pytest.raises(UserError, match="holds 2 files"):
        Table(path=write(zip_of({"a.csv": text, "b.csv": text})), label="outcome").load()
