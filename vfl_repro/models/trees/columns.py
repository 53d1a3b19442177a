"""Which party holds each of an ensemble's columns, and how their cells become its values."""

import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from vfl_repro.data import limits
from vfl_repro.data.names import listing
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.federation.own.arrays import Input, as_array, line_up
from vfl_repro.federation.own.findings import Findings
from vfl_repro.models.trees.convert import floor32

TRUTHS = {"true": 1.0, "false": 0.0}
TOO_FINE = (
    "The column {!r} has splits that are closer than float32 can tell apart. Take an offset from "
    "it, and train again."
)


@dataclass(frozen=True)
class Column:
    """One column of a model.

    Args:
        name: The model's name for it, if it has one.
        is_category: Whether its values are the codes of categories.
        categories: What each code stands for, if that is known.
        edges: Its thresholds, where the library compares in float64.
        missing: A number that stands for a missing value.
        source: The name of the party's column that it is read from. None is by position.
        flags: If it is one of a column's dummies, the category that it flags.
    """

    name: str | None = None
    is_category: bool = False
    categories: Sequence[Any] = ()
    edges: Sequence[float] = ()
    missing: float | None = None
    source: str | None = None
    flags: str | None = None

    @property
    def title(self) -> str | None:
        """Its name as the parties know it."""
        return self.name if self.flags is not None else self.source or self.name

    def values(self, cells: pd.Series) -> np.ndarray:
        """In float64. A missing cell and an unknown category are NaN."""
        if self.flags is not None:
            return (cells.astype(str).map(_joined) == _joined(self.flags)).to_numpy(np.float64)
        if self.categories and not self._holds_codes(cells):
            return self._codes(cells)
        try:
            values = _numbers(cells)
        except (TypeError, ValueError):
            fix = (
                "The model does not store the names of its categories. Give their codes, or in "
                "Python a pandas Categorical with the categories in the order of training."
                if self.is_category
                else "The model takes numbers there, so encode it as you do in training."
            )
            raise UserError(f"The column {cells.name!r} does not hold numbers. {fix}") from None
        return values if self.missing is None else np.where(values == self.missing, np.nan, values)

    def _holds_codes(self, cells: pd.Series) -> bool:
        """Numbers, where the categories are words."""
        with suppress(TypeError, ValueError):
            _numbers(pd.Series(self.categories))
            return False
        return cells.dtype.kind in "iuf"

    def _codes(self, cells: pd.Series) -> np.ndarray:
        """A file's cells may be text where the categories are numbers, and the reverse."""
        places, seen = pd.factorize(cells)
        codes = {_as_number(category): code for code, category in enumerate(self.categories)}
        codes |= {category: code for code, category in enumerate(self.categories)}
        found = [codes.get(cell, codes.get(_as_number(cell), np.nan)) for cell in seen]
        return np.array([*found, np.nan], np.float64)[places]

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """In float32, each on the side of every threshold where it was."""
        with np.errstate(over="ignore"):
            rounded = values.astype(np.float32)
            if self.edges:
                ends = floor32(np.array([-np.inf, *self.edges, np.inf]))
                below = np.searchsorted(self.edges, values)
                if (ends[below] == ends[below + 1]).any():
                    raise UserError(TOO_FINE.format(self.title))
                rounded = rounded.clip(np.nextafter(ends[below], np.inf), ends[below + 1])
        return np.nan_to_num(rounded, nan=np.nan)


def _as_number(cell: Any) -> Any:
    with suppress(TypeError, ValueError):
        return float(TRUTHS.get(str(cell).lower(), cell))
    return str(cell)


def _numbers(cells: pd.Series) -> np.ndarray:
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(np.float64, na_value=np.nan)
    places, seen = pd.factorize(cells)
    return np.array([*map(_as_number, seen), np.nan], np.float64)[places]


def _joined(name: object) -> str:
    """As LightGBM stores a name, and with one spelling of each accent."""
    return unicodedata.normalize("NFC", str(name)).replace(" ", "_")


class Table(NamedTuple):
    """A party's cells. Those of an array have no names."""

    cells: pd.DataFrame
    has_names: bool

    def column(self, column: Column, place: int) -> pd.Series:
        if column.source is None or not self.has_names:
            return self.cells.iloc[:, place]
        if list(self.cells.columns).count(column.source) != 1:
            raise UserError(
                f"The model needs the column {column.source!r}, once, and a table has "
                f"{listing(list(self.cells.columns))}. Give every table the columns of training."
            )
        return self.cells[column.source]


