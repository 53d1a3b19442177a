"""A table's schema: what each column is for, how it is read, and how it becomes features.

Reading a table has two steps. `settle.py` gives each column a role and a type, and `features.py`
applies them. A schema that was fitted on training rows gives the same features on any later file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import yaml
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from vfl_repro.data.names import listing
from vfl_repro.data.types import Coding
from vfl_repro.errors import UserError
from vfl_repro.support.files import write_text

if TYPE_CHECKING:
    from vfl_repro.data.tables.features import TableSource

VERSION = 1
HEADING = """\
# How each column is read. Edit this file and give it back as dataset.schema=FILE.
# role: label, id, group, feature or left out. type: number, date, time or category.
# Delete a column's categories, or its mean, to have it fitted again.
"""
TYPE_TITLES = {"number": "Numbers", "date": "Dates", "time": "Times", "category": "Categories"}
ROLE_TITLES = {"id": "ID", "group": "Kept in one split by", "left out": "Left out"}
RULES = ConfigDict(extra="forbid", allow_inf_nan=False)

Role = Literal["label", "id", "group", "feature", "left out"]
ColumnType = Literal["number", "date", "time", "category", "text"]
DecimalMark = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy", "ymd"]
DriftKind = Literal["new category", "far outside", "missing"]
Year = Annotated[int, Field(ge=1800, le=2200)]


@dataclass(frozen=True)
class ColumnSchema:
    """One column. What is None is not settled or fitted yet, or does not apply to its type.

    Args:
        name: As in the file's header.
        role: An "id" names one row, and a "group" names rows that stay in one split.
        type: A "date" becomes days since 1970, and a "time" hours. "text" has not been read.
        reason: Why it has this role and type.
        party: The client that holds it or, with a file for each party, whose file has it.
        key: Whether `dataset.id` names it.
        groups: Whether a feature also keeps the rows of each value in one split.
        decimal: The mark that starts decimals, for cells such as 1,234 that do not show it.
        unit: What the numbers were written with, such as kg or $. Another one is refused.
        date_format: How dates are written, in the codes of `strptime`.
        date_order: The order of day, month and year, for dates such as 01/02/03.
        latest_year: A two-digit year lies in the hundred years that end with this one.
        any_case: Whether spellings that differ in case or a final full stop are one category.
        categories: The values that have a 0/1 feature each. For the label, the classes.
        has_gaps: Whether the column had missing cells when it was fitted.
        mean: What is taken from each value.
        spread: What the value is then divided by. 0 only if no training row had a value.
        fill: The value of a missing cell, before scaling.
        low: The least value in the training rows.
        high: The largest value in the training rows.
        whole: Whether all values were whole numbers.
    """

    __pydantic_config__ = RULES

    name: str
    role: Role = "feature"
    type: ColumnType = "text"
    reason: str = ""
    party: str | None = None
    key: bool = False
    groups: bool = False
    decimal: DecimalMark | None = None
    unit: str | None = None
    date_format: str | None = None
    date_order: DateOrder | None = None
    latest_year: Year | None = None
    any_case: bool | None = None
    categories: tuple[str, ...] | None = None
    has_gaps: bool = False
    mean: float | None = None
    spread: Annotated[float, Field(ge=0)] | None = None
    fill: float | None = None
    low: float | None = None
    high: float | None = None
    whole: bool = False

    @property
    def is_fitted(self) -> bool:
        if self.type == "category":
            return bool(self.categories)
        return self.type != "text" and self.mean is not None and self.spread is not None

    @property
    def is_scaled(self) -> bool:
        return self.type != "category" and self.is_fitted and (self.mean, self.spread) != (0, 1)

    @property
    def is_needed(self) -> bool:
        """Whether a run needs it. Without a group, one person's rows would lie in two splits."""
        return self.role in ("label", "feature", "group")

    @property
    def joins(self) -> bool:
        """Whether it matches the rows of the parties' files."""
        return self.key and self.role == "id"

    @property
    def coding(self) -> Coding:
        if self.type == "category":
            return Coding(self.categories or ())
        return Coding(mean=self.mean or 0.0, spread=self.spread or 1.0, whole=self.whole)


