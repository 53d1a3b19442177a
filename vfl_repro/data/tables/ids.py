"""Telling a column that says who a row is about from one that describes them.

These are IDs, unless `dataset.id` names the one that groups the rows:

- `id`, UUIDs, a named Parquet index, phone numbers, and a count of the rows, also with gaps.
- Text with under 2 rows for each value, or over 100 values with up to 5 rows each.
- From 20 different values on: a column named for a person or a recording (`patient`, `subject#`,
  `file_name`), names of files, any `..._id`, `name` or `email` with up to 10 rows for each value,
  and text or a `..._code` whose few rows share a label.

Numbers are codes, and so categories, if they start with zeros, have 16 digits or more, or differ
only in final zeros (250.1 beside 250.10), unless the column is named as a measurement.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from vfl_repro.data.names import words
from vfl_repro.data.splits import NO_ID
from vfl_repro.data.tables.columns import MISSING, ColumnReader
from vfl_repro.data.tables.grid import UNNAMED, matching
from vfl_repro.data.tables.schema import ColumnSchema
from vfl_repro.errors import UserError

PERSON = "user|customer|client|patient|person|participant|subject|student|employee|member"
NUMBER = "no|nr|nbr|num|numb|number"
NUMBER_OF = rf"( ?(id|{NUMBER}|#|key|ref|name|\d))?"
ID_WORD = rf"(id|uuid|guid|({PERSON}|record|item)id)"
ROW_NAME = re.compile(rf"id|uuid|guid|idx|rowid|row ({NUMBER}|#)|unnamed: 0|index level 0")
ENDS_IN_ID = re.compile(rf"(^| ){ID_WORD}$")
ID_NAME = re.compile(rf"{ENDS_IN_ID.pattern}|^id [^\W\d]+$|^{UNNAMED} 1$")
HAS_ID_WORD = re.compile(rf"(^| ){ID_WORD}( |$)|^{UNNAMED} 1$")
OWN_NAME = re.compile(r"(full )?name|e ?mail")
PERSON_NAME = re.compile(rf"({PERSON}|subj|respondent)({NUMBER_OF}| code)")
RECORDING_NAME = re.compile(rf"(^| )(recording|file|session|clip|video|speaker|scan){NUMBER_OF}$")
CONTACT_NAME = re.compile(
    rf"(phone|(^| )(tel|telefon|mobile|fax|msisdn|ssn|iban|imei|passport|account|card)){NUMBER_OF}$"
)
CODE_NAME = re.compile(rf"(^| )({NUMBER}|key|code)$|#$|^index$")
CODE_LIST_NAME = re.compile(r"\b(code|icd|diag|diagnosis|dx|version)s?\d*\b")
MEASURE_NAME = re.compile(
    r"^(n|num|number of) | at$|\b(score|count|amount|total|sum|rate|ratio|age|price|cost|value"
    r"|balance|income|revenue|salary|size|length|weight|height|distance|volume|level|confidence"
    r"|attempt|byte|population|year|month|week|day|hour|minute|second|duration|time|timestamp|ts"
    r"|epoch|date|created|updated)s?\b"
)
STEPS_BY_ONE = re.compile(r"\b(year|age)s?\b")

LONG_NUMBER = r"[A-Z+(]{0,3}(?:[ ()./-]{0,2}\d){7}.*"
WITH_COUNTRY_CODE = r"\+[1-9](?: ?\d){8,14}"
FILE_NAME = r".+\.(?i:wav|mp[34]|flac|avi|png|jpe?g|tiff?|dcm|nii|edf|txt|csv|dat|mat|json|gz)"
SERIAL = r"\D*\d.*"

FEWEST_VALUES = 20  # fewer different values than this are a category
MANY_VALUES = 100
FEW_ROWS = 10  # for each value
FEW_TWINS = 2  # pairs such as 250.1 and 250.10
AGREEMENT = 0.75  # of the labels of a value's rows, from 0 for chance to 1 for always
UNLIKELY_REPEATS = 10  # random numbers that should repeat this often, but never do, are handed out


class Suspicion(NamedTuple):
    """Why a column looks like an ID. If that is not `certain`, the user has to decide."""

    reason: str
    certain: bool = True


def number_ids(cells: pd.Series) -> np.ndarray:
    """A number from 0 for each different text, and `NO_ID` for a missing cell."""
    return pd.factorize(cells.mask(matching(cells, MISSING)))[0]


@dataclass
class Clues:
    """What a column's name and cells say about whether it is an ID. Its type is settled."""

    reader: ColumnReader
    column: ColumnSchema
    labels: np.ndarray

    def from_name(self) -> Suspicion | None:
        """Needs no readable cells, since an ID may mix numbers and text."""
        name = self.name
        if self._names_a_measure():
            return None
        if ROW_NAME.fullmatch(name) or (ID_NAME.search(name) and self._has_id_counts()):
            if not self.has_fractions:
                return Suspicion("by its name")
            if ENDS_IN_ID.search(name):
                return Suspicion("it is named as an ID, but has fractions", certain=False)
        if HAS_ID_WORD.search(name) and self._has_id_counts() and not self.has_fractions:
            is_text = self.column.type == "category"
            return Suspicion("its name has the word ID", certain=is_text)
        if OWN_NAME.fullmatch(name) and self._has_id_counts() and not self.has_fractions:
            return Suspicion("by its name")
        if PERSON_NAME.fullmatch(name) and self.is_varied and not self.has_fractions:
            return Suspicion("named for a person")
        if RECORDING_NAME.search(name) and self.is_varied and not self.has_fractions:
            may_be_a_count = self.column.type == "number" and name.endswith(("session", "video"))
            return None if may_be_a_count else Suspicion("named for a recording")
        if CONTACT_NAME.search(name) and self.mostly(LONG_NUMBER) and not self.has_fractions:
            return Suspicion("phone or account numbers")
        if CODE_NAME.search(name) and not self.has_fractions:
            return self.from_labels()
        return None

    def from_labels(self) -> Suspicion | None:
        if self._has_few_rows_each() and self._gives_the_label_away():
            return Suspicion("each value has a few rows, of one class")
        return None

    def from_cells(self) -> Suspicion | None:
        if self.column.type == "category":
            return self._from_text()
        if self.numbers is None or self.has_fractions:
            return None
        counting = self._from_counting(self.numbers)
        if not MEASURE_NAME.search(self.name):
            return counting or self._from_digits(self.numbers)
        if counting and counting.certain and not STEPS_BY_ONE.search(self.name):
            return Suspicion("it is named as a measurement, but counts the rows", certain=False)
        return None

    def is_named_as_code(self) -> bool:
        """Such as `store_id`, whose numbers are no amounts."""
        is_named = HAS_ID_WORD.search(self.name) and not self._names_a_measure()
        return bool(is_named) and not self.has_fractions

    def from_spelling(self) -> Suspicion | None:
        """Why the cells are codes, which would lose their meaning if read as numbers."""
        is_declared = self.column.name in self.reader.grid.declared
        if self.column.type != "number" or is_declared or self._names_a_measure():
            return None
        known = self.cells[self.ids != NO_ID]
        is_named = bool(CODE_LIST_NAME.search(self.name))
        if is_named or matching(known, r"\d+").all():
            if matching(known, r"0\d.*").any():
                return Suspicion("its numbers start with zeros")
            if matching(known, r"\d{16,}").any():
                return Suspicion("its numbers are too long for amounts")
        if self.is_varied and not is_named:
            return None
        counts = known[matching(known, r"\d+\.\d*[1-9]0*")].value_counts()
        spellings = counts.index if is_named else counts.index[counts > 1]
        twins = spellings.str.rstrip("0").duplicated().sum()
        # Measurements that were written in two formats have a twin for most values.
        if twins and (is_named or twins <= FEW_TWINS):
            return Suspicion("some of its values differ only in final zeros", certain=is_named)
        return None

    @cached_property
    def name(self) -> str:
        return words(self.column.name)

    @cached_property
    def cells(self) -> pd.Series:
        return self.reader.grid.text(self.column.name).iloc[self.reader.rows]

    @cached_property
    def ids(self) -> np.ndarray:
        return number_ids(self.cells)

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many rows each value has."""
        return np.bincount(self.ids[self.ids != NO_ID])

    @property
    def is_varied(self) -> bool:
        return len(self.sizes) >= FEWEST_VALUES

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """Those of the whole file, without the missing ones. None if they cannot be read."""
        if self.column.type != "number":
            return None
        try:
            values = self.reader.read_whole(self.column).values
        except UserError:  # which is raised again if the column turns out to be a feature
            return None
        return values[~np.isnan(values)]

    @property
    def has_fractions(self) -> bool:
        if self.numbers is None:
            return self.column.type == "number" and self.mostly(r"[+-]?\d*[.,]\d+")
        return bool((self.numbers % 1).any())

    def mostly(self, pattern: str, share: float = 0.8) -> bool:
        """Whether more than this share of the cells that are not missing match."""
        known = self.cells[self.ids != NO_ID]
        return matching(known, pattern).sum() > share * len(known)

    def _names_a_measure(self) -> bool:
        if ENDS_IN_ID.search(self.name) or self.name.endswith(("phone", "phone number")):
            return False
        return self.column.type in ("date", "time") or bool(MEASURE_NAME.search(self.name))

    def _from_text(self) -> Suspicion | None:
        count = len(self.sizes)
        rows = self.sizes.sum()
        declared = self.reader.grid.declared.get(self.column.name)
        if declared and declared.type == "category":
            if self.is_varied and count > 0.9 * rows:
                return Suspicion("nearly every row has its own value")
            suspicion = self.from_labels()
            return suspicion and suspicion._replace(certain=False)
        if count > max(10, rows // 2) or (count > MANY_VALUES and rows <= 5 * count):
            return Suspicion("text with few repeats")
        if not self.is_varied:
            return None
        if self.mostly(FILE_NAME):
            return Suspicion("names of files")
        if suspicion := self.from_labels():
            return suspicion
        is_serial = self.mostly(SERIAL)
        is_even = self.sizes.std() < 0.25 * self.sizes.mean()  # as towns or jobs never are
        signs = sum([is_serial, is_even, count > MANY_VALUES])
        if rows < FEW_ROWS * count and signs >= 2:
            return Suspicion(f"it has {count:,} values with a few rows each", certain=False)
        if is_serial and self._gives_the_label_away():
            return Suspicion("the rows of each value are of one class", certain=False)
        return None

    def _from_counting(self, numbers: np.ndarray) -> Suspicion | None:
        distinct = np.unique(numbers)
        if len(distinct) < max(FEWEST_VALUES, 0.9 * len(numbers)):
            return None
        never_repeats = len(distinct) == len(numbers)
        next_in_line = np.mean(np.diff(distinct) == 1)
        if next_in_line >= (0.6 if never_repeats else 0.8):
            return Suspicion("it counts the rows")
        if never_repeats and CODE_NAME.search(self.name):
            return Suspicion("named as a number that no two rows share")
        expected_repeats = len(numbers) ** 2 / (2 * np.ptp(distinct))
        if never_repeats and next_in_line and expected_repeats >= UNLIKELY_REPEATS:
            return Suspicion("its whole numbers lie close together but never repeat", certain=False)
        return None

    def _from_digits(self, numbers: np.ndarray) -> Suspicion | None:
        if not len(numbers) or numbers.max() < 1e5 or not self._has_few_rows_each():
            return None
        if self.mostly(WITH_COUNTRY_CODE):
            return Suspicion("phone or account numbers")
        if matching(self.cells, r"0\d{6,}").any():
            return Suspicion("its long numbers start with zeros", certain=False)
        digits = np.floor(np.log10(np.maximum(numbers, 1))) + 1
        usual = np.median(digits)
        is_round = np.mean(numbers % 100 == 0) > 0.5
        if usual >= 9 and np.mean(digits == usual) >= 0.95 and not is_round:
            return Suspicion(f"its numbers have {usual:.0f} digits each", certain=False)
        return None

    def _has_few_rows_each(self) -> bool:
        return self.is_varied and self.sizes.sum() <= FEW_ROWS * len(self.sizes)

    def _has_id_counts(self) -> bool:
        """Whether there are too many values for a category such as `store_id`."""
        mostly_different = len(self.sizes) > len(self.ids) / 2
        return mostly_different or self._has_few_rows_each() or self._gives_the_label_away()

    def _gives_the_label_away(self) -> bool:
        """Whether many values repeat, and two rows with one value nearly always share the label."""
        if not self.is_varied or self.sizes.sum() < 2 * len(self.sizes):
            return False
        known = self.ids != NO_ID
        labels = self.labels[known]
        _, alike = np.unique(self.ids[known] * (labels.max() + 1) + labels, return_counts=True)
        agreement = (alike * (alike - 1)).sum() / (self.sizes * (self.sizes - 1)).sum()
        chance = ((np.bincount(labels) / len(labels)) ** 2).sum()
        return chance < 1 and (agreement - chance) / (1 - chance) >= AGREEMENT
