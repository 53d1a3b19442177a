"""Finding the encoding of a text file."""

import codecs
import re

from vfl_repro.errors import UserError

BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What spreadsheets and editors save in, most common first.
LEGACY = ("cp1252", "cp1250", "cp1251", "gb18030", "cp932", "cp949", "big5", "cp1253", "cp1254")
LEGACY_RARE = ("mac_roman", "cp850", "cp1255", "cp1256", "cp1257", "cp874", "euc_jp", "koi8_r")
SAMPLE_BYTES = 2**18


def require_encoding(name: object) -> str:
    try:
        b"text".decode(str(name), errors="ignore")
    except (LookupError, ValueError):
        raise UserError(
            f"dataset.encoding={name} is not known. Use a name such as utf-8, cp1252 or shift_jis."
        ) from None
    return str(name)


def find_encoding(
    content: bytes, source: object, chosen: str | None = None, known_word: str = ""
) -> tuple[str, bool]:
    """An encoding that decodes all of `content`, and whether it is a guess."""
    marked = next((name for mark, name in BYTE_ORDER_MARKS if content.startswith(mark)), None)
    certain = marked or chosen or _unmarked_utf16(content[:1000])
    if certain is None and re.search(
        rb"[\x01-\x08\x0e-\x19].*[\x01-\x08\x0e-\x19]", content[:1000]
    ):
        raise UserError(f"{source} is not a text file. Check dataset and dataset.path.")
    try:
        content.decode(certain or "utf-8")
    except UnicodeError as error:
        if certain is None:
            return _guess(content, known_word), True
        before = content[: getattr(error, "start", 0)]
        line = before.count(b"\n") + 1
        raise UserError(
            f"{source}, line {line}: this is not valid {certain} text. Save the file as UTF-8."
        ) from None
    return certain or "utf-8", False


def _unmarked_utf16(start: bytes) -> str | None:
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _guess(content: bytes, known_word: str) -> str:
    from charset_normalizer import from_bytes

    lines = (line for line in content.splitlines() if not line.isascii())
    sample = b"\n".join(lines)[:SAMPLE_BYTES].rsplit(b"\n", 1)[0]
    candidates = [*LEGACY, *LEGACY_RARE]
    if not known_word.isascii():
        spelled = [name for name in candidates if known_word in sample.decode(name, "ignore")]
        candidates = spelled or candidates
    # Lone accents among ASCII letters are too few for a detector, and nearly always Western.
    if re.search(rb"[\x80-\xff]{3}", sample):
        words = b" ".join(dict.fromkeys(re.findall(rb"[@-\xff]*[\x80-\xff][@-\xff]*", sample)))
        detected = from_bytes(words, cp_isolation=candidates)
        candidates = [match.encoding for match in detected] + candidates
    return next((name for name in candidates if _decodes(content, name)), "latin-1")


def _decodes(content: bytes, encoding: str) -> bool:
    try:
        content.decode(encoding)
    except UnicodeError:
        return False
    return True