def lined_up(
    shares: Mapping[str, Any],
    what: str,
    labels: Input | None,
    found: Findings,
    *,
    absent_is_missing: bool = False,
) -> list[Table]:
    """Each party's table, with the rows of frames in one order. `what` names them in messages."""
    tables = [_as_table(share, party, absent_is_missing) for party, share in shares.items()]
    numbered = {}
    for party, (cells, has_names) in zip(shares, tables, strict=True):
        rows = Input(np.arange(len(cells)), index=cells.index if has_names else None)
        numbered[f"The {what} of {party}"] = [rows]
    orders = line_up(numbered, labels, found).values()
    found.refuse_if_any()
    pairs = zip(tables, orders, strict=True)
    return [table._replace(cells=table.cells.iloc[rows.values]) for table, (rows,) in pairs]


def _as_table(share: Any, party: str, absent_is_missing: bool) -> Table:
    if isinstance(share, pd.Series):
        share = share.to_frame()
    if isinstance(share, pd.DataFrame):
        return Table(share.rename(columns=str), has_names=True)
    if sparse.issparse(share):
        limits.require_values(share.shape[0] * share.shape[1], f"The dense table of {party}")
        entries = share.tocoo()
        share = np.full(share.shape, np.nan if absent_is_missing else 0.0)
        share[entries.row, entries.col] = entries.data
    with suppress(ValueError):
        if (array := as_array(share)).ndim:
            return Table(pd.DataFrame(array.reshape(len(array), -1)), has_names=False)
    raise UserError(
        f"The features of {party} are no table. Give a pandas frame or an array, with some rows."
    )


@dataclass(frozen=True)
class Layout:
    """Each party's columns. Joined in this order, they are those of the ensemble."""

    parties: Mapping[str, Sequence[Column]]

    def cells(self, tables: Sequence[Table]) -> list[pd.Series]:
        """Of each column, from each party's table."""
        found = []
        for (party, columns), table in zip(self.parties.items(), tables, strict=True):
            by_position = not table.has_names or columns[0].source is None
            if by_position and table.cells.shape[1] != len(columns):
                raise UserError(
                    f"{party} holds {len(columns)} of the model's columns, and its table has "
                    f"{table.cells.shape[1]}. Give every table the columns of training."
                )
            found += [table.column(column, place) for place, column in enumerate(columns)]
        return found

    @property
    def columns(self) -> list[Column]:
        return [column for columns in self.parties.values() for column in columns]

    def encode(self, tables: Sequence[Table]) -> tuple[list[np.ndarray], list[str]]:
        """Each party's float32 values, and a note on each column with unknown categories."""
        parts = []
        notes = []
        for column, cells in zip(self.columns, self.cells(tables), strict=True):
            values = column.values(cells)
            unknown = (
                cells[np.isnan(values) & cells.notna().to_numpy()] if column.categories else []
            )
            if len(unknown):
                notes.append(_on_unknown(column, cells, unknown))
            parts.append(column.rounded(values))
        ends = np.cumsum([len(columns) for columns in self.parties.values()])
        shares = np.split(np.column_stack(parts), ends[:-1], axis=1)
        return [np.ascontiguousarray(share) for share in shares], notes

    def to_data(self) -> list[Any]:
        """What JSON can hold."""
        return [[party, list(map(asdict, columns))] for party, columns in self.parties.items()]

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> Self:
        return cls({party: [Column(**given) for given in columns] for party, columns in data})


def _on_unknown(column: Column, cells: pd.Series, unknown: Any) -> str:
    found = (
        f"{len(unknown):,} cells of {cells.name!r} have a category that the model does not know, "
        f"such as {str(unknown.iloc[0])!r}."
    )
    if len(unknown) == cells.count():
        known = listing(list(map(str, column.categories)))
        raise UserError(f"All {found} Spell them as in training: {known}.")
    return f"{found} They were taken as missing."


class Matched(NamedTuple):
    """`order` has the model's place for each column of the layout."""

    layout: Layout
    order: np.ndarray
    notes: list[str]


def match(
    columns: Sequence[Column],
    tables: Mapping[str, Table],
    category_lists: Sequence[Sequence[Any]] = (),
) -> Matched:
    """Find the model's `columns` in the parties' tables: by name, where both have names."""
    if columns[0].name is not None and all(table.has_names for table in tables.values()):
        held, notes = _by_name(columns, tables)
    else:
        held, notes = _by_position(columns, tables)
    order = np.array([place for own in held.values() for place in own])
    layout = Layout({party: list(own.values()) for party, own in held.items()})
    cells = dict(zip(order.tolist(), layout.cells(list(tables.values())), strict=True))
    found = {place: column for own in held.values() for place, column in own.items()}
    for place, categories in _categories(found, cells, category_lists).items():
        plain = [cell if isinstance(cell, str | int | float) else str(cell) for cell in categories]
        found[place] = replace(found[place], is_category=True, categories=tuple(plain))
    layout = Layout({party: [found[place] for place in own] for party, own in held.items()})
    return Matched(layout, order, notes)


