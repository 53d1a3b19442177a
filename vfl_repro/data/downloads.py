"""Downloads that are checked before anything uses them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from vfl_repro.data import limits
from vfl_repro.errors import UserError
from vfl_repro.support import cache

TIMEOUT_SECONDS = 30
RETRIES = 2  # for each mirror; pooch waits a second longer before each


@dataclass(frozen=True)
class Remote:
    """A file on the web. Where no SHA-256 is published, `verify` raises ValueError on a bad one."""

    url: str
    sha256: str | None = None
    verify: Callable[[Path], None] | None = None

    @property
    def filename(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def fetch(*mirrors: Remote) -> Path:
    """The file of the first mirror that is already here or that answers with the right content."""
    folder = cache.folder("downloads")
    failures = []
    for remote in sorted(mirrors, key=lambda remote: not (folder / remote.filename).exists()):
        try:
            with FileLock(folder / ".lock"):
                return _retrieve(remote, folder)
        except (OSError, ValueError) as error:
            failures.append(f"{remote.url}: {_cause(error)}")
    raise UserError(
        f"Cannot download {'; nor '.join(failures)}. "
        "Try again, or get the data another way and give it with dataset.path=PATH."
    )


def _retrieve(remote: Remote, folder: Path) -> Path:
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    for leftover in folder.glob("tmp*"):  # pooch's scratch file, from a process that was killed
        leftover.unlink()
    path = folder / remote.filename
    if remote.verify and path.exists():
        try:
            remote.verify(path)
        except ValueError:
            path.unlink()
    name = remote.filename
    store = pooch.Pooch(folder, "", {name: remote.sha256}, {name: remote.url}, RETRIES)
    return Path(store.fetch(name, downloader=partial(_download, remote.verify)))


def _download(verify: Callable[[Path], None] | None, url: str, scratch: str, _: object) -> None:
    """Pooch moves `scratch` into place only if this returns and the checksum matches."""
    import pooch

    hooks = {"response": _require_size}
    pooch.HTTPDownloader(True, 2**16, timeout=TIMEOUT_SECONDS, hooks=hooks)(url, scratch, None)
    if verify:
        verify(Path(scratch))


def _require_size(response: Any, **_: object) -> None:
    limits.require_bytes(int(response.headers.get("content-length", 0)), "the file")


def _cause(error: Exception) -> str:
    from requests import exceptions

    if isinstance(error, exceptions.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, exceptions.ChunkedEncodingError):
        return "the transfer was interrupted"
    if isinstance(error, exceptions.RequestException):
        return f"no connection ({type(error).__name__})"
    if isinstance(error, OSError):
        return f"the cache cannot be written ({error.strerror}); make room or set VFL_REPRO_HOME"
    if "does not match the known hash" in str(error):
        return "the file has the wrong checksum and was deleted"
    return str(error).rstrip(".")
