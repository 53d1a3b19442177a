"""Downloads that are checked before anything uses them."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from vfl_repro.data import limits
from vfl_repro.errors import UserError
from vfl_repro.support import cache
from vfl_repro.support.progress import Advance, progress

TIMEOUT_SECONDS = 30
KIB = 1024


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
    download = partial(_download, remote.verify)
    pooch.retrieve(remote.url, remote.sha256, remote.filename, folder, downloader=download)
    return path


def _download(verify: Callable[[Path], None] | None, url: str, scratch: str, _: object) -> None:
    """Pooch moves `scratch` into place only if this returns and the checksum matches."""
    import pooch

    with Path(scratch).open("wb") as file, ExitStack() as stack:
        transfer = _Transfer(file, stack, f"Downloading {url.rsplit('/', 1)[-1]}, KiB")
        downloader = pooch.HTTPDownloader(transfer, chunk_size=64 * KIB, timeout=TIMEOUT_SECONDS)
        downloader(url, transfer, None)
    if verify:
        verify(Path(scratch))


class _Transfer:
    """Both pooch's output file and its progress bar, as only the file sees the true byte count."""

    def __init__(self, file: BinaryIO, stack: ExitStack, title: str) -> None:
        self.file, self.stack, self.title = file, stack, title
        self.total = 0  # pooch sets the announced size before the first write
        self.advance: Advance | None = None

    def write(self, chunk: bytes) -> None:
        before = self.file.tell()
        limits.require_bytes(max(self.total, before + len(chunk)), "the file")
        if self.advance is None:
            self.advance = self.stack.enter_context(progress(self.title, self.total // KIB))
        self.file.write(chunk)
        self.advance(self.file.tell() // KIB - before // KIB)

    def _ignore(self, *_: object) -> None: ...

    flush = update = reset = close = _ignore


def _cause(error: Exception) -> str:
    from requests import exceptions

    if isinstance(error, exceptions.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, exceptions.ChunkedEncodingError):
        return "the transfer was interrupted"
    if isinstance(error, exceptions.RequestException):
        return f"no connection ({type(error).__name__})"
    if "does not match the known hash" in str(error):
        return "the file has the wrong checksum and was deleted"
    return str(error).rstrip(".")
