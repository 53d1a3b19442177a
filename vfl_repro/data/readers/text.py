"""From bytes to text."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import islice

from vfl_repro.errors import UserError

# What spreadsheets and editors save in.
ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "latin-1",
    "cp1252",
    "cp1250",
    "cp1251",
    "cp1253",
    "cp1254",
    "cp1255",
    "cp1256",
    "cp1257",
    "cp874",
    "mac_roman",
    "koi8_r",
    "gb18030",
    "big5",
    "cp932",
    "euc_jp",
    "cp949",
)

SAMPLE_LINES = 2_000


def require_encoding(name: object) -> str:
    try:
        b"text".decode(str(name), errors="ignore")
    except (LookupError, ValueError):
        raise UserError(
            f"dataset.encoding={name} is not known. Use a name such as utf-8, cp1252 or shift_jis."
        ) from None
    return str(name)


def find_encoding(content: bytes, source: object) -> str:
    """Python's name for the likeliest encoding."""
    import chardet

    guess = chardet.detect(_telling_bytes(content), include_encodings=ENCODINGS)
    if guess["encoding"] is None:
        raise UserError(f"{source} is not a text file. Check dataset and dataset.path.")
    return codecs.lookup(guess["encoding"]).name


def _telling_bytes(content: bytes) -> bytes:
    """The cells beyond ASCII. Among a table's numbers and codes they would count for nothing."""
    if b"\0" in content:  # UTF-16 and UTF-32 cannot be cut at single bytes
        return content
    lines = islice((line for line in io.BytesIO(content) if not line.isascii()), SAMPLE_LINES)
    cells = (cell for line in lines for cell in re.split(rb"[,;\t\r\n]", line))
    return b" ".join(cell for cell in cells if not cell.isascii())


def text_lines(content: bytes, encoding: str, source: object) -> Iterator[str]:
    try:
        content.decode(encoding)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(
            f"{source}, line {line}: this is not valid {encoding} text. Set dataset.encoding, or "
            "save the file as UTF-8."
        ) from None
    return io.TextIOWrapper(io.BytesIO(content), encoding, newline="")
