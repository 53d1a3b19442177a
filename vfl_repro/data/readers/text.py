"""From bytes to text."""

import codecs
import io
from collections.abc import Iterator

from vfl_repro.errors import UserError

LOOK_LIKE_ASCII = ("hz", "utf-7")  # a cell such as ~{a~} or +AOk- would pass for them


def require_encoding(name: object) -> str:
    try:
        b"text".decode(str(name), errors="ignore")
    except (LookupError, ValueError):
        raise UserError(
            f"dataset.encoding={name} is not known. Use a name such as utf-8, cp1252 or shift_jis."
        ) from None
    return str(name)


def find_encoding(content: bytes, source: object, known_word: str = "") -> str:
    """Python's name for the likeliest encoding, of those that spell `known_word` if any does."""
    import chardet

    guesses = chardet.detect_all(
        content, ignore_threshold=True, max_bytes=len(content), exclude_encodings=LOOK_LIKE_ASCII
    )
    names = [codecs.lookup(guess["encoding"]).name for guess in guesses if guess["encoding"]]
    if not names:
        raise UserError(f"{source} is not a text file. Check dataset and dataset.path.")
    return max(names, key=lambda name: known_word in content[:100_000].decode(name, "ignore"))


def text_lines(content: bytes, encoding: str, source: object) -> Iterator[str]:
    try:
        content.decode(encoding)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(
            f"{source}, line {line}: this is not valid {encoding} text. Save the file as UTF-8."
        ) from None
    return io.TextIOWrapper(io.BytesIO(content), encoding, newline="")
