"""Reading a column's cells as the type that its schema gives."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from vfl_repro.data.names import listing
from vfl_repro.data.tables import categories, dates, numbers
from vfl_repro.data.tables.grid import TEXT, Grid, matching
from vfl_repro.data.tables.schema import ColumnSchema, DecimalMark
from vfl_repro.errors import UserError

MISSING = r"(?i:|na|n/a|n\.a\.|nan|nat|<na>|null|\\n|\?|-+|–|—|\.|#[a-z/0]+[!?]|#n/a)"
NO_NUMBER = r"(?i:none|missing|unknown)"  # a real category in a column of text


@dataclass(frozen=True)
class ParsedColumn:
    """A column's values.

    Args:
        schema: The column, with what reading it has settled, such as its decimal mark.
        values: Numbers, or each row's place among the `categories`. NaN is a missing cell.
        categories: Those that this file has.
    """

    schema: ColumnSchema
    values: np.ndarray
    categories: tuple[str, ...] = ()

    def take(self, rows: np.ndarray | slice) -> "ParsedColumn":
        return replace(self, values=self.values[rows])


@dataclass
class ColumnReader:
    """Reads the columns of one file.

    Args:
        grid: The file's cells. Notes on their reading are added to its own.
        decimal: The decimal mark that the user stated.
        missing: The marks of a missing cell that the user stated.
        trained_marks: The decimal marks of the file that the schema was fitted on.
        rows: Which rows are wanted, such as those of a join. The others still show how the file
            writes its numbers and dates.
    """

    grid: Grid
    decimal: DecimalMark | None = None
    missing: tuple[str, ...] | None = None
    trained_marks: frozenset[str] = frozenset()
    rows: np.ndarray | slice = field(default_factory=lambda: slice(None))

    def read(self, column: ColumnSchema) -> ParsedColumn:
        """The column's values in the wanted rows."""
        return self.read_whole(column).take(self.rows)

    def read_whole(self, column: ColumnSchema) -> ParsedColumn:
        """The column's values in all of the file's rows."""
        declared = self.grid.declared.get(column.name)
        if declared and declared.role == "left out":
            raise UserError(
                f"The column {column.name!r} of {self.grid.source} cannot be used: "
                f"{declared.reason}. Leave it out."
            )
        if column.type == "category":
            return self._categories(column)
        cells = self.grid.cells[column.name]
        if column.type == "number" and cells.dtype != TEXT:
            values = self._stored_numbers(column)
        else:
            known = self.measured(column.name)
            parsed, column = self._parse(known, column)
            values = pd.Series(parsed, known.index).reindex(cells.index).to_numpy(np.float64)
        if (huge := np.abs(values) > np.finfo(np.float32).max).any():
            line = cells.index[huge][0]
            raise UserError(
                f"{self.grid.where(line, column.name)}: {str(cells[line])!r} is infinite or too "
                "large. Replace it with a number, or leave the cell empty."
            )
        return ParsedColumn(column, values)

    def measured(self, name: str) -> pd.Series:
        """The cells that are not missing, if the column holds numbers, dates or times."""
        cells = self.grid.text(name)
        absent = matching(cells, f"{MISSING}|{NO_NUMBER}")
        if self.missing:
            absent |= cells.isin(self.missing).to_numpy(bool)
        return cells[~absent] if absent.any() else cells

    def counts(self, column: ColumnSchema) -> dict[str, int]:
        """How often each text occurs that is not missing, if the column holds categories."""
        counts = self.grid.text(column.name).value_counts()
        distinct = pd.Series(counts.index, dtype=TEXT)
        if self.missing is not None or self.grid.is_exact:
            absent = distinct.isin(["", *(self.missing or ())]).to_numpy(bool)
        else:
            values = categories.marks_that_are_values(distinct) | set(column.categories or ())
            absent = matching(distinct, MISSING) & ~distinct.isin(values - {""}).to_numpy(bool)
        return counts[~absent].to_dict()

    def _categories(self, column: ColumnSchema) -> ParsedColumn:
        counts = self.counts(column)
        if column.any_case is None:
            any_case = not self.grid.is_exact and categories.is_any_case(counts)
            column = replace(column, any_case=any_case)
        names = categories.name_categories(counts, column, self.grid)
        if lost := categories.lost_category(counts, column, self.grid):
            names[""] = lost
        ordered = categories.in_order(set(names.values()))
        places = {name: place for place, name in enumerate(ordered)}
        codes, distinct = pd.factorize(self.grid.text(column.name))
        place_of = [places[names[text]] if text in names else np.nan for text in distinct.tolist()]
        return ParsedColumn(column, np.array(place_of, dtype=np.float64)[codes], ordered)

    def note_spellings(self, column: ColumnSchema) -> None:
        """Say how spellings of one word were taken, unless the file or the user declared it."""
        counts = self.counts(column)
        alike = [group for group in categories.spellings(counts) if len(group) > 1]
        if alike and not self.grid.is_exact:
            examples = f"In {column.name!r}, spellings such as {listing(alike[0], 3)}"
            if categories.is_any_case(counts):
                result = "count as one value. dataset.categorical keeps them apart."
            else:
                result = "count as different values."
            self.grid.notes.append(f"{examples} {result}")

    def _stored_numbers(self, column: ColumnSchema) -> np.ndarray:
        values = self.grid.cells[column.name].to_numpy(np.float64)
        in_thousands = column.decimal == "comma" and column.whole and self.grid.is_retyped
        if in_thousands and (np.nan_to_num(values) % 1).any():
            raise UserError(
                f"{self.grid.source} has fractions in the column {column.name!r}, where the file's "
                f"1.234 was a whole number. {categories.AS_TEXT}"
            )
        marks = [float(mark) for mark in self.missing or () if numbers.is_plain(mark)]
        return np.where(np.isin(values, marks), np.nan, values)

    def _parse(self, cells: pd.Series, column: ColumnSchema) -> tuple[np.ndarray, ColumnSchema]:
        """The values of cells that are not missing, and the column with what they settled."""
        if cells.empty:
            return np.empty(0), column
        if column.type == "number":
            return self._parse_numbers(cells, column)
        if column.type == "time":
            values = dates.parse_times(cells)
        else:
            values, column = self._parse_dates(cells, column)
        self._refuse_strays(cells, ~np.isnan(values), column)
        return values, column

    def _parse_dates(
        self, cells: pd.Series, column: ColumnSchema
    ) -> tuple[np.ndarray, ColumnSchema]:
        """A file's own format wins over that of the file which the column was fitted on."""
        declared = self.grid.declared.get(column.name)
        is_stated = column.date_format is not None and not column.is_fitted
        if declared is None or declared.type != "date" or is_stated:
            return dates.parse_dates(cells, column, self.grid)
        as_declared = replace(column, date_format=declared.date_format)
        values, settled = dates.parse_dates(cells, as_declared, self.grid)
        return values, column if column.is_fitted else settled

    def _parse_numbers(
        self, cells: pd.Series, column: ColumnSchema
    ) -> tuple[np.ndarray, ColumnSchema]:
        spelled, unit = numbers.split_unit(cells)
        self._refuse_strays(cells, numbers.is_number(spelled), column)
        if not column.is_fitted:
            column = replace(column, unit=unit)
        elif unit and unit != column.unit and (column.unit or not numbers.is_currency(unit)):
            trained = repr(column.unit) if column.unit else "no unit"
            raise UserError(
                f"The column {column.name!r} of {self.grid.source} is in {unit!r}, where training "
                f"had {trained}. Convert the values, and write them as in training."
            )
        proven = numbers.decimal_marks(spelled)
        mark = self.decimal or (next(iter(proven)) if len(proven) == 1 else None)
        doubtful = spelled[matching(spelled, numbers.EITHER_WAY)]
        if mark is None and len(doubtful):
            mark = self._likely_mark(doubtful, column, is_mixed=bool(proven))
        values = numbers.parse_numbers(spelled, mark)
        return values, replace(column, decimal=column.decimal or mark)

    def _likely_mark(
        self, doubtful: pd.Series, column: ColumnSchema, is_mixed: bool
    ) -> DecimalMark:
        """The decimal mark of cells such as 1,234, in a column whose other cells do not show it."""
        marks = set() if is_mixed else self._file_marks
        saved_another_way = len(marks) == 1 and marks.isdisjoint(self.trained_marks)
        if column.decimal and not saved_another_way:
            return column.decimal
        if len(marks) == 1:
            return next(iter(marks))
        commas = doubtful.str.contains(",")
        if self.grid.decimal and not commas.any():
            return self.grid.decimal
        line = commas.idxmax()
        raise UserError(
            f"{self.grid.where(line, column.name)}: {doubtful[line]!r} could have decimals or "
            "thousands. Say which mark starts decimals: dataset.decimal=point or comma."
        )

    @cached_property
    def _file_marks(self) -> set[DecimalMark]:
        """The decimal marks that the file's numeric columns prove."""
        marks: set[DecimalMark] = set()
        for name, cells in self.grid.cells.items():
            if cells.dtype == TEXT:
                spelled = numbers.spell_numbers(self.measured(name))
                if numbers.is_number(spelled).all():
                    marks |= numbers.decimal_marks(spelled)
        return marks

    def _refuse_strays(self, cells: pd.Series, fits: np.ndarray, column: ColumnSchema) -> None:
        if fits.all():
            return
        line = cells.index[~fits][0]
        form = column.date_format or column.date_order
        expected = f"a {column.type}"
        if column.type == "date" and form:
            expected += f" of the form {form}"
        fix = "Correct or empty the cell."
        if not column.is_fitted:
            fix = (
                "Correct or empty the cell, list it in dataset.missing, or name the column in "
                "dataset.categorical or dataset.drop."
            )
        if not self.grid.has_header and line == cells.index[0]:
            fix += " If this row names the columns, leave dataset.header out."
        raise UserError(
            f"{self.grid.where(line, column.name)}: {cells[line][:60]!r} is not {expected}. {fix}"
        )