@dataclass(frozen=True)
class Drift:
    """Cells of a later file that are unlike those of the training rows.

    Args:
        party: The client that holds the column.
        column: The column's name.
        kind: "missing" is counted only in a column that had no missing cell.
        count: How many cells are of this kind.
        rows: How many rows were read.
    """

    party: str
    column: str
    kind: DriftKind
    count: int
    rows: int

    def __str__(self) -> str:
        what = {
            "new category": "have a category that training did not have, and get none",
            "far outside": "lie far outside the training range",
            "missing": "are missing, where none was in training",
        }
        cells = f"{self.count:,} of {self.rows:,} cells of {self.column!r}"
        return f"{self.party}: {cells} {what[self.kind]}."


class Applied(NamedTuple):
    """Each client's features, as float32 (rows, features), and what was unlike training."""

    features: dict[str, np.ndarray]
    drift: tuple[Drift, ...]


@dataclass(frozen=True)
class Schema:
    """How a table, or one table for each party, becomes labels and the clients' features.

    Args:
        columns: Every column. The features are in the order in which the clients get them.
        header: False if the file has no header, so that its columns are "column 1" and so on.
        missing: The marks of a missing cell, as `dataset.missing` gave them.
        class_titles: Other names for the label's values, such as "default" for "1".
    """

    __pydantic_config__ = RULES

    columns: tuple[ColumnSchema, ...]
    header: bool = True
    missing: tuple[str, ...] | None = None
    class_titles: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> ColumnSchema:
        return next(column for column in self.columns if column.role == "label")

    @property
    def class_names(self) -> tuple[str, ...]:
        """In the order of the class numbers."""
        return tuple(self.class_titles.get(value, value) for value in self.label.categories or ())

    @property
    def features(self) -> list[ColumnSchema]:
        return [column for column in self.columns if column.role == "feature"]

    @property
    def parties(self) -> dict[str, list[ColumnSchema]]:
        """Each client's feature columns, in the order of the clients."""
        held: dict[str, list[ColumnSchema]] = {}
        for column in self.features:
            held.setdefault(column.party or "", []).append(column)
        return held

    def apply(
        self,
        tables: "TableSource | Mapping[str, TableSource]",
        parties: Sequence[str] | None = None,
        *,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Applied:
        """The features of new rows, found by column name and scaled as in training.

        Args:
            tables: Each party's pandas frame or file, or one that has every party's columns. If
                the parties' tables have the ID column, rows are matched by it and come in the
                order of the schema's first party. If none has it, they are paired by position.
            parties: The clients whose features are wanted. None is all of them.
            encoding: Of text files. None detects it.
            sheet: Of workbooks. None finds it.
        """
        from vfl_repro.data.tables.features import apply_schema

        return apply_schema(self, tables, parties, encoding=encoding, sheet=sheet)

    def summary(self) -> list[str]:
        """A few lines that say what became of the columns."""
        joined = any(column.joins for column in self.columns)
        names: dict[str, list[str]] = {title: [] for title in TYPE_TITLES.values()}
        for column in self.columns:
            if column.role == "label":
                continue
            if column.role == "feature":
                title = TYPE_TITLES.get(column.type, "Features")
            else:
                reason = f" ({column.reason})" if column.reason else ""
                title = ROLE_TITLES[column.role] + reason
            name = f"{column.party}.{column.name}" if joined else column.name
            names.setdefault(title, []).append(name)
        lines = [f"Label: {self.label.name!r}, with the classes {listing(self.class_names)}"]
        return lines + [f"{title}: {listing(found)}" for title, found in names.items() if found]

    def to_data(self) -> dict[str, Any]:
        """Lists, mappings, text and numbers, which JSON and YAML can hold."""
        data: dict[str, Any] = {"version": VERSION, "header": self.header}
        if self.missing is not None:
            data["missing"] = list(self.missing)
        if self.class_titles:
            data["class_titles"] = dict(self.class_titles)
        data["columns"] = [_plain(column) for column in self.columns]
        return data

    @classmethod
    def from_data(cls, data: object, source: str = "dataset.schema") -> Self:
        """The schema that `to_data` gave, or that a user wrote. `source` names it in messages."""
        if not isinstance(data, Mapping) or "version" not in data:
            raise UserError(
                f"{source} is no schema: it has no version. Start from the schema.yaml of a run."
            )
        content = dict(data)
        version = content.pop("version")
        if version != VERSION:
            raise UserError(
                f"{source} has version {version!r}, and this release reads version {VERSION}. "
                "Upgrade vfl_repro."
            )
        try:
            schema = TypeAdapter(cls).validate_python(content)
        except ValidationError as error:
            raise UserError(f"{source}: {_mistake(error, content)}") from None
        _require_consistent(schema, source)
        return schema

    def write(self, path: str | Path) -> None:
        """Store it as a YAML file."""
        text = yaml.safe_dump(self.to_data(), sort_keys=False, allow_unicode=True)
        write_text(Path(path), HEADING + text)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """The schema in a YAML or JSON file."""
        try:
            data = yaml.safe_load(Path(path).read_bytes())
        except (OSError, ValueError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"The schema {path} cannot be read: {cause}. Correct it.") from None
        schema = cls.from_data(data, f"The schema {path}")
        spellings: dict[str, str] = {}
        for party in schema.parties:
            if (other := spellings.setdefault(party.casefold(), party)) != party:
                raise UserError(
                    f"The schema {path} has the parties {other!r} and {party!r}, which differ only "
                    "in case. Spell them alike, or rename one."
                )
        return schema


def _plain(column: ColumnSchema) -> dict[str, Any]:
    """The column's fields, without those that say nothing."""
    data = {}
    for entry in fields(column):
        value = getattr(column, entry.name)
        if entry.name in ("role", "type") or value != entry.default:
            data[entry.name] = list(value) if isinstance(value, tuple) else value
    return data


def _mistake(error: ValidationError, content: Mapping[str, Any]) -> str:
    first = error.errors()[0]
    place = [str(step) for step in first["loc"]]
    if place[0] == "columns" and len(place) > 2:
        name = content["columns"][int(place[1])].get("name", int(place[1]) + 1)
        place = [f"column {name!r}", place[2]]
    where = ", ".join(place)
    if first["type"] == "string_type":
        return f"{where}: {first['input']!r} is not text. Put it in quotes."
    if first["type"] == "unexpected_keyword_argument":
        return f"{where} is not a key of a schema. Correct or delete it."
    return f"{where}: {first['msg']}."


def _require_consistent(schema: Schema, source: str) -> None:
    labels = [column.name for column in schema.columns if column.role == "label"]
    if len(labels) != 1:
        raise UserError(f"{source} has {len(labels)} labels. Give one column the role label.")
    if not schema.features:
        raise UserError(f"{source} has no feature. Give a column the role feature.")
    seen = set()
    for column in schema.columns:
        was_empty = column.low is None and not column.mean
        if column.spread == 0 and column.role == "feature" and not was_empty:
            raise UserError(
                f"{source} has spread 0 for {column.name!r}, which would erase its values. Give a "
                "positive spread, or the role left out."
            )
        if (column.party, column.name) in seen:
            raise UserError(f"{source} has the column {column.name!r} twice. Delete one.")
        seen.add((column.party, column.name))
        categories = column.categories or ()
        if len(set(categories)) < len(categories):
            raise UserError(f"{source} has a category of {column.name!r} twice. Delete one.")
