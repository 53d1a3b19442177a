"""Numbers as people write them: 1,234.5 or 1.234,5 or (12) or $7."""

import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa

from vfl_repro.data.tables.grid import TEXT, matching
from vfl_repro.data.tables.schema import DecimalMark

PLAIN = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:inf|infinity))"
EITHER_WAY = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
EXPONENT = r"(?:[eE][+-]?\d+)?"
# Each decimal mark's numbers, with thousands in threes or in Indian groups.
STYLES: dict[DecimalMark, str] = {
    "point": rf"[+-]?(?:[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}}|\d+)?(?:\.\d*)?{EXPONENT}",
    "comma": rf"[+-]?(?:[1-9]\d{{0,2}}(?:\.\d{{3}})+|\d+)?(?:,\d+)?{EXPONENT}",
}
LONGEST_NUMBER = 100  # characters
LARGEST_EXACT = 2**53  # whole numbers from here on do not fit a float
MONEY = r"[$€£¥₹₩₽]"
WITH_UNIT = re.compile(
    rf"(?P<sign>[+-]?)(?P<before>(?:[A-Z]{{0,2}}{MONEY})?) ?(?P<number>[+-]?[\d.,]*\d) ?"
    rf"(?P<after>(?:{MONEY}|%|(?<= )[^\W\d_]{{1,8}}|kg|km|cm|mm|mg|ml|ms|°[CF]?)?)"
)


def is_plain(text: str) -> bool:
    return bool(re.fullmatch(PLAIN, text))


def spell_numbers(cells: pd.Series) -> pd.Series:
    """Cells with ordinary digits and signs, and without a unit that all the numbers share."""
    return split_unit(cells)[0]


def split_unit(cells: pd.Series) -> tuple[pd.Series, str | None]:
    """`spell_numbers`, and the unit that it took off."""
    odd = ~matching(cells, rf"{PLAIN}|[+-]?[\d.,]*\d")
    if not odd.any():
        return cells, None
    codes, distinct = pd.factorize(cells[odd])
    texts = [_ordinary(text) if len(text) <= LONGEST_NUMBER else text for text in distinct]
    parts = [WITH_UNIT.fullmatch(text) for text in texts]
    units = {match["before"] + " " + match["after"] for match in parts if match}
    has_bare = " " in units or not odd.all()
    units.discard(" ")
    unit = units.pop().strip() if len(units) == 1 else None
    if unit and has_bare and not is_currency(unit):
        unit = None
    if unit:
        texts = [
            match["sign"] + match["number"] if match else text
            for match, text in zip(parts, texts, strict=True)
        ]
    spelled = cells.copy()
    spelled[odd] = pd.array(texts, dtype=TEXT)[codes]
    return spelled, unit


def is_currency(unit: str) -> bool:
    """Beside bare numbers, "5 k" is no 5, but "$5" is."""
    return bool(re.search(MONEY, unit))


def _ordinary(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("∞", "inf")
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)  # of other scripts
    if re.fullmatch(r"\D{0,3}\d{1,3}([ '’]\d{3})+([.,]\d+)?\D{0,9}", text):
        text = re.sub(r"(?<=\d)[ '’](?=\d)", "", text)
    if negative := re.fullmatch(r"\((.*\d.*)\)|([^-]*\d)-", text):
        return "-" + (negative[1] or negative[2])
    return text


def decimal_marks(spelled: pd.Series) -> set[DecimalMark]:
    """The decimal marks that these cells prove, as 0.5 and 1,234,567 prove the point."""
    marked = spelled[matching(spelled, ".*[.,].*") & ~matching(spelled, EITHER_WAY)]
    return {mark for mark in STYLES if _fits(marked, mark).any()}


def _fits(spelled: pd.Series, mark: DecimalMark) -> np.ndarray:
    has_digit = matching(spelled, r"[+-]?[.,]?\d.*")
    return matching(spelled, STYLES[mark]) & has_digit


def is_number(spelled: pd.Series) -> np.ndarray:
    numeric = matching(spelled, PLAIN)
    return numeric if numeric.all() else numeric | _fits(spelled, "point") | _fits(spelled, "comma")


def parse_numbers(spelled: pd.Series, mark: DecimalMark | None) -> np.ndarray:
    """The values of cells that are all numbers. `mark` starts the decimals of those in doubt."""
    if mark != "comma" and not matching(spelled, ".*,.*|.*[.].*[.].*").any():
        return _floats(spelled)
    with_comma = _fits(spelled, "comma") & ~_fits(spelled, "point")
    if mark == "comma":
        with_comma |= matching(spelled, EITHER_WAY)
    plain = spelled.str.replace(",", "")
    if with_comma.any():
        plain[with_comma] = spelled[with_comma].str.replace(".", "").str.replace(",", ".")
    return _floats(plain)


def _floats(plain: pd.Series) -> np.ndarray:
    return pa.array(plain.array).cast(pa.float64()).to_numpy(zero_copy_only=False)