Held = dict[str, dict[int, Column]]  # each party's columns, by their place in the model


def _by_name(columns: Sequence[Column], tables: Mapping[str, Table]) -> tuple[Held, list[str]]:
    sources = [(party, name) for party, table in tables.items() for name in table.cells.columns]
    exactly: dict[str, list[int]] = {}
    loosely: dict[str, list[int]] = {}
    for number, (_, name) in enumerate(sources):
        exactly.setdefault(name, []).append(number)
        loosely.setdefault(_joined(name), []).append(number)
    words = [
        number
        for number, (party, name) in enumerate(sources)
        if len(exactly[name]) == 1 and tables[party].cells[name].dtype.kind == "O"
    ]
    found = []
    lacking = []
    for place, column in enumerate(columns):
        name = str(column.name)
        numbers = exactly.get(name) or loosely.get(name, [])
        # A dummy of pandas.get_dummies or OneHotEncoder is called COLUMN_CATEGORY.
        stems = [n for n in words if _joined(name).startswith(_joined(sources[n][1]) + "_")]
        if len(numbers) > 1:
            owners = listing([sources[number][0] for number in numbers])
            raise UserError(f"The column {name!r} is in {owners}. Give it to one party, once.")
        if numbers:
            found.append((numbers[0], place, column))
        elif stems:
            number = max(stems, key=lambda number: len(sources[number][1]))
            found.append(
                (number, place, replace(column, flags=name[len(sources[number][1]) + 1 :]))
            )
        else:
            lacking.append(name)
    used = {number for number, _, _ in found}
    spare = [name for number, (_, name) in enumerate(sources) if number not in used]
    if lacking:
        raise UserError(
            f"No party has the model's column {listing(lacking)}.{did_you_mean(lacking[0], spare)} "
            "Give each column to one party, under the name that it had in training."
        )
    held: Held = {party: {} for party in tables}
    for number, place, column in sorted(found, key=lambda entry: entry[:2]):
        party, source = sources[number]
        held[party][place] = replace(column, source=source)
    if idle := [party for party, own in held.items() if not own]:
        raise UserError(f"{listing(idle)} holds none of the model's columns. Leave that party out.")
    return held, [f"Left out, as the model does not use them: {listing(spare)}."] if spare else []


def _by_position(columns: Sequence[Column], tables: Mapping[str, Table]) -> tuple[Held, list[str]]:
    widths = [table.cells.shape[1] for table in tables.values()]
    if sum(widths) != len(columns) or not all(widths):
        raise UserError(
            f"The model has {len(columns):,} columns, and the parties have "
            f"{' + '.join(map(str, widths))}. Without names on both sides they are matched by "
            "position, so give just the model's columns, in its order."
        )
    places = iter(range(len(columns)))
    held: Held = {party: {} for party in tables}
    for party, table in tables.items():
        for name, place in zip(table.cells.columns, places, strict=False):
            held[party][place] = replace(columns[place], source=name if table.has_names else None)
    note = "The model's columns were matched by position, with the parties in the order given."
    return held, [note]


def _categories(
    columns: Mapping[int, Column], cells: Mapping[int, pd.Series], lists: Sequence[Sequence[Any]]
) -> dict[int, Sequence[Any]]:
    """For the columns whose categories the model does not store under their name."""
    places = [place for place in sorted(columns) if columns[place].flags is None]
    typed = [place for place in places if isinstance(cells[place].dtype, pd.CategoricalDtype)]
    declared = [place for place in places if columns[place].is_category]
    if not lists:
        unnamed = [place for place in declared if place in typed and not columns[place].categories]
        return {place: cells[place].cat.categories.tolist() for place in unnamed}
    # LightGBM has a list for each column that was a pandas Categorical, in their order.
    words = [place for place in places if cells[place].dtype.kind == "O"]
    for owners in (typed, declared, sorted({*declared, *words})):
        if len(owners) == len(lists):
            return dict(zip(owners, lists, strict=True))
    raise UserError(
        f"The model was trained on {len(lists)} columns of categories, and it is not clear which "
        "they are. In Python, give just those as pandas Categoricals."
    )
