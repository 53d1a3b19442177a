"""Categories and classes. They are text: 3.1 is not 3.10, and 007 is not 7."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from vfl_repro.data.tables.grid import TEXT, Grid, matching
from vfl_repro.data.tables.numbers import LARGEST_EXACT, PLAIN, is_plain, spell_numbers
from vfl_repro.data.tables.schema import ColumnSchema
from vfl_repro.errors import UserError

TRUTH = r"(?i:yes|no|true|false|y|n|t|f)"
CODES_BESIDE = {"NA": r"[A-Z]{2,5}", "Na": r"[A-Z][a-z]", "na": r"[a-z]{2}"}  # EU, Ca, de
LOST_IN_PANDAS = ("None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "<NA>", "#N/A")
SLIP_SHARE = 0.1  # of a word's commonest spelling: a rarer one is a typing error
AS_TEXT = "Give the file's path, or read it with dtype=str and keep_default_na=False."


def word(text: str) -> str:
    """What "Paris", "PARIS" and "paris." have in common."""
    plain = unicodedata.normalize("NFKC", text).removesuffix(".")
    return plain.casefold() if len(plain) > 1 else plain  # the codes a and A may well differ


def marks_that_are_values(distinct: pd.Series) -> set[str]:
    """What looks like a missing cell but is one of the values: - beside +, or NA beside EU."""
    values = {"-"} if (distinct == "+").any() else set()
    others = distinct[~matching(distinct, f"{TRUTH}|(?i:na|nan|null)")]
    for mark, code in CODES_BESIDE.items():
        if matching(others, code).any():
            values.add(mark)
    return values


def spellings(counts: Mapping[str, int]) -> list[list[str]]:
    """The spellings of each word, the commonest first."""
    by_word: dict[str, list[str]] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        by_word.setdefault(word(text), []).append(text)
    return list(by_word.values())


def is_any_case(counts: Mapping[str, int]) -> bool:
    """Whether case is chance, as in Yes and yes. It has a meaning in hid and hId, or Rr and rr."""
    common = [
        group
        for group in spellings(counts)
        if len(group) > 1 and counts[group[1]] > max(1, SLIP_SHARE * counts[group[0]])
    ]
    texts = [text for group in common for text in group]
    usual = all(
        text in (text.lower(), text.upper(), text.title(), text.capitalize()) for text in texts
    )
    has_words = any(len(text) > 2 or word(text) in ("no", "ok") for text in texts)
    return not common or (usual and has_words)


def name_categories(counts: Mapping[str, int], column: ColumnSchema, grid: Grid) -> dict[str, str]:
    """The category of each text. One that the column was fitted on is spelt as it was then."""
    names = {text: text for text in counts}
    if column.any_case:
        names = {text: group[0] for group in spellings(counts) for text in group}
    declared = grid.declared.get(column.name)
    is_declared_text = grid.is_exact and declared is not None and declared.type != "number"
    if not is_declared_text and all(re.fullmatch(r"-?\d+\.0", text) for text in counts):
        # Pandas saves whole numbers like this once one is missing.
        names = {text: text.removesuffix(".0") for text in counts}
    if column.categories:
        names |= _match_fitted(counts, column, grid)
    return names


def lost_category(distinct: Collection[str], column: ColumnSchema, grid: Grid) -> str | None:
    """The category that the NaNs of a frame stand for, since pandas reads "None" and "NA" so."""
    if column.name not in grid.has_nan:
        return None
    lost = [name for name in column.categories or () if name in LOST_IN_PANDAS]
    if not lost or any(name in distinct for name in lost):
        return None
    if len(lost) > 1 or column.has_gaps:
        raise UserError(
            f"{grid.source} has NaN in the column {column.name!r}, which could be a missing cell "
            f"or the category {lost[0]!r}. {AS_TEXT}"
        )
    return lost[0]


def in_order(names: Collection[str]) -> tuple[str, ...]:
    """By value if all are numbers, and otherwise by the alphabet."""
    texts = sorted(names, key=lambda text: (word(text), text))
    numbers = as_numbers(texts)
    if numbers is None:
        return tuple(texts)
    return tuple(texts[place] for place in np.argsort(numbers, kind="stable"))


def as_numbers(names: Sequence[str]) -> np.ndarray | None:
    """The names' values, if all are numbers."""
    spelled = spell_numbers(pd.Series(names, dtype=TEXT)).str.replace(",", ".")
    return spelled.to_numpy(object).astype(float) if matching(spelled, PLAIN).all() else None


def _match_fitted(texts: Collection[str], column: ColumnSchema, grid: Grid) -> dict[str, str]:
    """The fitted category of each text that has one."""
    fitted = set(column.categories or ())
    declared = grid.declared.get(column.name)
    are_numbers = declared is not None and declared.type == "number"
    are_floats = grid.cells[column.name].dtype != TEXT
    lost_spelling = are_numbers or (grid.is_retyped and not (declared and declared.type == "text"))
    by_word = {word(name): name for name in sorted(fitted)} if column.any_case else {}
    by_value: dict[object, list[str]] = {}
    for name in sorted(fitted):
        by_value.setdefault(_value(name), []).append(name)
    matches = {}
    for text in texts:
        alike = by_value.get(_value(text), []) if lost_spelling else []
        is_rounded = are_floats and abs(float(text)) >= LARGEST_EXACT and text not in fitted
        if is_rounded or (len(alike) > 1 and (are_numbers or text not in fitted)):
            raise UserError(
                f"{grid.source} holds the column {column.name!r} as numbers or flags, so that "
                f"{text} could be one of several categories. {AS_TEXT}"
            )
        if text in fitted:
            matches[text] = text
        elif alike:
            matches[text] = alike[0]
        elif word(text) in by_word:
            matches[text] = by_word[word(text)]
    return matches


def _value(text: str) -> object:
    """What is left of a number or a flag once its spelling is lost. Other text stays as it is."""
    if text.lower() in ("true", "false"):
        return text.lower()
    number = text.replace(",", ".")
    return Decimal(number) if is_plain(number) else text
