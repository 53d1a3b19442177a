"""The bytes of a file, however it is compressed, and the files in a folder or an archive.

Nothing is ever unpacked to disk, or past the size limit.
"""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from vfl_repro.data import limits
from vfl_repro.errors import UserError

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}
ZIP_MAGIC = b"PK\x03\x04"

Wanted = Callable[[PurePosixPath], bool]
Members = Iterator[tuple[PurePosixPath, bytes]]


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Blame the file for whatever a parser raises: on damaged input that can be anything."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except PermissionError as error:
        raise UserError(f"{source} may not be read. Check its permissions.") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise UserError(
            f"{source} cannot be read as {kind}: it is truncated, damaged or of another format "
            f"({cause}). Save or download it again."
        ) from error


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of the data file itself.")
    limits.require_bytes(path.stat().st_size, path)


def read_bytes(path: Path) -> bytes:
    """The content of a plain, gzip, bzip2 or xz file, told apart by its first bytes."""
    content = io.BytesIO()
    with reading(path, "a data file"):
        require_file(path)
        with path.open("rb") as packed:
            file = _decompressed(packed)
            while chunk := file.read(2**20):
                limits.require_bytes(content.tell() + len(chunk), path)
                content.write(chunk)
    if not content.tell():
        raise UserError(f"{path} is empty. Save or download it again.")
    return content.getvalue()


def members(path: Path, wanted: Wanted) -> Members:
    """The name and content of each wanted file. Hidden files and macOS's leftovers are skipped."""

    def visible(name: PurePosixPath) -> bool:
        return not any(map(_is_hidden, name.parts)) and wanted(name)

    if path.is_dir():
        yield from _folder_members(path, visible)
        return
    with reading(path, "a tar or zip archive"):
        content = read_bytes(path)
        if content.startswith((b"Rar!", b"7z\xbc\xaf")):
            raise UserError(f"{path} is a RAR or 7z archive. Unpack it and give the folder.")
        read = _zip_members if content.startswith(ZIP_MAGIC) else _tar_members
        yield from read(content, path, visible)


def read_document(path: Path) -> bytes:
    """One file's content, also where it was zipped. A workbook, itself a zip, stays whole."""
    content = read_bytes(path)
    if not content.startswith(ZIP_MAGIC):
        return content
    with reading(path, "a workbook or zip archive"):
        if "[Content_Types].xml" in checked_zip(content, path).namelist():
            return content
    files = dict(members(path, lambda _: True))
    if len(files) != 1:
        listed = ", ".join(map(str, list(files)[:5]))
        raise UserError(
            f"{path} holds {len(files)} files ({listed}). Give the one with the data, "
            "unpacked; save a spreadsheet as .xlsx or .csv."
        )
    return files.popitem()[1]


def checked_zip(content: bytes, source: Path) -> zipfile.ZipFile:
    """A zip whose declared sizes are within the limit. `zipfile` never reads past them."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    limits.require_bytes(sum(entry.file_size for entry in archive.infolist()), source)
    for name in archive.namelist():
        _inside(name, source)
    return archive


def _decompressed(file: io.BufferedReader) -> Any:
    start = file.peek(10)
    for magic, decompress in DECOMPRESSORS.items():
        if start.startswith(magic):
            return decompress(file)
    return file


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _inside(name: str, source: Path) -> PurePosixPath:
    spelled = PureWindowsPath(name)  # knows both kinds of slash, and drives
    if spelled.anchor or ".." in spelled.parts:
        raise UserError(
            f"{source} holds the path {name!r}, which leaves the archive's folder. "
            "The archive is unsafe: get it again from its publisher."
        )
    return PurePosixPath(*spelled.parts)


def _zip_members(content: bytes, source: Path, wanted: Wanted) -> Members:
    archive = checked_zip(content, source)
    for entry in archive.infolist():
        name = _inside(entry.filename, source)
        if not entry.is_dir() and wanted(name):
            yield name, archive.read(entry)


def _tar_members(content: bytes, source: Path, wanted: Wanted) -> Members:
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        entries = archive.getmembers()
        limits.require_bytes(sum(entry.size for entry in entries), source)  # sparse files
        for entry in entries:
            name = _inside(entry.name, source)
            if entry.issym() or entry.islnk():
                raise UserError(
                    f"{source} holds the link {entry.name!r}, which could leave the archive's "
                    "folder. Pack the files themselves."
                )
            if entry.isfile() and wanted(name) and (file := archive.extractfile(entry)):
                yield name, file.read()


def _folder_members(root: Path, wanted: Wanted) -> Members:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}.") from error

    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}  # a link there would loop
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not _is_hidden(name) and (here / name).resolve() not in above
        )
        for file in sorted(files):
            name = PurePosixPath(*here.relative_to(root).parts, file)
            if wanted(name):
                require_file(here / file)
                with reading(here / file, "a file"):
                    content = (here / file).read_bytes()
                yield name, content
