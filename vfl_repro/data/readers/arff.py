"""Weka's ARFF format.

SciPy's reader takes no strings, sparse rows or letters beyond ASCII, and no quoted value unless
the first row has one. Here the values stay text, and the grid carries the declared types.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from vfl_repro.data import limits
from vfl_repro.data.names import listing, tidy
from vfl_repro.data.tables.grid import Grid, Row, text_frame
from vfl_repro.data.tables.schema import ColumnSchema, ColumnType
from vfl_repro.errors import UserError

QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
TOKEN = re.compile(rf"""{QUOTED}|[^\s,{{}}%'"][^\s,{{}}%]*+|%.*|\S""")
TYPES: dict[str, ColumnType] = {
    "numeric": "number",
    "real": "number",
    "integer": "number",
    "string": "text",
    "date": "date",
}
# The fields of Java's date formats, in the codes of `strptime`.
DATE_FIELDS = {
    "yy": "%y",
    "y+": "%Y",
    "MM?": "%m",
    "MMM": "%b",
    "M+": "%B",
    "d+": "%d",
    "D+": "%j",
    "E{1,3}": "%a",
    "E+": "%A",
    "H+": "%H",
    "h+": "%I",
    "m+": "%M",
    "s+": "%S",
    "S+": "%f",
    "a+": "%p",
    "Z+|X+": "%z",
    "z+": "%Z",
}

Tokens = Iterator[tuple[int, list[str]]]


class Attribute(NamedTuple):
    """A column as the file declares it. `values` are those of a nominal one."""

    column: ColumnSchema
    values: tuple[str, ...] = ()

    @property
    def omitted(self) -> str:
        """What a gap in a sparse row stands for."""
        if self.values:
            return self.values[0]
        return "0" if self.column.type == "number" else ""


def is_arff(lines: Iterable[str]) -> bool:
    first = next((line for line in map(tidy, lines) if line and not line.startswith("%")), "")
    return bool(re.match(r"(?i)@(relation|attribute)\b", first))


def read_arff(lines: Callable[[], Iterator[str]], path: Path) -> Grid:
    tokens = _tokens(lines(), path)
    attributes = []
    for line, (keyword, *rest) in tokens:
        if keyword.lower() == "@data":
            break
        if keyword.lower() != "@relation":
            attributes.append(_attribute(keyword, rest, f"{path}, line {line}"))
    if not attributes:
        raise UserError(f"{path} declares no @attribute. Check that it is complete.")
    # A short file of sparse rows can stand for a huge table.
    sparse_rows = sum(line.lstrip()[:1] == "{" for line in lines())
    limits.require_values(len(attributes) * sparse_rows, path)
    omitted = [attribute.omitted for attribute in attributes]
    declared = {attribute.column.name: attribute.column for attribute in attributes}
    names = [attribute.column.name for attribute in attributes]
    rows: Iterator[Row] = (
        (line, _cells(row, omitted, f"{path}, line {line}")) for line, row in tokens
    )
    cells = text_frame(names, rows, str(path))
    grid = Grid(cells, str(path), unit="line", declared=declared, is_exact=True)
    for attribute in attributes:
        _require_declared(grid, attribute)
    return grid


def _attribute(keyword: str, tokens: list[str], where: str) -> Attribute:
    kind = tokens[1].lower() if keyword.lower() == "@attribute" and len(tokens) > 1 else ""
    is_nominal = kind == "{" and tokens[-1] == "}"
    if not is_nominal and kind not in TYPES:
        raise UserError(
            f"{where}: expected @data, or @attribute with a name and one of "
            f"{', '.join(TYPES)} or {{values}}. Quote a name that has spaces."
        )
    name = tidy(_unquote(tokens[0]))
    if is_nominal:
        values = tuple(map(tidy, _values(tokens[2:-1])))
        return Attribute(ColumnSchema(name, type="category"), values)
    date_format = None
    if kind == "date" and len(tokens) > 2:
        date_format = _date_format(" ".join(map(_unquote, tokens[2:])), where)
    return Attribute(ColumnSchema(name, type=TYPES[kind], date_format=date_format))


def _date_format(java: str, where: str) -> str:
    def translate(part: re.Match[str]) -> str:
        if not part["letter"]:
            return (part[0].strip("'") or "'").replace("%", "%%")
        for pattern, code in DATE_FIELDS.items():
            if re.fullmatch(pattern, part[0]):
                return code
        raise UserError(
            f"{where}: {part[0]!r} in the date format {java!r} cannot be read. Write the dates "
            "as yyyy-MM-dd."
        )

    return re.sub(r"(?P<letter>[A-Za-z])(?P=letter)*|'[^']*'|%", translate, java)


def _require_declared(grid: Grid, attribute: Attribute) -> None:
    if not attribute.values or attribute.column.name not in grid.cells:
        return
    cells = grid.cells[attribute.column.name]
    undeclared = cells[~cells.isin(["", *attribute.values])]
    if len(undeclared):
        raise UserError(
            f"{grid.where(undeclared.index[0], cells.name)}: {undeclared.iloc[0][:60]!r} is not "
            f"among the declared values, {listing(attribute.values)}. Correct it, add it to the "
            "@attribute, or write ? for a missing value."
        )


def _tokens(lines: Iterable[str], path: Path) -> Tokens:
    for number, line in enumerate(lines, start=1):
        tokens = []
        for match in TOKEN.finditer(line.strip("\ufeff\x00\x1a")):
            if match[0] in ("'", '"'):
                raise UserError(f"{path}, line {number}: a quote is never closed. Close it.")
            if not match[0].startswith("%"):
                tokens.append(match[0])
        if tokens:
            yield number, tokens


def _unquote(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda sign: " " if sign[1] in "ntr" else sign[1], token[1:-1])


def _value(token: str) -> str:
    """A missing value is empty. In quotes, a question mark is text."""
    return "" if token == "?" else _unquote(token)


def _values(tokens: list[str]) -> list[str]:
    """Commas separate values. In a line without any, white space does."""
    if "," not in tokens:
        return list(map(_value, tokens)) or [""]
    return [" ".join(map(_value, words)) for words in _between_commas(tokens)]


def _between_commas(tokens: list[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for token in tokens:
        if token == ",":
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _cells(tokens: list[str], omitted: list[str], where: str) -> list[str]:
    if "{" in tokens[1:]:
        raise UserError(f"{where}: a row's weight in braces cannot be used. Remove the weights.")
    if tokens[0] != "{":
        cells = _values(tokens)
        if len(cells) < len(omitted) or any(cells[len(omitted) :]):
            raise UserError(
                f"{where} has {len(cells)} values for {len(omitted)} attributes. Write ? for a "
                "missing value, and check that the file is not truncated."
            )
        return cells[: len(omitted)]
    cells = omitted.copy()
    pairs = [pair for pair in _between_commas(tokens[1:-1]) if pair]
    fits = all(
        len(pair) == 2 and pair[0].isdecimal() and float(pair[0]) < len(cells) for pair in pairs
    )
    if tokens[-1] != "}" or not fits:
        raise UserError(
            f"{where}: write a sparse row as {{index value, index value}}, with indices from 0 to "
            f"{len(cells) - 1}."
        )
    for index, value in pairs:
        cells[int(index)] = _value(value)
    return cells
