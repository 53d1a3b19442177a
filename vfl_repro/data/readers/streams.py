"""Reading a file's bytes, whatever it is compressed with, within the size limit."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vfl_repro.data import limits
from vfl_repro.errors import UserError

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}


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
            start = packed.peek(10)
            opener = next((f for mark, f in DECOMPRESSORS.items() if start.startswith(mark)), None)
            file = opener(packed) if opener else packed
            while chunk := file.read(2**20):
                limits.require_bytes(content.tell() + len(chunk), path)
                content.write(chunk)
    if not content.tell():
        raise UserError(f"{path} is empty. Save or download it again.")
    return content.getvalue()
