from dataclasses import replace

import pytest

from vfl_repro.data import downloads, limits
from vfl_repro.data.downloads import RETRIES, Remote, fetch
from vfl_repro.errors import UserError
from vfl_repro.support import cache

CONTENT = bytes(range(256)) * 1024


def downloaded():
    return [path.name for path in cache.folder("downloads").iterdir() if path.name != ".lock"]


def test_a_file_is_downloaded_once_with_progress(site, capsys):
    remote = site.publish("data.bin", CONTENT)
    assert fetch(remote).read_bytes() == fetch(remote).read_bytes() == CONTENT
    assert site.requests == ["data.bin"]
    assert "100%" in capsys.readouterr().err


def test_a_wrong_checksum_leaves_nothing(site):
    with pytest.raises(UserError, match=r"wrong checksum.*dataset\.path"):
        fetch(replace(site.publish("data.bin", CONTENT), sha256="0" * 64))
    assert downloaded() == []


@pytest.mark.parametrize("has_checksum", [True, False])
def test_an_interrupted_download_leaves_nothing_and_can_be_repeated(site, has_checksum):
    remote = site.publish("data.bin", CONTENT)
    remote = remote if has_checksum else Remote(remote.url)
    site.cut.append("data.bin")
    with pytest.raises(UserError, match="interrupted"):
        fetch(remote)
    assert downloaded() == []
    assert fetch(remote).read_bytes() == CONTENT


def test_a_broken_transfer_is_retried_a_few_times(site, monkeypatch):
    monkeypatch.setattr(downloads, "RETRIES", RETRIES)
    monkeypatch.setattr("time.sleep", lambda _: None)
    remote = site.publish("data.bin", CONTENT)
    site.cut += ["data.bin"] * 5
    with pytest.raises(UserError, match="interrupted"):
        fetch(remote)
    assert len(site.requests) == 3
    assert fetch(remote).read_bytes() == CONTENT
    assert len(site.requests) == 6


def test_damage_and_the_scraps_of_a_killed_download_are_replaced(site):
    remote = site.publish("data.bin", CONTENT)
    fetch(remote).write_bytes(CONTENT[:9])
    (cache.folder("downloads") / "tmpkilled").write_bytes(CONTENT[:9])
    assert fetch(remote).read_bytes() == CONTENT
    assert downloaded() == ["data.bin"]


def test_a_file_in_the_downloads_folder_is_reused(site):
    (cache.home() / "downloads").mkdir(parents=True)
    (cache.home() / "downloads/data.bin").write_bytes(CONTENT)
    assert fetch(site.publish("data.bin", CONTENT)).read_bytes() == CONTENT
    assert site.requests == []


def test_an_unwritable_cache_is_named(site):
    (cache.folder("downloads") / ".lock").mkdir()
    with pytest.raises(UserError, match=r"cache cannot be written.*VFL_REPRO_HOME"):
        fetch(site.publish("data.bin", CONTENT))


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
