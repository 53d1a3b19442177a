import gzip
import io
import tarfile
import zipfile
from dataclasses import replace

import pytest

from vfl_repro.data import Libsvm, Table, limits
from vfl_repro.data.downloads import Remote, fetch
from vfl_repro.data.readers.archives import members
from vfl_repro.errors import UserError
from vfl_repro.support import cache, progress

CONTENT = bytes(range(256)) * 1024


def downloaded():
    return [path.name for path in cache.folder("downloads").iterdir() if path.name != ".lock"]


def test_a_file_is_downloaded_once_with_progress(site, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    remote = site.publish("data.bin", CONTENT)
    assert fetch(remote).read_bytes() == fetch(remote).read_bytes() == CONTENT
    assert site.requests == ["data.bin"]
    assert "256/256" in capsys.readouterr().err


def test_a_wrong_checksum_leaves_nothing(site):
    with pytest.raises(UserError, match=r"wrong checksum.*dataset\.path"):
        fetch(replace(site.publish("data.bin", CONTENT), sha256="0" * 64))
    assert downloaded() == []


@pytest.mark.parametrize("has_checksum", [True, False])
def test_an_interrupted_download_leaves_nothing_and_can_be_repeated(site, has_checksum):
    remote = site.publish("data.bin", CONTENT)
    remote = remote if has_checksum else Remote(remote.url)
    site.cut.add("data.bin")
    with pytest.raises(UserError, match="interrupted"):
        fetch(remote)
    assert downloaded() == []
    site.cut.clear()
    assert fetch(remote).read_bytes() == CONTENT


def test_damage_and_the_scraps_of_a_killed_download_are_replaced(site):
    remote = site.publish("data.bin", CONTENT)
    fetch(remote).write_bytes(CONTENT[:9])
    (cache.folder("downloads") / "tmpkilled").write_bytes(CONTENT[:9])
    assert fetch(remote).read_bytes() == CONTENT
    assert downloaded() == ["data.bin"]


def test_the_next_mirror_is_tried(site):
    gone = Remote(f"{site.url}gone.bin", "0" * 64)
    with pytest.raises(UserError, match="answered 404"):
        fetch(gone)
    assert fetch(gone, site.publish("data.bin", CONTENT)).read_bytes() == CONTENT


def test_a_download_past_the_limit_is_stopped(site, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(UserError, match="size limit"):
        fetch(site.publish("data.bin", CONTENT[:2000]))
    assert downloaded() == []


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
